"""Bags of raw patches for a network. They are held as rows, and get their shape back just before the encoder."""

from dataclasses import replace

import numpy as np

from milgpu.core.bags import Bags
from milgpu.preprocessing.outliers import sample_rows
from milgpu.preprocessing.scaling import Scaler

FEATURES_OF_USUAL = 256  # a micro-batch of patches has as many values as a usual one with this many features
SCALER_VALUES = 2**22  # the most that a scaler of channels is fitted to


def by_channel(bags: Bags, kind: str) -> Scaler:
    """A scaler that treats all the pixels of a channel alike, so that a pattern looks the same wherever it lies."""
    assert bags.schema.patch_shape is not None
    height, width, channels = bags.schema.patch_shape
    pixels = sample_rows(bags, max(1, SCALER_VALUES // bags.n_features)).reshape(-1, channels)
    scaler = Scaler.fit(pixels, kind)
    return replace(scaler, shift=np.tile(scaler.shift, height * width), scale=np.tile(scaler.scale, height * width))
