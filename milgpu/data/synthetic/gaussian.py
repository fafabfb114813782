"""The synthetic data of Doran and Ray (AAAI 2014)."""

import numpy as np
from scipy.integrate import quad
from scipy.stats import norm

from milgpu.core.dataset import Dataset
from milgpu.data.synthetic.generative import BagProcess
from milgpu.runtime.errors import InputError

REACH = 3.0  # the depth of h at which varying noise reaches its least


class GaussianMixture(BagProcess):
    """Instances come from Gaussians at (0, 0) and (1, 1) with covariance I / 2; those with `h = x1 + x2 - 1 > 0` are
    positive.

    A negative instance lies in a positive bag with probability `1 - gamma` under "constant" noise. Under "varying"
    noise that holds at the boundary, and falls linearly to `1 - sqrt(gamma)` at h = -3. Of all the processes with
    this p-concept, this one has two bags: the instances' distributions given each label.
    """

    def __init__(self, gamma: float = 0.1, noise: str = "constant") -> None:
        if not (isinstance(gamma, int | float | np.floating) and 0 < gamma <= 1):
            raise InputError(f"gamma must be above 0 and at most 1, got {gamma!r}")
        if noise not in ("constant", "varying"):
            raise InputError(f"noise must be constant or varying, got {noise!r}")
        self.gamma, self.noise = float(gamma), noise

    def draw_marginal(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.integers(2, size=(count, 1)) + rng.standard_normal((count, 2)) * 0.5**0.5

    def instance_labels(self, x: np.ndarray) -> np.ndarray:
        return x.sum(-1) > 1

    def concept(self, x: np.ndarray) -> np.ndarray:
        return 1 - self._negative_chance(x.sum(-1) - 1)

    def _negative_chance(self, h: np.ndarray) -> np.ndarray:
        depth = np.clip(-h / REACH, 0, 1) if self.noise == "varying" else 0.0
        return np.where(h > 0, 0.0, self.gamma + depth * (self.gamma**0.5 - self.gamma))

    def draw_bags(self, count: int, rng: np.random.Generator) -> np.ndarray:
        def density(h: float) -> float:
            return float(self._negative_chance(np.array(h)) * (norm.pdf(h - 1) + norm.pdf(h + 1)) / 2)

        return rng.random(count) >= quad(density, -12, 0, points=[-REACH])[0]

    def bag_labels(self, bags: np.ndarray) -> np.ndarray:
        return bags

    def draw_instances(self, bags: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        """By rejection. A negative bag's chances are scaled to at most 1, so that a small gamma costs no more."""
        positive = np.repeat(bags, size)
        x, waiting = np.empty((len(positive), 2)), np.arange(len(positive))
        highest = float(self._negative_chance(np.array(-REACH)))
        while len(waiting):
            x[waiting] = drawn = self.draw_marginal(len(waiting), rng)
            negative = self._negative_chance(drawn.sum(1) - 1)
            waiting = waiting[rng.random(len(waiting)) >= np.where(positive[waiting], 1 - negative, negative / highest)]
        return x.reshape(len(bags), size, 2)


def gaussian(
    gamma: float = 0.1, noise: str = "constant", n_bags: int = 2000, size: int = 1, random_state: int | None = 0
) -> Dataset:
    """With `size=1`, the paper's bag-labelled instances."""
    return GaussianMixture(gamma, noise).sample(n_bags, size, random_state)
