"""Bags as distributions: the generative model MI-GEN of Doran and Ray (AAAI 2014).

A bag B is drawn from a distribution over bags, and its instances from `Pr(x | B)`. The bag has the label `F(B)`, and
each instance the label `f(x)`. A negative bag never gives a positive instance; a positive one need not give any.
"""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.runtime.errors import InputError


class BagProcess:
    """A two-level sampler. A subclass defines the first four methods, and `concept` if it knows it.

    Bags are described in whatever way suits it, as the rows of an array.
    """

    def draw_bags(self, count: int, rng: np.random.Generator) -> np.ndarray:
        raise NotImplementedError

    def draw_instances(self, bags: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        """`(bags, size, features)`."""
        raise NotImplementedError

    def bag_labels(self, bags: np.ndarray) -> np.ndarray:
        """F, as booleans."""
        raise NotImplementedError

    def instance_labels(self, x: np.ndarray) -> np.ndarray:
        """f of `(instances, features)`, as booleans."""
        raise NotImplementedError

    def concept(self, x: np.ndarray) -> np.ndarray:
        """The p-concept c(x) of Eq. 1: the probability that an instance at x came from a positive bag."""
        raise NotImplementedError

    def sample(self, n_bags: int, size: int = 1, random_state: int | None = 0) -> Dataset:
        """Bags of `size` instances, with the labels of both levels."""
        if not all(isinstance(number, int | np.integer) and number >= 1 for number in (n_bags, size)):
            raise InputError(f"n_bags and size must be whole numbers from 1, got {n_bags!r} and {size!r}")
        rng = np.random.default_rng(random_state)
        bags = self.draw_bags(n_bags, rng)
        x = np.asarray(self.draw_instances(bags, size, rng))
        if x.ndim != 3 or x.shape[:2] != (n_bags, size):
            raise InputError(f"draw_instances must give ({n_bags}, {size}, features), not {x.shape}")
        x = x.reshape(n_bags * size, -1)
        labels, truth = np.asarray(self.bag_labels(bags), bool), np.asarray(self.instance_labels(x), bool)
        if (wrong := truth.reshape(n_bags, size).any(1) & ~labels).any():
            raise InputError(f"bag {wrong.argmax()} is negative and gave a positive instance, which MI-GEN forbids")
        return Dataset(Bags(x, np.full(n_bags, size)), labels * 1, instance_labels=truth * 1)


class FiniteProcess(BagProcess):
    """Finitely many bags over finitely many instances, so that Definition 1 can be checked.

    Parameters
    ----------
    instances, f : `(instances, features)` distinct rows, and their labels.
    bag_probabilities, F : `Pr(B)`, and the bags' labels.
    conditionals : `(bags, instances)`, `Pr(x | B)`.
    """

    def __init__(
        self, instances: ArrayLike, f: ArrayLike, bag_probabilities: ArrayLike, F: ArrayLike, conditionals: ArrayLike
    ) -> None:
        self.instances, self.f, self.F = np.asarray(instances, float), np.asarray(f) > 0, np.asarray(F) > 0
        self.bag_probabilities, self.conditionals = (
            np.asarray(bag_probabilities, float),
            np.asarray(conditionals, float),
        )
        if self.instances.ndim != 2 or len(np.unique(self.instances, axis=0)) != len(self.f):
            raise InputError(f"instances must be a matrix of {len(self.f)} distinct rows, one for each label in f")
        for name, shape in (("bag_probabilities", self.F.shape), ("conditionals", (len(self.F), len(self.f)))):
            given = getattr(self, name)
            if given.shape != shape or (given < 0).any() or not np.allclose(given.sum(-1), 1):
                raise InputError(f"{name} must have the shape {shape}, no negative entry, and rows that sum to 1")

    @property
    def marginal(self) -> np.ndarray:
        """`Pr(x)` of each instance."""
        return self.bag_probabilities @ self.conditionals

    @property
    def gamma(self) -> float:
        """The largest gamma for which condition 3 holds."""
        return float(1 - self.concept(self.instances[~self.f & (self.marginal > 0)]).max(initial=0))

    def violations(self, gamma: float, marginal: ArrayLike | None = None) -> list[str]:
        """How this process fails to be in MI-GEN(marginal, f, gamma); empty if it is. None is its own marginal."""
        if not 0 < gamma <= 1:
            raise InputError(f"gamma must be above 0 and at most 1, got {gamma!r}")
        own, c = self.marginal, self.concept(self.instances)
        wanted = own if marginal is None else np.asarray(marginal, float)
        if wanted.shape != own.shape:
            raise InputError(f"marginal must have a probability for each of {len(own)} instances")
        off, noisy = ~np.isclose(own, wanted), ~self.f & (c > 1 - gamma + 1e-12)
        leaks = np.argwhere((self.conditionals > 0) & self.f & ~self.F[:, None])
        return [
            *(f"condition 1: instance {j} has probability {own[j]:g}, not {wanted[j]:g}" for j in np.flatnonzero(off)),
            *(f"condition 2: the negative bag {b} can give the positive instance {j}" for b, j in leaks),
            *(f"condition 3: the negative instance {j} has c = {c[j]:g}" for j in np.flatnonzero(noisy)),
        ]

    def draw_bags(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(len(self.F), count, p=self.bag_probabilities)

    def draw_instances(self, bags: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        drawn = np.empty((len(bags), size), np.int64)
        for bag in np.unique(bags):
            drawn[bags == bag] = rng.choice(len(self.f), ((bags == bag).sum(), size), p=self.conditionals[bag])
        return self.instances[drawn]

    def bag_labels(self, bags: np.ndarray) -> np.ndarray:
        return self.F[bags]

    def instance_labels(self, x: np.ndarray) -> np.ndarray:
        return self.f[self._places(x)]

    def concept(self, x: np.ndarray) -> np.ndarray:
        """NaN for an instance that no bag gives."""
        own = np.where(self.marginal > 0, self.marginal, np.nan)
        return (self.bag_probabilities * self.F @ self.conditionals / own)[self._places(x)]

    def _places(self, x: np.ndarray) -> np.ndarray:
        distinct, code = np.unique(np.vstack([self.instances, x]), axis=0, return_inverse=True)
        if len(distinct) > len(self.f):
            raise InputError("x has a row that is not one of the process's instances")
        return np.argsort(code[: len(self.f)])[code[len(self.f) :]]


class IIDTuples(BagProcess):
    """Blum and Kalai's (1998) model: a bag is the uniform distribution over `r` independent instances.

    A sample of size r is the tuple itself.

    Parameters
    ----------
    draw : `draw(count, rng)` gives `(count, features)` instances.
    f : labels them.
    positive_share : `Pr(f(x) = 1)`, which `gamma` and `concept` need.
    """

    def __init__(
        self,
        draw: Callable[[int, np.random.Generator], np.ndarray],
        f: Callable[[np.ndarray], np.ndarray],
        r: int,
        positive_share: float,
    ) -> None:
        if not (isinstance(r, int | np.integer) and r >= 1 and 0 <= positive_share <= 1):
            raise InputError(f"r must be a whole number from 1, and positive_share a share; got {r}, {positive_share}")
        self.draw, self.f, self.r = draw, f, r
        self.gamma = (1 - positive_share) ** (r - 1)  # that a negative instance's companions are all negative

    def draw_bags(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return np.reshape(self.draw(count * self.r, rng), (count, self.r, -1))

    def draw_instances(self, bags: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        return bags[:, np.arange(size) % self.r]  # a tuple's order is random already

    def bag_labels(self, bags: np.ndarray) -> np.ndarray:
        return self.instance_labels(bags.reshape(-1, bags.shape[2])).reshape(len(bags), self.r).max(1)

    def instance_labels(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.f(x)) > 0

    def concept(self, x: np.ndarray) -> np.ndarray:
        return np.where(self.instance_labels(x), 1.0, 1 - self.gamma)
