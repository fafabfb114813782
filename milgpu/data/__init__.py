"""Readers, extractors, the catalogue of public data sets, and generators."""

import importlib
from typing import TYPE_CHECKING, Any

from milgpu.data.cohorts.group_bags import merge_groups
from milgpu.data.public.catalogue import fetch
from milgpu.data.synthetic import BagProcess, FiniteProcess, GaussianMixture, IIDTuples, digits, make_bags

if TYPE_CHECKING:
    from milgpu.data.raw.images import extract_images, from_images
    from milgpu.data.raw.molecules import extract_molecules, from_molecules
    from milgpu.data.reading import read

__all__ = [
    "BagProcess",
    "FiniteProcess",
    "GaussianMixture",
    "IIDTuples",
    "digits",
    "extract_images",
    "extract_molecules",
    "fetch",
    "from_images",
    "from_molecules",
    "make_bags",
    "merge_groups",
    "read",
]


def __getattr__(name: str) -> Any:
    """`read` and the extractors load on first use, since they bring pandas, Arrow, h5py and Pillow."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = "reading" if name == "read" else f"raw.{name.partition('_')[2]}"
    return getattr(importlib.import_module(f"milgpu.data.{home}"), name)
