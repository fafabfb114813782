"""Generated bags, whose instance labels are known: made from ordinary labelled rows, or drawn from distributions.

The second kind follows the generative model MI-GEN of Doran and Ray (AAAI 2014). A bag B is drawn from a distribution
over bags, and its instances from `Pr(x | B)`. The bag has the label `F(B)`, and each instance the label `f(x)`. A
negative bag never gives a positive instance; a positive one need not give any.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.integrate import quad
from scipy.stats import norm

from milgpu.core.bags import Bags
from milgpu.core.dataset import Dataset
from milgpu.core.labels import as_labels, binary_classes, index_of_positive, same_label
from milgpu.core.rules import FRACTION, SHARE, at_least, one_of
from milgpu.core.schema import Schema
from milgpu.runtime.errors import InputError

REACH = 3.0  # varying noise falls from the boundary h = 0 to h = -REACH, and is constant beyond


def make_bags(
    x: Any,
    y: ArrayLike,
    positives: int = 1,
    size: int = 2,
    *,
    positive: Any = None,
    n_bags: int | None = None,
    feature_names: Sequence[str] | None = None,
    random_state: int | None = 0,
) -> Dataset:
    """Build bags from labelled rows, in the configuration `positives/size` of Vanwinckelen et al., section 4.1.

    Half of the bags are positive, and no row is used twice. The bags, and the rows in each, are shuffled.

    Parameters
    ----------
    x : array or DataFrame of shape (rows, features)
        The text columns of a data frame are one-hot coded.
    y : array of shape (rows,)
        The label of each row. There must be two classes, unless `positive` is given.
    positives : int, default=1
        The number of positive rows in a positive bag.
    size : int, default=2
        The number of rows in every bag.
    positive : label, optional
        The class of `y` that stands against all the others.
    n_bags : int, optional
        An even number. The default is as many as the rows allow.
    feature_names : sequence of str, optional
        The default is a data frame's column names.
    random_state : int or None, default=0

    Returns
    -------
    Dataset
        With bag labels and instance labels, both 0 or 1. `bags.source_rows` has each instance's row in `x`.
    """
    if hasattr(x, "columns"):
        import pandas as pd

        x = pd.get_dummies(x, prefix_sep="=")
        feature_names = [str(name) for name in x.columns] if feature_names is None else feature_names
    features = Bags(x, np.ones(len(x), np.int64)).x  # checked, and as a float tensor
    is_positive = _positive_mask(as_labels(y, np.arange(len(features))), positive)
    if not (isinstance(positives, int) and isinstance(size, int) and 1 <= positives <= size):
        raise InputError(f"positives must be a whole number from 1 to size, got {positives!r} of {size!r}")
    n_bags = _checked_bag_count(is_positive, positives, size, n_bags)
    rows = _draw_rows(is_positive, positives, size, n_bags, np.random.default_rng(random_state))

    schema = Schema(None if feature_names is None else tuple(feature_names))
    bags = Bags(features[rows.ravel()], np.full(n_bags, size), ids=np.arange(n_bags).astype(str), schema=schema)
    bags.source_rows = rows.ravel()
    bags.has_given_order = True
    instance_labels = is_positive[rows].astype(np.int64)  # (bags, size)
    return Dataset(bags, instance_labels.max(1), instance_labels=instance_labels.ravel())


def _positive_mask(labels: np.ndarray, positive: Any) -> np.ndarray:
    if positive is None:
        return np.isin(labels, binary_classes(labels)[1:].tolist())
    classes = np.unique(labels)
    positive = classes[index_of_positive(positive, classes)]
    return np.isin(labels, [label for label in classes if same_label(label, positive)])


def _checked_bag_count(is_positive: np.ndarray, positives: int, size: int, n_bags: int | None) -> int:
    """`n_bags` if the rows allow it; for None, as many as they allow."""
    n_positive = int(is_positive.sum())
    n_negative = len(is_positive) - n_positive
    # Bags come in pairs, one of each class.
    negatives_per_pair = 2 * size - positives
    max_bags = 2 * min(n_positive // positives, n_negative // negatives_per_pair)
    if n_bags is None:
        n_bags = max_bags
    if not isinstance(n_bags, int | np.integer) or not 2 <= n_bags <= max_bags or n_bags % 2:
        raise InputError(
            f"{n_positive} positive and {n_negative} negative rows allow an even number of {positives}/{size} bags, "
            f"up to {max_bags}; {n_bags} cannot be made"
        )
    return n_bags


def _draw_rows(is_positive: np.ndarray, positives: int, size: int, n_bags: int, rng: np.random.Generator) -> np.ndarray:
    """The indices of each bag's rows, of shape (n_bags, size)."""
    positive_rows = rng.permutation(np.flatnonzero(is_positive))
    negative_rows = rng.permutation(np.flatnonzero(~is_positive))

    positive_slots = np.zeros((n_bags, size), dtype=bool)
    positive_slots[: n_bags // 2, :positives] = True
    positive_slots = rng.permutation(positive_slots)  # shuffles the bags
    positive_slots = rng.permuted(positive_slots, axis=1)  # shuffles within each bag
    negative_slots = ~positive_slots

    rows = np.empty((n_bags, size), dtype=np.int64)
    rows[positive_slots] = positive_rows[: positive_slots.sum()]
    rows[negative_slots] = negative_rows[: negative_slots.sum()]
    return rows


def digits(digit: int = 9, positives: int = 2, size: int = 10, random_state: int | None = 0) -> Dataset:
    """Build bags of the 8 x 8 handwritten digits (Alpaydin and Kaynak, UCI) that come with scikit-learn.

    Parameters
    ----------
    digit : int, default=9
        The positive class.
    positives : int, default=2
        The number of images of `digit` in a positive bag.
    size : int, default=10
        The number of images in every bag.
    random_state : int or None, default=0

    Returns
    -------
    Dataset
        With 64 features, bag labels and instance labels.
    """
    from sklearn.datasets import load_digits

    table = load_digits()
    return make_bags(
        table.data,
        table.target,
        positives,
        size,
        positive=digit,
        feature_names=table.feature_names,
        random_state=random_state,
    )


class BagProcess:
    """A two-level sampler, which draws bags and then instances from each bag.

    A subclass defines `draw_bags`, `draw_instances`, `bag_labels` and `instance_labels`, and `concept` if it knows
    it. It describes a bag in whatever way suits it, such as an index or a distribution's parameters.
    """

    def draw_bags(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draw bags from `Pr(B)`.

        Parameters
        ----------
        count : int
        rng : numpy.random.Generator

        Returns
        -------
        ndarray of shape (count, ...)
            A description of each bag, for `draw_instances` and `bag_labels`.
        """
        raise NotImplementedError

    def draw_instances(self, bags: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        """Draw instances from `Pr(x | B)` for each bag.

        Parameters
        ----------
        bags : ndarray of shape (bags, ...)
            From `draw_bags`.
        size : int
            The number of instances to draw from each bag.
        rng : numpy.random.Generator

        Returns
        -------
        ndarray of shape (bags, size, features)
        """
        raise NotImplementedError

    def bag_labels(self, bags: np.ndarray) -> np.ndarray:
        """The labels F(B) of bags from `draw_bags`, as booleans of shape (bags,)."""
        raise NotImplementedError

    def instance_labels(self, x: np.ndarray) -> np.ndarray:
        """The labels f(x) of instances of shape (instances, features), as booleans of shape (instances,)."""
        raise NotImplementedError

    def concept(self, x: np.ndarray) -> np.ndarray:
        """The p-concept c(x) of Eq. 1: the probability that an instance at x came from a positive bag.

        Parameters
        ----------
        x : ndarray of shape (instances, features)

        Returns
        -------
        ndarray of shape (instances,)
        """
        raise NotImplementedError

    def sample(self, n_bags: int, size: int = 1, random_state: int | None = 0) -> Dataset:
        """Draw a data set.

        Parameters
        ----------
        n_bags : int
        size : int, default=1
            The number of instances in every bag.
        random_state : int or None, default=0

        Returns
        -------
        Dataset
            With bag labels and instance labels, both 0 or 1.
        """
        at_least(1).check("n_bags", n_bags)
        at_least(1).check("size", size)
        rng = np.random.default_rng(random_state)
        bags = self.draw_bags(n_bags, rng)
        x = np.asarray(self.draw_instances(bags, size, rng))
        if x.ndim != 3 or x.shape[:2] != (n_bags, size):
            raise InputError(f"draw_instances must give ({n_bags}, {size}, features), not {x.shape}")
        x = x.reshape(n_bags * size, -1)

        labels = np.asarray(self.bag_labels(bags), bool)
        instance_labels = np.asarray(self.instance_labels(x), bool)
        has_positive = instance_labels.reshape(n_bags, size).any(1)
        forbidden = has_positive & ~labels
        if forbidden.any():
            raise InputError(f"bag {forbidden.argmax()} is negative and gave a positive instance, which MI-GEN forbids")
        return Dataset(Bags(x, np.full(n_bags, size)), labels.astype(int), instance_labels=instance_labels.astype(int))


class FiniteProcess(BagProcess):
    """Finitely many bags over finitely many instances, so that Definition 1 can be checked.

    A bag is described by its index.

    Parameters
    ----------
    instances : array of shape (instances, features)
        Distinct rows.
    f : array of shape (instances,)
        The instances' labels. Above zero is positive.
    bag_probabilities : array of shape (bags,)
        `Pr(B)`.
    F : array of shape (bags,)
        The bags' labels. Above zero is positive.
    conditionals : array of shape (bags, instances)
        `Pr(x | B)`.
    """

    def __init__(
        self, instances: ArrayLike, f: ArrayLike, bag_probabilities: ArrayLike, F: ArrayLike, conditionals: ArrayLike
    ) -> None:
        self.instances = np.asarray(instances, float)
        self.f = np.asarray(f) > 0
        self.F = np.asarray(F) > 0
        self.bag_probabilities = np.asarray(bag_probabilities, float)
        self.conditionals = np.asarray(conditionals, float)
        if self.instances.ndim != 2 or len(np.unique(self.instances, axis=0)) != len(self.f):
            raise InputError(f"instances must be a matrix of {len(self.f)} distinct rows, one for each label in f")
        _check_distributions("bag_probabilities", self.bag_probabilities, self.F.shape)
        _check_distributions("conditionals", self.conditionals, (len(self.F), len(self.f)))

    @property
    def marginal(self) -> np.ndarray:
        """ndarray of shape (instances,): `Pr(x)`."""
        return self.bag_probabilities @ self.conditionals

    @property
    def gamma(self) -> float:
        """The largest gamma for which condition 3 holds: `c(x) <= 1 - gamma` for every negative instance."""
        negatives = self.instances[~self.f & (self.marginal > 0)]
        return float(1 - self.concept(negatives).max(initial=0))

    def violations(self, gamma: float, marginal: ArrayLike | None = None) -> list[str]:
        """Check the three conditions of Definition 1, under which this process is in MI-GEN(marginal, f, gamma).

        1. The instances have the distribution `marginal`.
        2. No negative bag can give a positive instance.
        3. Every negative instance has `c(x) <= 1 - gamma`.

        Parameters
        ----------
        gamma : float in (0, 1]
        marginal : array of shape (instances,), optional
            The default is the process's own.

        Returns
        -------
        list of str
            A line for each violation; empty if there is none.
        """
        FRACTION.check("gamma", gamma)
        actual = self.marginal
        wanted = actual if marginal is None else np.asarray(marginal, float)
        if wanted.shape != actual.shape:
            raise InputError(f"marginal must have a probability for each of {len(actual)} instances")

        found = []
        for j in np.flatnonzero(~np.isclose(actual, wanted)):
            found.append(f"condition 1: instance {j} has probability {actual[j]:g}, not {wanted[j]:g}")

        gives_positive = (self.conditionals > 0) & self.f  # (bags, instances)
        for bag, j in np.argwhere(gives_positive & ~self.F[:, None]):
            found.append(f"condition 2: the negative bag {bag} can give the positive instance {j}")

        c = self.concept(self.instances)
        too_noisy = ~self.f & (c > 1 - gamma + 1e-12)
        for j in np.flatnonzero(too_noisy):
            found.append(f"condition 3: the negative instance {j} has c = {c[j]:g}")
        return found

    def draw_bags(self, count: int, rng: np.random.Generator) -> np.ndarray:
        return rng.choice(len(self.F), count, p=self.bag_probabilities)

    def draw_instances(self, bags: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        indices = np.empty((len(bags), size), np.int64)
        for bag in np.unique(bags):
            is_this_bag = bags == bag
            indices[is_this_bag] = rng.choice(len(self.f), (is_this_bag.sum(), size), p=self.conditionals[bag])
        return self.instances[indices]

    def bag_labels(self, bags: np.ndarray) -> np.ndarray:
        return self.F[bags]

    def instance_labels(self, x: np.ndarray) -> np.ndarray:
        return self.f[self._indices_of(x)]

    def concept(self, x: np.ndarray) -> np.ndarray:
        """The p-concept c(x), of shape (instances,). It is NaN for an instance that no bag gives."""
        joint = (self.bag_probabilities * self.F) @ self.conditionals  # of each instance and a positive bag
        marginal = np.where(self.marginal > 0, self.marginal, np.nan)
        return (joint / marginal)[self._indices_of(x)]

    def _indices_of(self, x: np.ndarray) -> np.ndarray:
        """The index, into `instances`, of each row of `x`."""
        n_known = len(self.f)
        distinct, codes = np.unique(np.vstack([self.instances, x]), axis=0, return_inverse=True)
        if len(distinct) > n_known:
            raise InputError("x has a row that is not one of the process's instances")
        index_of_code = np.argsort(codes[:n_known])
        return index_of_code[codes[n_known:]]


class IIDTuples(BagProcess):
    """Blum and Kalai's (1998) model: a bag is the uniform distribution over `r` independent instances.

    A bag is described by its tuple of instances, and a sample of size r is the tuple itself.

    Parameters
    ----------
    draw : callable
        `draw(count, rng)` returns instances, as an array of shape (count, features).
    f : callable
        Takes such an array, and returns labels of shape (count,). Above zero is positive.
    r : int
        The number of instances in a tuple.
    positive_share : float in [0, 1]
        `Pr(f(x) = 1)`, which `gamma` and `concept` need.

    Attributes
    ----------
    gamma : float
        The probability that the other instances in a negative instance's tuple are all negative.
    """

    def __init__(
        self,
        draw: Callable[[int, np.random.Generator], np.ndarray],
        f: Callable[[np.ndarray], np.ndarray],
        r: int,
        positive_share: float,
    ) -> None:
        at_least(1).check("r", r)
        (SHARE | FRACTION).check("positive_share", positive_share)
        self.draw = draw
        self.f = f
        self.r = r
        self.gamma = (1 - positive_share) ** (r - 1)

    def draw_bags(self, count: int, rng: np.random.Generator) -> np.ndarray:
        instances = self.draw(count * self.r, rng)
        return np.reshape(instances, (count, self.r, -1))

    def draw_instances(self, bags: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
        return bags[:, np.arange(size) % self.r]  # a tuple's order is random already

    def bag_labels(self, bags: np.ndarray) -> np.ndarray:
        instance_labels = self.instance_labels(bags.reshape(-1, bags.shape[2]))
        return instance_labels.reshape(len(bags), self.r).max(1)

    def instance_labels(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(self.f(x)) > 0

    def concept(self, x: np.ndarray) -> np.ndarray:
        return np.where(self.instance_labels(x), 1.0, 1 - self.gamma)


def _check_distributions(name: str, probabilities: np.ndarray, shape: tuple[int, ...]) -> None:
    if probabilities.shape != shape or (probabilities < 0).any() or not np.allclose(probabilities.sum(-1), 1):
        raise InputError(f"{name} must have the shape {shape}, no negative entry, and rows that sum to 1")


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
        FRACTION.check("gamma", gamma)
        one_of("constant", "varying").check("noise", noise)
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
