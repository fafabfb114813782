"""The work of `fixtures/v1/coarse`: slides, a user's function, and enough bags for release 0.1.0 to set some aside."""

import numpy as np
import torch

import milgpu

AS_THEN = {"scale": "standard", "threshold": None, "device": "cpu"}  # the settings of the stored checkpoints


def encoder(features):
    return torch.nn.Linear(features, 2)


def work(folder):
    folder.mkdir()
    y = np.arange(600) % 2
    for index, label in enumerate(y):
        np.save(folder / f"{index:03}.npy", (np.arange(6, dtype=np.float32).reshape(3, 2) * index % 7 + label))
    data = milgpu.Dataset(milgpu.read(folder, format="slides").bags, y)
    return milgpu.learners.ABMIL(encoder=encoder, attention_width=2, epochs=3, batch_size=100, **AS_THEN), data
