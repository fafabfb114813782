"""A stream of random numbers for each model of a stack on the CPU: the one that torch would give that model alone."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import torch

from milgpu.nn.fused.layer import SEEDS
from milgpu.nn.stacked.twister import Twisters


class TorchGenerators:
    """What `Twisters` does, from torch's own generators."""

    def __init__(self, seeds: Sequence[int]) -> None:
        self.generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def bernoulli(self, out: np.ndarray, bounds: np.ndarray, probabilities: np.ndarray) -> None:
        """As `Twisters.bernoulli`."""
        parts = torch.from_numpy(out).tensor_split(bounds[1:-1].tolist())
        for own, probability, generator in zip(parts, probabilities.tolist(), self.generators, strict=True):
            if probability == 1:
                own.fill_(True)
            elif len(own):
                own.bernoulli_(probability, generator=generator)

    def integer(self, model: int) -> int:
        """As `Twisters.integer`, modulo `SEEDS`."""
        return int(torch.randint(SEEDS, (), generator=self.generators[model]))


@cache
def fastest_generators() -> type[Twisters | TorchGenerators]:
    """`Twisters`, unless this build of torch draws its masks in another way, as some with MKL do."""
    results = []
    for kind in (Twisters, TorchGenerators):
        generators = kind([0])
        mask = np.empty((8, 64), bool)
        generators.bernoulli(mask, np.array([0, 8]), np.array([0.3]))
        results.append((mask.tobytes(), generators.integer(0) % SEEDS))
    return Twisters if results[0] == results[1] else TorchGenerators
