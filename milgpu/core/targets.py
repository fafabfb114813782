"""What a learner predicts. A `Target` owns all that depends on the kind of label, so no other code asks for the kind.

Three words are used throughout:

    labels   what the user gave, such as "active" and "inactive"
    codes    the same as numbers, for learners and metrics
    scores   what a model gives for each bag or instance
"""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional

from milgpu.core.labels import any_classes, binary_classes, encode
from milgpu.core.metrics import BINARY_METRICS, MULTI_CLASS_METRICS, Metric, Weights
from milgpu.runtime.errors import InputError

RARE = 0.25  # a class is rare if it has less than this part of an even share


class Target(ABC):
    """A kind of label, with what the training labels say of it, such as the classes.

    A new kind is a subclass in `KINDS`. A learner names the kinds that it takes in its `_targets`.

    Attributes
    ----------
    metrics : dict from str to Metric
        By their names without the level, such as "auc".
    default_metric : str
        By which models are chosen, such as "bag_auc".
    """

    metrics: ClassVar[Mapping[str, Metric]]
    default_metric: ClassVar[str]

    @classmethod
    @abstractmethod
    def suits(cls, labels: np.ndarray) -> bool:
        """Whether labels of shape (bags,) are of this kind."""

    @classmethod
    @abstractmethod
    def from_labels(cls, labels: np.ndarray, positive: Any = None) -> Self:
        """The target of some training labels. Labels that it cannot take raise an `InputError` that says why."""

    @property
    @abstractmethod
    def n_outputs(self) -> int:
        """How many logits a network gives for a bag."""

    @abstractmethod
    def encode(self, labels: np.ndarray, what: str = "label") -> np.ndarray:
        """The code of each label. `what` names the labels in a message."""

    @abstractmethod
    def unknown(self, count: int) -> np.ndarray:
        """The codes of `count` unknown labels."""

    @abstractmethod
    def is_known(self, codes: np.ndarray) -> np.ndarray:
        """A mask of shape (rows,): the rows that have a label."""

    @abstractmethod
    def strata(self, labels: np.ndarray) -> np.ndarray:
        """A value for each bag, of shape (bags,). Every fold gets a like share of each value."""

    @abstractmethod
    def loss(self, logits: Tensor, codes: Tensor) -> Tensor:
        """A network's loss for each row, of shape (rows,)."""

    @abstractmethod
    def first_logits(self, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The logits, of shape (outputs,), from which a network starts to learn these weighted training labels."""

    @abstractmethod
    def comparable(self, logits: Tensor) -> Tensor:
        """Logits with the same loss, which can be compared from one row to another."""

    @abstractmethod
    def scores(self, logits: Tensor) -> Tensor:
        """The scores that a learner reports for a network's logits, in the same shape."""

    @abstractmethod
    def predict(self, scores: np.ndarray) -> np.ndarray:
        """The label that each row's scores predict."""

    @abstractmethod
    def columns(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """The columns of an output table, by name: "score", "prediction", and any more that the scores need."""

    @abstractmethod
    def output_columns(self, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
        """Table columns for values of shape (rows,), or (rows, outputs), such as attention weights."""

    @abstractmethod
    def scores_from_columns(self, table: Mapping[str, Any]) -> np.ndarray:
        """The scores back from a table that has their `columns`."""

    @abstractmethod
    def describe(self, labels: np.ndarray | None) -> str:
        """A few words on some bags' labels, for the log; empty if there is nothing to say."""

    def measure(self, codes: np.ndarray, scores: np.ndarray) -> dict[str, float]:
        """Every metric, over the rows that have a label. Empty if none has."""
        known = self.is_known(codes)
        if not known.any():
            return {}
        codes = codes[known]
        scores = scores[known]
        return {name: metric(codes, scores) for name, metric in self.metrics.items()}


@dataclass(frozen=True, eq=False)
class Classes(Target):
    """One class for each bag. A label's code is its index in `classes`, and -1 if it is unknown.

    Attributes
    ----------
    classes : ndarray of shape (classes,)
    """

    classes: np.ndarray
    default_metric = "bag_auc"

    def encode(self, labels: np.ndarray, what: str = "label") -> np.ndarray:
        return encode(labels, self.classes, what)

    def unknown(self, count: int) -> np.ndarray:
        return np.full(count, -1)

    def is_known(self, codes: np.ndarray) -> np.ndarray:
        return codes >= 0

    def strata(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def first_logits(self, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Those of the classes' shares if one is rare, and else zeros.

        From zeros, a network's first steps lower a rare class's score for every instance, and most for the unusual
        ones. Those then have no say in their bags, and get no gradient by which to rise again.
        """
        over_even = len(self.classes) * np.bincount(codes, weights, len(self.classes)) / weights.sum()
        if not 0 < over_even.min() < RARE:
            return np.zeros(self.n_outputs)
        logits = np.log(over_even)
        return np.diff(logits) if self.n_outputs == 1 else logits

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return self.classes[self.predict_codes(scores)]

    def output_columns(self, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
        if values.ndim == 1:  # one value serves all the classes
            return {name: values}
        return {f"{name}_{label}": column for label, column in zip(self.classes.tolist(), values.T, strict=True)}

    def class_weights(self, class_weight: Any, codes: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The weight of each class, as in scikit-learn.

        Parameters
        ----------
        class_weight : None, "balanced" or a dict from label to weight
        codes : ndarray of shape (examples,)
        counts : ndarray of shape (examples,)
            How many times each example counts.

        Returns
        -------
        ndarray of shape (classes,)
        """
        n_classes = len(self.classes)
        if class_weight == "balanced":
            return counts.sum() / (n_classes * np.bincount(codes, counts, minlength=n_classes))
        weights = np.ones(n_classes)
        if class_weight:
            labels = np.array(list(class_weight), dtype=object)
            weights[self.encode(labels, "class_weight label")] = list(class_weight.values())
        return weights

    @abstractmethod
    def predict_codes(self, scores: np.ndarray) -> np.ndarray:
        """The code of the class that each row's scores predict, of shape (rows,)."""

    @abstractmethod
    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Probabilities of shape (rows, classes), from scores that are log odds."""

    @abstractmethod
    def against_the_rest(self, codes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For ROC and PR curves: flat labels of 0 and 1, and their scores, of the rows that have a label."""

    @abstractmethod
    def class_to_explain(self, predicted: int) -> int:
        """The code of the class whose evidence a heat map shows, for a bag of this predicted code."""

    def for_class(self, values: np.ndarray, code: int) -> np.ndarray:
        """One class's column of instance scores or attention weights, of shape (rows,)."""
        return values if values.ndim == 1 else values[:, code]


class Binary(Classes):
    """Two classes, `[negative, positive]`. Scores have shape (rows,), and one above zero predicts positive."""

    metrics = BINARY_METRICS

    @classmethod
    def suits(cls, labels: np.ndarray) -> bool:
        return len(np.unique(labels)) <= 2

    @classmethod
    def from_labels(cls, labels: np.ndarray, positive: Any = None) -> Self:
        return cls(binary_classes(labels, positive))

    @property
    def n_outputs(self) -> int:
        return 1

    def loss(self, logits: Tensor, codes: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, codes.to(logits.dtype), reduction="none")

    def comparable(self, logits: Tensor) -> Tensor:
        return logits

    def scores(self, logits: Tensor) -> Tensor:
        return logits

    def predict_codes(self, scores: np.ndarray) -> np.ndarray:
        return (_checked(scores) > 0).astype(np.intp)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return expit(_checked(np.column_stack([-scores, scores])))

    def columns(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        return {"score": scores, "prediction": self.predict(scores)}

    def scores_from_columns(self, table: Mapping[str, Any]) -> np.ndarray:
        return np.asarray(table["score"], dtype=np.float64)

    def against_the_rest(self, codes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        known = self.is_known(codes)
        return codes[known], scores[known]

    def class_to_explain(self, predicted: int) -> int:
        return 1

    def describe(self, labels: np.ndarray | None) -> str:
        if labels is None:
            return ""
        return f"{(self.encode(labels) == 1).sum():,} of the positive class, {self.classes[1].item()!r}"


class MultiClass(Classes):
    """More than two classes, sorted. Scores have shape (rows, classes): each class's log odds against the rest."""

    metrics = MULTI_CLASS_METRICS

    @classmethod
    def suits(cls, labels: np.ndarray) -> bool:
        return len(np.unique(labels)) > 2

    @classmethod
    def from_labels(cls, labels: np.ndarray, positive: Any = None) -> Self:
        return cls(any_classes(labels, positive))

    @property
    def n_outputs(self) -> int:
        return len(self.classes)

    def loss(self, logits: Tensor, codes: Tensor) -> Tensor:
        return functional.cross_entropy(logits, codes, reduction="none")

    def comparable(self, logits: Tensor) -> Tensor:
        return logits.log_softmax(1)

    def scores(self, logits: Tensor) -> Tensor:
        log_p = logits.log_softmax(1)
        log_rest = torch.log1p(-log_p.exp())
        # For the likeliest class, 1 - p can lose its digits, so the others' probabilities are summed instead.
        likeliest = log_p.argmax(1, keepdim=True)
        log_others = log_p.scatter(1, likeliest, -torch.inf).logsumexp(1, keepdim=True)
        return log_p - log_rest.scatter(1, likeliest, log_others)

    def predict_codes(self, scores: np.ndarray) -> np.ndarray:
        return _checked(scores).argmax(1)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return expit(_checked(scores))

    def columns(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        return {"score": scores.max(1), "prediction": self.predict(scores), **self.output_columns("score", scores)}

    def scores_from_columns(self, table: Mapping[str, Any]) -> np.ndarray:
        return np.column_stack([table[f"score_{label}"] for label in self.classes.tolist()]).astype(np.float64)

    def against_the_rest(self, codes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        known = self.is_known(codes)
        is_class = codes[known, None] == np.arange(len(self.classes))
        return is_class.ravel().astype(np.int64), scores[known].ravel()

    def class_to_explain(self, predicted: int) -> int:
        return predicted

    def describe(self, labels: np.ndarray | None) -> str:
        return f"for {len(self.classes)} classes"


KINDS: tuple[type[Classes], ...] = (Binary, MultiClass)


def target_of_labels(labels: np.ndarray, positive: Any = None, kinds: Sequence[type[Classes]] = KINDS) -> Classes:
    """The target of some training labels.

    Parameters
    ----------
    labels : ndarray of shape (bags,)
    positive : optional
        The label of the positive class, where the labels do not say.
    kinds : sequence of subclasses of Target
        Those that the learner takes. If the labels suit none, the first says what is wrong.

    Returns
    -------
    Target
    """
    kind = next((kind for kind in kinds if kind.suits(labels)), kinds[0])
    return kind.from_labels(labels, positive)


def target_of_classes(classes: np.ndarray) -> Classes:
    """The target of a fitted model or of a run folder, from the classes that it has stored."""
    return Binary(classes) if len(classes) == 2 else MultiClass(classes)


def target_of_scores(scores: np.ndarray | Tensor) -> Classes:
    """For scores or logits that come without a learner, as in a user's own training loop. Classes count from 0."""
    return Binary(np.arange(2)) if scores.ndim == 1 else MultiClass(np.arange(scores.shape[1]))


def predicted(scores: np.ndarray) -> np.ndarray:
    """The codes, of shape (rows,), that scores of shape (rows,) or (rows, classes) predict."""
    return target_of_scores(scores).predict_codes(scores)


def _by_shape(name: str, codes: np.ndarray, scores: np.ndarray, weights: Weights) -> float:
    return target_of_scores(scores).metrics[name](codes, scores, weights)


# The metrics of every kind of target, for code that has only a name.
METRICS = {
    name: Metric(partial(_by_shape, name), metric.higher_is_better)
    for kind in KINDS
    for name, metric in kind.metrics.items()
}


def bag_metric(name: str, among: Mapping[str, Metric] = METRICS) -> Metric:
    """A metric by which models may be chosen.

    Parameters
    ----------
    name : str
        Such as "bag_auc". An instance metric is refused.
    among : dict from str to Metric
        A target's `metrics`; by default those of every target.

    Returns
    -------
    Metric
    """
    level, _, measure = str(name).partition("_")
    if level == "instance" and measure in among:
        raise InputError(f"a search cannot select by {name}, since instance labels serve for scoring alone")
    if level != "bag" or measure not in among:
        raise InputError(f"metric must be one of {', '.join(f'bag_{known}' for known in among)}; got {name!r}")
    return among[measure]


def _checked(scores: np.ndarray) -> np.ndarray:
    """Scores of shape (rows, ...), unless one is NaN, which would pass for the negative class."""
    rows, *_ = np.nonzero(np.isnan(scores))
    if len(rows):
        raise InputError(f"score number {rows[0]} is NaN, so it predicts nothing; look for extreme features")
    return scores
