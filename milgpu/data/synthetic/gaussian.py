"""The synthetic data of Doran and Ray (AAAI 2014)."""

import numpy as np
from scipy.integrate import quad
from scipy.stats import norm

from milgpu.core.dataset import Dataset
from milgpu.data.synthetic.generative import BagProcess
from milgpu.runtime.errors import InputError

REACH = 3.0  # varying noise falls from the boundary h = 0 to h = -REACH, and is constant beyond


class GaussianMixture(BagProcess):
    """Two Gaussians in the plane, whose negative instances may lie in positive bags.

    Instances come from Gaussians at (0, 0) and (1, 1) with covariance I / 2. Those with `h = x1 + x2 - 1 > 0` are
    positive.

    Many processes have this p-concept. This one has just two bags, the distributions of the instances given each bag
    label, so a bag is described by its label.

    Parameters
    ----------
    gamma : float in (0, 1], default=0.1
        The least probability that a negative instance lies in a negative bag.
    noise : {"constant", "varying"}, default="constant"
        Under "constant" noise, a negative instance lies in a positive bag with probability `1 - gamma`. Under
        "varying" noise that holds at the boundary, and falls linearly to `1 - sqrt(gamma)` at h = -3.
    """

    def __init__(self, gamma: float = 0.1, noise: str = "constant") -> None:
        if not (isinstance(gamma, int | float | np.floating) and 0 < gamma <= 1):
            raise InputError(f"gamma must be above 0 and at most 1, got {gamma!r}")
        if noise not in ("constant", "varying"):
            raise InputError(f"noise must be constant or varying, got {noise!r}")
        self.gamma = float(gamma)
        self.noise = noise

    def draw_marginal(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw instances from the mixture `Pr(x)`, whatever their bags, as an array of shape (count, 2)."""
        centres = rng.integers(2, size=(count, 1))
        return centres + rng.standard_normal((count, 2)) * 0.5**0.5

    def instance_labels(self, x: np.ndarray) -> np.ndarray:
        return x.sum(-1) > 1

    def concept(self, x: np.ndarray) -> np.ndarray:
        return 1 - self._negative_bag_probability(x.sum(-1) - 1)

    def _negative_bag_probability(self, h: np.ndarray) -> np.ndarray:
        """The probability that an instance at `h` came from a negative bag."""
        depth = np.clip(-h / REACH, 0, 1) if self.noise == "varying" else 0.0
        if_negative = self.gamma + depth * (self.gamma**0.5 - self.gamma)
        return np.where(h > 0, 0.0, if_negative)

    def draw_bags(self, count: int, rng: np.random.Generator) -> np.ndarray:
        def joint_density(h: float) -> float:
            """Of `h` and a negative bag. Under the two Gaussians, h is N(-1, 1) and N(1, 1)."""
            both_densities = norm.pdf(h - 1) + norm.pdf(h + 1)
            return float(self._negative_bag_probability(np.array(h)) * both_densities / 2)

        negative_share, _ = quad(joint_density, -12, 0, points=[-REACH])
        return rng.random(count) >= negative_share

    def bag_labels(self, bags: np.ndarray) -> np.ndarray:
        return bags

    def draw_instances(self, bags: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        # Rejection sampling: a draw from the marginal is accepted with the probability of its bag's label. For a
        # negative bag that is divided by its maximum, so that a small gamma costs no more draws.
        in_positive_bag = np.repeat(bags, size)
        maximum = float(self._negative_bag_probability(np.array(-REACH)))
        x = np.empty((len(in_positive_bag), 2))
        pending = np.arange(len(x))
        while len(pending):
            proposals = self.draw_marginal(len(pending), rng)
            x[pending] = proposals
            p_negative = self._negative_bag_probability(proposals.sum(1) - 1)
            p_accept = np.where(in_positive_bag[pending], 1 - p_negative, p_negative / maximum)
            rejected = rng.random(len(pending)) >= p_accept
            pending = pending[rejected]
        return x.reshape(len(bags), size, 2)


def gaussian(
    gamma: float = 0.1, noise: str = "constant", n_bags: int = 2000, size: int = 1, random_state: int | None = 0
) -> Dataset:
    """Sample bags from a `GaussianMixture`.

    Parameters
    ----------
    gamma : float in (0, 1], default=0.1
        The least probability that a negative instance lies in a negative bag.
    noise : {"constant", "varying"}, default="constant"
        Whether that probability is the same everywhere, or grows away from the boundary.
    n_bags : int, default=2000
    size : int, default=1
        The number of instances in every bag. 1 gives the paper's bag-labelled instances.
    random_state : int or None, default=0

    Returns
    -------
    Dataset
        With two features, bag labels and instance labels.
    """
    return GaussianMixture(gamma, noise).sample(n_bags, size, random_state)
