"""What extracted bags were made from, and how."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

ENCODER_DETAILS = ("encoder", "mean", "std", "pooling", "interpolation", "crop")


@dataclass(frozen=True)
class Tiling:
    """Where a slide's instances lie. Their `coords` are their top left corners, in pixels of the full image.

    Attributes
    ----------
    size : float
        The side of a tile, in those pixels.
    image : Path or None
        If it is known. It may have moved since.
    """

    size: float
    image: Path | None = None


def differences(before: Mapping[str, Any], now: Mapping[str, Any]) -> str:
    """The settings in which two extractions differ, in words; "" if there is none.

    An encoder is known by `weights`, the checksum of its weights and its recipe. Its name and the parts of its recipe
    only explain a difference in that.
    """
    keys = [key for key in dict(before) | dict(now) if before.get(key) != now.get(key)]
    explained = before.keys() & now.keys() if "weights" in keys else set()
    keys = [key for key in keys if key not in ENCODER_DETAILS or key in explained]
    return ", ".join(f"{key} {before.get(key)} against {now.get(key)}" for key in keys)
