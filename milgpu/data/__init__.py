"""Readers, extractors, the catalogue of public data sets, and generators."""

from milgpu.data.cohorts.merging import merge_groups
from milgpu.data.public.catalogue import fetch
from milgpu.data.raw.images import extract_images, from_images
from milgpu.data.raw.molecules import extract_molecules, from_molecules
from milgpu.data.reading import read
from milgpu.data.synthetic.gaussian import GaussianMixture
from milgpu.data.synthetic.generative import BagProcess, FiniteProcess, IIDTuples
from milgpu.data.synthetic.generators import digits, make_bags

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
