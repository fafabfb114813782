"""Extraction leaves the caller's random numbers alone, and the caller's settings change no feature."""

import numpy as np
import pytest
import torch

from milgpu.data.raw.encoders import Encoder

transformers = pytest.importorskip("transformers")
TILES = np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8)


def test_an_encoder_is_loaded_and_run_apart_from_the_caller(tmp_path):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(image_size=32, patch_size=16, **sizes)
    transformers.ViTModel(config, add_pooling_layer=False).save_pretrained(tmp_path)

    def features():
        return Encoder.of(tmp_path, 32, 32, torch.device("cpu"), mean=0.5, std=0.5)(TILES)

    before = torch.get_rng_state()
    expected = features()
    assert torch.equal(torch.get_rng_state(), before)
    with torch.autocast("cpu"), torch.device("meta"):
        np.testing.assert_array_equal(features(), expected)
