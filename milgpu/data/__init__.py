"""Readers, the catalogue of public data sets, and generators."""

from milgpu.data.catalogue import fetch
from milgpu.data.gaussian import GaussianMixture
from milgpu.data.generative import BagProcess, FiniteProcess, IIDTuples
from milgpu.data.generators import digits, make_bags
from milgpu.data.reading import read

__all__ = ["BagProcess", "FiniteProcess", "GaussianMixture", "IIDTuples", "digits", "fetch", "make_bags", "read"]
