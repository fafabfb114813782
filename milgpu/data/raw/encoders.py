"""From tiles to features, through a published model or a user's module, by that encoder's own recipe."""

import copy
import logging
import os
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn

from milgpu.core.rules import BOOLEAN
from milgpu.data.numbers import one_line
from milgpu.data.raw.backbones import Backbone, Recipe, backbone_of, load_backbone, plainly_pooled
from milgpu.data.raw.hub import ModelFiles
from milgpu.runtime.caller import isolated
from milgpu.runtime.device import is_out_of_memory, multiplies_bfloat16
from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import reuse_freed_memory
from milgpu.runtime.randomness import Stream

log = logging.getLogger(__name__)

DEFAULT_ENCODER = "facebook/dinov2-small"
REPEATABLE = 1e-2  # the most by which two passes may differ, over the largest feature; half precision needs much
FEWEST_WEIGHTS = 5_000_000  # of an encoder that gains by half precision; a smaller one waits for its tiles
HOST_TILES = 8  # at a time on the CPU, where the activations of more would outgrow the cache
CHECKED_TILES = 8  # of the first batch, on which half precision is compared with float32
LEAST_COSINE = 0.999  # of each of those tiles' two rows of features


@dataclass(frozen=True)
class Encoder:
    """A network on its device, with its recipe.

    Attributes
    ----------
    module : torch module
        It takes RGB values from 0 to 1, of shape (tiles, 3, pixels, pixels), and gives a row for each tile.
    name : str
    pixels : int
    margins : tuple of two ints
        The pixels that are cropped from a resized tile before and after its middle.
    cut : int
        The side at which a tile is to be cut from its image, for `resized`.
    device : torch.device
    is_named : bool
        Whether it was loaded by its name or folder, and is not a user's module.
    """

    module: "_Network"
    name: str
    pixels: int
    margins: tuple[int, int]
    cut: int
    device: torch.device
    is_named: bool

    @classmethod
    @isolated()
    def of(
        cls,
        encoder: Any,
        tile: int,
        pixels: int | None,
        device: torch.device,
        *,
        mean: Any = None,
        std: Any = None,
        pooling: str | None = None,
        crop: bool = False,
        arguments: Mapping[str, Any] | None = None,
    ) -> "Encoder":
        """From a model's name or folder, or from a user's module, which is left as it is."""
        BOOLEAN.check("crop", crop)
        stated = Recipe.of_user(mean, std, pixels, pooling)
        name, backbone = _named_backbone(encoder, arguments)
        recipe = stated | backbone.recipe | Recipe(interpolation="bicubic")
        if recipe.mean is None or recipe.std is None:
            raise InputError(
                f"the encoder {name} does not state how its input is normalised; give mean and std from its model "
                "card, as in source.mean=[0.485,0.456,0.406] source.std=[0.229,0.224,0.225], which are ImageNet's"
            )
        pixels = backbone.prepare(tile, recipe)
        # A photograph's rim is background, but a tile's is tissue that no other tile shows, so it is kept by default.
        before, after = (round(share * pixels) for share in (recipe.margins if crop else None) or (0, 0))
        side = before + pixels + after
        if side == tile:
            recipe = replace(recipe, interpolation="bicubic")  # it is not resized, so all filters are alike
        cut = side if recipe.interpolation == "bicubic" else tile  # a picture resizes by that filter as it cuts
        network = _Network(backbone, recipe).to(device).eval()
        return cls(network, name, pixels, (before, after), cut, device, is_named=not isinstance(encoder, nn.Module))

    def settings(self) -> dict[str, Any]:
        """What its features depend on. Ask before any call, which may change a module's attributes."""
        recipe = self.module.recipe
        pooling = recipe.pooling or "own"
        log.info("%s: %d pixels, mean %s, std %s, pooling %s", self.name, self.pixels, recipe.mean, recipe.std, pooling)
        normalisation = {"mean": list(recipe.mean or ()), "std": list(recipe.std or ())}
        known_by = {"encoder": self.name, "weights": self.checksum(), "pixels": self.pixels}
        others = {"pooling": pooling, "interpolation": recipe.interpolation, "crop": any(self.margins)}
        return known_by | normalisation | others

    def checksum(self) -> str:
        """Of its weights and its recipe, and of a user's module's layers and settings, since some have no weights.

        Stored features and models hold this number. So a part of the recipe adds to it only where it has an effect.
        """
        backbone, recipe = self.module.backbone, self.module.recipe
        tensors = list(backbone.state_dict().values())
        if self.is_named:
            words = backbone.arguments + ("" if self._is_plainly_pooled() else recipe.pooling or "own")
        else:
            words = repr(backbone.model) + "".join(_settings(backbone.model))
            if type(backbone) is not Backbone or recipe.pooling not in (None, "flatten"):
                words += recipe.pooling or "own"
        words += str(self.margins) if any(self.margins) else ""
        words += "bgr" if recipe.bgr else ""
        words += "" if recipe.interpolation == "bicubic" else str(recipe.interpolation)
        if self.module.is_normalised:
            tensors = [self.module.mean, self.module.std, *tensors]
        elif self.is_named:
            tensors = [self.module.mean[0], self.module.std[0], *tensors]
        checksum = zlib.crc32(words.encode())
        for tensor in tensors:
            checksum = zlib.crc32(tensor.cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data, checksum)
        return f"{checksum:08x}"

    def _is_plainly_pooled(self) -> bool:
        """Whether its features are just the class token of its last layer, or else that layer's mean."""
        with self._running(self._noise(1)) as x:
            hidden, pooled = self.module.backbone(self.module.normalised(x))
            features = self.module.pooled(hidden, pooled)
            plain = plainly_pooled(hidden, bool(self.module.backbone.leading))
        return plain.shape == features.shape and bool((plain - features).abs().max() <= 1e-5 * features.abs().max())

    def check(self) -> None:
        """Try it on noise, so that its faults are not blamed on an image."""
        first = self(self._noise(2))
        if np.abs(self(self._noise(2)) - first).max() > REPEATABLE * np.abs(first).max():
            raise InputError("the encoder gives a tile other features each time; turn off its masking or its dropout")

    def _noise(self, count: int) -> np.ndarray:
        return np.random.default_rng(0).integers(256, size=(count, self.pixels, self.pixels, 3), dtype=np.uint8)

    def resized(self, tile: Image.Image) -> np.ndarray:
        """The bytes of a tile whose side is `cut`, at the size of the encoder's input."""
        side = self.pixels + sum(self.margins)
        if self.cut != side:
            tile = tile.resize((side, side), Image.Resampling[str(self.module.recipe.interpolation).upper()])
        middle = slice(self.margins[0], self.margins[0] + self.pixels)
        return np.asarray(tile)[middle, middle]

    def __call__(self, tiles: np.ndarray, mixed: bool = False) -> np.ndarray:
        """Float32 features of shape (tiles, width), from bytes of shape (tiles, pixels, pixels, 3).

        With `mixed`, the module runs under autocast to bfloat16.
        """
        if self.device.type == "cpu" and len(tiles) > HOST_TILES:
            reuse_freed_memory()
            starts = range(0, len(tiles), HOST_TILES)
            return np.concatenate([self(tiles[start : start + HOST_TILES], mixed) for start in starts])
        with self._running(tiles) as x, self._in_bfloat16() if mixed else nullcontext():
            return self.module(x).float().cpu().numpy()

    @contextmanager
    def _in_bfloat16(self) -> Iterator[None]:
        """The first convolution stays exact, since bfloat16 would lose the small differences in a pale tile."""
        convolutions = (own for own in self.module.modules() if isinstance(own, nn.Conv2d))
        first: Any = next(convolutions, nn.Identity())
        forward = first.forward
        first.forward = torch.autocast(self.device.type, enabled=False)(lambda x: forward(x.float()))
        try:
            with torch.autocast(self.device.type, torch.bfloat16):
                yield
        finally:
            first.forward = forward

    def gains_by_mixing(self, tiles: np.ndarray) -> bool:
        """Whether bfloat16 is fast for it here, and gives some real tiles nearly the features that float32 does."""
        if not multiplies_bfloat16(self.device) or sum(map(Tensor.numel, self.module.parameters())) < FEWEST_WEIGHTS:
            return False
        exact = self(tiles[:CHECKED_TILES]).astype(np.float64)
        try:
            mixed = self(tiles[:CHECKED_TILES], mixed=True).astype(np.float64)
        except (InputError, TypeError) as error:
            log.info(
                "%s runs in float32, since it fails in bfloat16: %s", self.name, one_line(error.__cause__ or error)
            )
            return False
        # For features of equal length this is their cosine. Unlike that, it also sees a change of length.
        errors = ((mixed - exact) ** 2).sum(1) / np.maximum((exact**2).sum(1), np.finfo(np.float64).tiny)
        cosine = 1 - errors.max() / 2
        is_near = bool(cosine >= LEAST_COSINE)
        log.info(
            "%s runs in %s; the two agree to a cosine of %.5f",
            self.name,
            "bfloat16, not float32" if is_near else "float32, not bfloat16",
            cosine,
        )
        return is_near

    @contextmanager
    def _running(self, tiles: np.ndarray) -> Iterator[Tensor]:
        """Gives tiles as the module takes them, and turns the module's failures into one line."""
        try:
            with isolated(), torch.inference_mode():
                if self.device.type == "cpu":  # torch's threads would take the cores of those that read the tiles
                    yield torch.from_numpy(np.divide(tiles, 255, dtype=np.float32)).permute(0, 3, 1, 2)
                else:
                    yield torch.from_numpy(tiles).to(self.device).permute(0, 3, 1, 2).float().div_(255)
        except InputError:
            raise
        except (RuntimeError, ValueError, AssertionError, MemoryError) as error:  # timm asserts its size
            if isinstance(error, MemoryError) or is_out_of_memory(error):
                raise InputError(f"a batch of {len(tiles)} tiles does not fit in memory; lower batch_size") from error
            shape = (len(tiles), 3, *tiles.shape[1:3])
            raise InputError(f"the encoder does not take the shape {shape} ({one_line(error)}); set pixels") from error


def _named_backbone(encoder: Any, arguments: Mapping[str, Any] | None) -> tuple[str, Backbone]:
    if not isinstance(arguments, Mapping | None):
        raise InputError(f"encoder_args must map the names of arguments to values; got {arguments!r}")
    if isinstance(encoder, nn.Module):
        if arguments:
            raise InputError("encoder_args is for a model of timm that is given by name, not as a module; leave it out")
        return type(encoder).__name__, backbone_of(copy.deepcopy(encoder))
    if not isinstance(encoder, str | os.PathLike):
        raise InputError(f"encoder must be a model's name or folder, or a torch module; got {encoder!r}")
    files = ModelFiles.find(encoder)
    with Stream(0).redirected():  # a model is built with random weights
        return files.name, load_backbone(files, arguments or {})


class _Network(nn.Module):
    """A backbone between its normalisation and its pooling."""

    mean: Tensor
    std: Tensor

    def __init__(self, backbone: Backbone, recipe: Recipe) -> None:
        super().__init__()
        self.backbone = backbone
        self.recipe = recipe
        self.is_normalised = recipe.mean != (0, 0, 0) or recipe.std != (1, 1, 1)
        self.register_buffer("mean", torch.tensor(recipe.mean, dtype=torch.float32).reshape(3, 1, 1))
        self.register_buffer("std", torch.tensor(recipe.std, dtype=torch.float32).reshape(3, 1, 1))

    def forward(self, x: Tensor) -> Tensor:
        return self.pooled(*self.backbone(self.normalised(x)))

    def normalised(self, x: Tensor) -> Tensor:
        x = (x - self.mean) / self.std if self.is_normalised else x
        return x.flip(1) if self.recipe.bgr else x

    def pooled(self, hidden: Tensor, own: Tensor | None) -> Tensor:
        """A row for each tile, from the last layer and the backbone's own pooled output."""
        pooling, leading = self.recipe.pooling, self.backbone.leading
        if pooling == "flatten":
            return hidden.flatten(1)
        if pooling in (None, "projection"):
            if own is None:
                choices = "cls, mean or cls+mean" if hidden.ndim == 3 else "mean or flatten"
                raise InputError(
                    f"the encoder gives each tile {'tokens' if hidden.ndim == 3 else 'a map'} of the shape "
                    f"{tuple(hidden.shape[1:])}, not one row; set pooling to {choices}, as its model card says"
                )
            return own.flatten(1)
        if hidden.ndim == 2:
            raise InputError(f"the encoder gives one row for each tile, which leaves pooling={pooling} nothing to pool")
        if pooling != "mean" and (hidden.ndim > 3 or leading == 0):
            raise InputError(f"the encoder has no class token for pooling={pooling}; choose mean")
        if hidden.ndim > 3:
            return hidden.flatten(1, -2).mean(1) if self.backbone.is_channels_last else hidden.flatten(2).mean(2)
        if pooling == "cls":
            return hidden[:, 0]
        if pooling == "mean":
            return hidden[:, leading or 0 :].mean(1)
        return torch.cat([hidden[:, 0], hidden[:, leading or 1 :].mean(1)], dim=1)


def _settings(module: nn.Module) -> Iterator[str]:
    """The plain attributes of those of its parts that are not torch's own, whose `repr` shows theirs."""
    for part in module.modules():
        if not type(part).__module__.startswith("torch."):
            plain = {name: value for name, value in vars(part).items() if name != "training" and _is_plain(value)}
            yield from map(repr, sorted(plain.items()))


def _is_plain(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float)
