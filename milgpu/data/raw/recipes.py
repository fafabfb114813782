"""An encoder's recipe: how a tile is prepared for it, and how its output becomes one row of features."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
from PIL import Image

from milgpu.core.rules import one_of
from milgpu.runtime.errors import InputError

POOLINGS = ("cls", "mean", "cls+mean", "projection", "flatten")
TIMM_CROP = 0.875  # the share of an image's side that timm keeps, unless a model states another
CONVNEXT_UNCROPPED = 384  # the size from which ConvNeXt's processor ignores its `crop_pct`
Channels = tuple[float, ...]


@dataclass(frozen=True)
class Recipe:
    """What a publisher or a user states about an encoder. None is a part that they do not state.

    Attributes
    ----------
    mean, std : tuple of three floats
        The encoder gets `(x - mean) / std`, where `x` is red, green and blue from 0 to 1.
    pixels : int
        The side of the encoder's input.
    margins : tuple of two floats
        What the publisher crops from an image before and after its middle, as shares of `pixels`.
    interpolation : str
        The name of one of Pillow's filters.
    pooling : str
        One of `POOLINGS`. None is the model's own.
    bgr : bool
        Whether the encoder takes blue first.
    """

    mean: Channels | None = None
    std: Channels | None = None
    pixels: int | None = None
    margins: tuple[float, float] | None = None
    interpolation: str | None = None
    pooling: str | None = None
    bgr: bool | None = None

    def __or__(self, fallback: "Recipe") -> "Recipe":
        """This recipe, with the parts that it does not state taken from another."""
        unstated = [field.name for field in fields(self) if getattr(self, field.name) is None]
        return replace(self, **{name: getattr(fallback, name) for name in unstated})

    @classmethod
    def of_user(cls, mean: Any, std: Any, pixels: int | None, pooling: str | None) -> "Recipe":
        """From the options of `extract_images`."""
        one_of(None, *POOLINGS).check("pooling", pooling)
        recipe = cls(_channels("mean", mean), _channels("std", std), pixels, pooling=pooling)
        if recipe.mean and max(recipe.mean) > 1:
            raise InputError(f"mean and std are for colours from 0 to 1, so divide them by 255; got mean={mean!r}")
        return recipe

    @classmethod
    def of_timm(cls, stated: Mapping[str, Any]) -> "Recipe":
        """From timm's `pretrained_cfg`."""
        pixels = _side(stated.get("input_size"))
        rim = int(pixels / (stated.get("crop_pct") or TIMM_CROP)) - pixels if pixels else 0
        return cls(
            _channels("the encoder's mean", stated.get("mean")),
            _channels("the encoder's std", stated.get("std")),
            pixels,
            _margins(round(rim / 2), rim, pixels),
            _interpolation(stated.get("interpolation")),
        )

    @classmethod
    def of_processor(cls, stated: Mapping[str, Any]) -> "Recipe":
        """From the settings of an image processor of `transformers`."""
        is_normalised = stated.get("do_normalize") is not False
        mean = _channels("the encoder's image_mean", stated.get("image_mean") if is_normalised else 0)
        std = _channels("the encoder's image_std", stated.get("image_std") if is_normalised else 1)
        if mean and std:
            # The processor's other steps are linear too, so they are folded into the mean and the deviation.
            white = 255 * (stated.get("rescale_factor") or 1 / 255) if stated.get("do_rescale") is not False else 255
            white = 1 if math.isclose(white, 1, rel_tol=1e-6) else white
            mean = tuple((value + bool(stated.get("rescale_offset"))) / white for value in mean)
            divisions = 2 if stated.get("include_top") else 1  # EfficientNet divides by the deviation twice
            std = tuple(value**divisions / white for value in std)
        size = _side(stated.get("size")) if stated.get("do_resize") is not False else None
        crop = _side(stated.get("crop_size")) if stated.get("do_center_crop") is not False else None
        if size and not crop and stated.get("crop_pct") and size < CONVNEXT_UNCROPPED:
            size, crop = int(size / stated["crop_pct"]), size
        rim = size - crop if size and crop else 0
        margins = _margins(rim // 2, rim, crop or size)
        interpolation = _interpolation(stated.get("resample"))
        return cls(mean, std, crop or size, margins, interpolation, bgr=stated.get("do_flip_channel_order"))


def _channels(name: str, value: Any) -> Channels | None:
    """A value for each of red, green and blue, from one number or three."""
    if value is None:
        return None
    kind = "positive number" if name.endswith("std") else "number"
    problem = InputError(f"{name} must be a {kind}, or a list of three for red, green and blue; got {value!r}")
    try:
        values = np.broadcast_to(np.asarray(value, float).ravel(), 3)
    except (TypeError, ValueError) as error:
        raise problem from error
    if not np.isfinite(values).all() or (name.endswith("std") and values.min() <= 0):
        raise problem
    return tuple(values.tolist())


def _side(size: Any) -> int | None:
    """Publishers write a size as a number, as a shape, or as a mapping."""
    if isinstance(size, Mapping):
        size = size.get("height") or size.get("shortest_edge") or size.get("longest_edge")
    if isinstance(size, list | tuple):
        size = size[-1]
    return int(size) if size else None


def _margins(before: int, rim: int, pixels: int | None) -> tuple[float, float] | None:
    """The two libraries round differently where the `rim` that they crop is an odd number of pixels."""
    return (max(before, 0) / pixels, max(rim - before, 0) / pixels) if pixels else None


def _interpolation(stated: int | str | None) -> str | None:
    """`transformers` writes Pillow's number for a filter, and timm its name."""
    for known in Image.Resampling:
        if stated in (known.value, known.name.lower()):
            return known.name.lower()
    return None
