"""The base class of the targets."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from torch import Tensor

from milgpu.core.labels import is_unknown
from milgpu.core.metrics import Metric
from milgpu.core.schema import Schema
from milgpu.runtime.errors import InputError

RARE = 0.25  # a class is rare if it has less than this part of an even share
LEAST_CURVATURE = 0.01  # of a loss, so that a row which is surely wrong calls for no endless step
FEWEST_TO_VALIDATE = 500  # bags of a class. With fewer, the validation loss is mostly noise.


class Evidence(NamedTuple):
    """What a heat map shows of a bag.

    Attributes
    ----------
    prediction : str
        For the bag.
    caption : str
        Of the instances' scores.
    column : int or None
        Of the scores and the attention, where they have several.
    neutral : float or None
        The score that speaks for nothing; None if there is no such score.
    """

    prediction: str
    caption: str
    column: int | None
    neutral: float | None


class Target(ABC):
    """A kind of label, with what the training labels say of it, such as the classes.

    A new kind is a frozen dataclass in `KINDS`. A learner names the kinds that it takes in its `_targets`.

    Attributes
    ----------
    name : str
        As `target=` takes it.
    metrics : dict from str to Metric
        By their names without the level, such as "auc".
    probability_metrics : dict from str to Metric
        Likewise, those of the bags' probabilities.
    default_metric : str
        By which models are chosen, such as "bag_auc".
    pooling : {"max", "mean", "logsumexp"}
        How a bag's score comes from its instances', where those were trained on inherited labels.
    pools_folds : bool
        Whether the scores of different models can be measured together.
    needs_every_stratum : bool
        Whether a fit needs a training bag of each of the `strata`.
    has_baseline : bool
        Whether the loss depends on the other bags' logits, through `with_baseline`.
    has_probabilities : bool
        Whether scores can be log odds, for `probabilities`.
    is_categorical : bool
        Whether the labels are classes or flags, so that each column of scores ranks positives against negatives.
    has_classes : bool
        Whether each bag has exactly one of the `class_names`.
    has_several_labels : bool
        Whether the labels have a named column for each output.
    has_amounts : bool
        Whether the labels are numbers to be predicted.
    has_times : bool
        Whether the labels are times to an event, which may be censored.
    needs_one_vs_rest : bool
        Whether a method of two classes needs a model for each of the `binary_problems`.
    outputs_compete : bool
        Whether the highest of a row's scores decides, so that the columns cannot be cut one by one.
    predicts_by_sign : bool
        Whether each score predicts by its sign alone, so that a threshold can move it.
    plot : str or None
        The name of the picture that shows a run's predictions, if there is one.
    """

    name: ClassVar[str]
    metrics: ClassVar[Mapping[str, Metric]]
    probability_metrics: ClassVar[Mapping[str, Metric]] = {}
    default_metric: ClassVar[str]
    pooling: ClassVar[str] = "max"
    pools_folds: ClassVar[bool] = True
    needs_every_stratum: ClassVar[bool] = False
    has_baseline: ClassVar[bool] = False
    has_probabilities: ClassVar[bool] = False
    is_categorical: ClassVar[bool] = False
    has_classes: ClassVar[bool] = False
    has_several_labels: ClassVar[bool] = False
    has_amounts: ClassVar[bool] = False
    has_times: ClassVar[bool] = False
    needs_one_vs_rest: ClassVar[bool] = False
    outputs_compete: ClassVar[bool] = False
    predicts_by_sign: ClassVar[bool] = False
    plot: ClassVar[str | None] = None

    @classmethod
    @abstractmethod
    def from_labels(cls, labels: np.ndarray, positive: Any = None) -> Self:
        """The target of some training labels. Labels that it cannot take raise an `InputError` that says why."""

    @abstractmethod
    def describe(self, labels: np.ndarray | None) -> str:
        """A few words on some bags' labels, for the log; empty if there is nothing to say."""

    @property
    def loss_name(self) -> str:
        """A key that is the same for targets whose fits can share a batch or a stack."""
        return type(self).__name__

    def in_words(self) -> str:
        """The kind, for a message: "3 classes" or "target=survival"."""
        return f"target={self.name}"

    def for_schema(self, schema: Schema) -> "Target":
        """This target, with what the schema of its training bags says of their labels."""
        return self

    def with_intervals(self, labels: np.ndarray, intervals: int) -> "Target":
        """The target that learns these training labels in discrete intervals of time. Without times, it is this one."""
        return self

    # Labels and their codes

    @property
    def class_names(self) -> np.ndarray:
        """ndarray of shape (classes,): the label that each code stands for. It is empty unless `has_classes`."""
        return np.empty(0)

    @property
    def output_names(self) -> list[Any]:
        """A name for each column of values that have several: the classes, the labels, or else numbers."""
        return list(range(max(2, self.n_outputs)))

    @property
    def units(self) -> tuple[float, float]:
        """The mean and the standard deviation of labels that have units of their own, and else 0 and 1."""
        return 0.0, 1.0

    def standardised(self, values: np.ndarray) -> np.ndarray:
        """Codes or scores without their `units`."""
        return values

    def as_trained(self, labels: np.ndarray) -> np.ndarray:
        """A data set's own labels, of shape (rows, ...), as the training labels were given."""
        return labels

    @abstractmethod
    def encode(self, labels: np.ndarray, what: str = "label") -> np.ndarray:
        """The labels' codes, of shape (rows, ...). `what` names the labels in a message."""

    def encode_instances(self, labels: np.ndarray) -> np.ndarray:
        """The codes of instance labels. They are unknown if they say nothing of this target."""
        return self.encode(labels, "instance label")

    def may_be_mask(self, labels: np.ndarray, bag_labels: np.ndarray, sizes: np.ndarray) -> bool:
        """Whether the instance labels of some bags may be a mask, as of tumour, that says nothing of this target."""
        return False

    def in_own_order(self, labels: np.ndarray, columns: Sequence[str] | None) -> np.ndarray:
        """Labels that were read from some named `columns`, in the order of the training labels' columns."""
        return labels

    @abstractmethod
    def unknown(self, count: int) -> np.ndarray:
        """The codes of `count` unknown labels."""

    def is_known(self, codes: np.ndarray) -> np.ndarray:
        """A mask of shape (rows,): the rows that have a label."""
        return ~is_unknown(codes)

    @abstractmethod
    def strata(self, labels: np.ndarray) -> np.ndarray:
        """A value for each bag, of shape (bags,), from labels or codes. Every fold gets a like share of each value."""

    def binary_problems(self, codes: np.ndarray) -> dict[Any, np.ndarray]:
        """For a method of two classes: each score column's name, and its labels as 1, 0, or -1 where unknown."""
        return {}

    def signal(self, codes: np.ndarray) -> np.ndarray:
        """Numbers in the shape of the scores, with which good scores rise; NaN where a label is unknown."""
        columns = list(self.binary_problems(codes).values())
        if not columns:
            return codes.astype(np.float64)
        labels = np.column_stack(columns)
        return np.where(labels >= 0, labels, np.nan)

    def against_the_rest(self, codes: np.ndarray, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For the curves of a categorical target: all the known labels as 0 and 1, flat, and their scores."""
        has_label = self.is_known(codes)
        labels = self.signal(codes[has_label])
        known = ~np.isnan(labels)
        return labels[known].astype(np.int64), scores[has_label][known]

    def binary_weights(self, class_weight: Any, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The factors that `class_weight` puts on labels of 1, 0 and -1 for unknown, of shape (rows, outputs).

        They broadcast to that shape. `counts`, of shape (rows,), says how many times each row counts.
        """
        self.refuse_class_weight(class_weight)
        return np.ones(labels.shape)

    # Networks

    @property
    def n_outputs(self) -> int:
        """How many logits a network gives for a bag."""
        return 1

    def suffices_to_validate(self, codes: np.ndarray) -> bool:
        """Whether these training labels are enough for a network to gain by setting some aside to stop early."""
        return len(codes) >= 2 * FEWEST_TO_VALIDATE

    def for_loss(self, codes: np.ndarray, class_weight: Any, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """What `loss` takes for some bags that count `counts` times each, and a factor on each one's loss.

        That is all that the loss needs, so the networks of one stack may have different targets of one kind.
        """
        self.refuse_class_weight(class_weight)
        return codes, np.ones(len(codes))

    def refuse_class_weight(self, class_weight: Any) -> None:
        """Raise an `InputError` unless it is None."""
        if class_weight is not None:
            raise InputError(f"class_weight has no meaning for target={self.name}; leave it out, or weigh the bags")

    def with_baseline(self, codes: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The result of `for_loss`, brought up to date with the logits of all those bags."""
        return codes

    @abstractmethod
    def loss(self, logits: Tensor, codes: Tensor) -> Tensor:
        """A network's loss for each row, of shape (rows,). The codes are from `for_loss`."""

    def first_logits(self, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The logits, of shape (outputs,), from which a network starts to learn these weighted training labels."""
        return np.zeros(self.n_outputs)

    @abstractmethod
    def memberships(self, codes: Tensor) -> Tensor:
        """For CLAM's clustering, a mask of each row's classes, of shape (rows, max(2, outputs)). See `loss`."""

    def comparable(self, logits: Tensor) -> Tensor:
        """Logits with the same loss, which can be compared from one row to another."""
        return logits

    def scores(self, logits: Tensor) -> Tensor:
        """The scores that a learner reports for a network's logits."""
        return logits

    # Boosting

    def constant_logit(self, codes: np.ndarray, weights: np.ndarray) -> float:
        """The one logit that suits some weighted rows best. The codes are from `for_loss`."""
        return 0.0

    def derivatives(
        self, logits: np.ndarray, codes: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The weighted sum of `loss` over some rows of one logit, and its first and second derivative in each."""
        raise NotImplementedError(f"{self.in_words()} has more than one logit for a bag")

    # Scores

    def predict(self, scores: np.ndarray) -> np.ndarray:
        """What each row's scores predict."""
        return without_nan(scores)

    def votes(self, scores: np.ndarray) -> np.ndarray:
        """Of a categorical target, a mask in the shape of the scores: those that speak for their class or label."""
        return scores == scores.max(-1, keepdims=True) if self.outputs_compete else scores > 0

    def default_score(self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> float:
        """What a learner's `score` gives: the accuracy for classes, as in scikit-learn, and else `default_metric`."""
        return self.metrics[self.default_metric.removeprefix("bag_")](self.encode(labels), scores, weights)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        """Probabilities of shape (rows, classes or labels), from scores that are log odds."""
        raise InputError(f"target={self.name} has no probabilities; use predict")

    @property
    def all_metrics(self) -> dict[str, Metric]:
        """`metrics` and `probability_metrics`."""
        return {**self.metrics, **self.probability_metrics}

    def measure(self, codes: np.ndarray, scores: np.ndarray, of_probabilities: bool = False) -> dict[str, float]:
        """Every metric of scores, or of probabilities, over the rows that have a label. Empty if none has."""
        known = self.is_known(codes)
        if not known.any():
            return {}
        codes = codes[known]
        scores = scores[known]
        metrics = self.probability_metrics if of_probabilities else self.metrics
        return {name: metric(codes, scores) for name, metric in metrics.items()}

    @abstractmethod
    def summarise(self, scores: np.ndarray) -> str:
        """A few words on some bags' predictions, for the log."""

    @abstractmethod
    def evidence(self, bag_scores: np.ndarray) -> Evidence:
        """What to show of one bag, given its scores, of shape (1, ...)."""

    # Tables

    @abstractmethod
    def label_columns(self, codes: np.ndarray) -> dict[str, np.ndarray]:
        """The columns of an output table that hold the labels, by name. An unknown label is None."""

    def columns(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        """The columns of an output table that hold the scores and the predictions, by name."""
        return {"score": scores, "prediction": self.predict(scores)}

    def output_columns(self, name: str, values: np.ndarray) -> dict[str, np.ndarray]:
        """Table columns for values of shape (rows,), or (rows, outputs), such as attention weights."""
        if values.ndim == 1:  # one value serves all the outputs
            return {name: values}
        return {f"{name}_{output}": column for output, column in zip(self.output_names, values.T, strict=True)}

    def outputs_from_columns(self, name: str, table: Mapping[str, Any]) -> np.ndarray:
        """Undo `output_columns`."""
        if name in table:
            return np.asarray(table[name], dtype=np.float64)
        return np.column_stack([table[f"{name}_{output}"] for output in self.output_names]).astype(np.float64)

    @abstractmethod
    def codes_from_columns(self, table: Mapping[str, Any]) -> np.ndarray:
        """The codes back from a table that has their `label_columns` as text, which is empty where unknown."""

    def scores_from_columns(self, table: Mapping[str, Any]) -> np.ndarray:
        """The scores back from a table that has their `columns`."""
        if self.needs_one_vs_rest:
            return np.column_stack([table[f"score_{output}"] for output in self.output_names]).astype(np.float64)
        return np.asarray(table["score"], dtype=np.float64)


def without_nan(scores: np.ndarray) -> np.ndarray:
    """Scores of shape (rows, ...), unless one is NaN, which would pass for the negative class."""
    rows, *_ = np.nonzero(np.isnan(scores))
    if len(rows):
        raise InputError(f"score number {rows[0]} is NaN, so it predicts nothing; look for extreme features")
    return scores


def or_none(values: np.ndarray, is_known: np.ndarray) -> np.ndarray:
    """Values of shape (rows,), with None in place of those that are not known."""
    return values if is_known.all() else np.where(is_known, values, None)  # type: ignore[call-overload]


def numbers_of_cells(cells: Any) -> np.ndarray:
    """A table's column of text as numbers, with NaN for an empty cell."""
    return np.array([cell or "nan" for cell in cells], dtype=np.float64)


def spread_of(scores: np.ndarray) -> str:
    """The range and the median of some scores, in words."""
    return f"from {scores.min():.4g} to {scores.max():.4g}, with a median of {np.median(scores):.4g}"
