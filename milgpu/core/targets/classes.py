"""One class for each bag."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from scipy.special import expit, log_expit, softmax
from torch import Tensor
from torch.nn import functional

from milgpu.core.labels import any_classes, binary_classes, encode, is_unknown
from milgpu.core.metrics import BINARY_METRICS, MULTI_CLASS_METRICS, PROBABILITY_METRICS
from milgpu.core.schema import Schema
from milgpu.core.targets.base import FEWEST_TO_VALIDATE, LEAST_CURVATURE, RARE, Evidence, Target, or_none, without_nan


@dataclass(frozen=True, eq=False)
class Classes(Target):
    """One class for each bag. A label's code is its index in `classes`, and -1 if it is unknown.

    Attributes
    ----------
    classes : ndarray of shape (classes,)
    coded_classes : ndarray or None
        For a model that was fitted to `Dataset.y`, the data set's own classes, into which `classes` are indices.
    """

    classes: np.ndarray
    coded_classes: np.ndarray | None = None

    name = "classes"
    probability_metrics = PROBABILITY_METRICS
    default_metric = "bag_auc"
    needs_every_stratum = True
    has_probabilities = True
    is_categorical = True
    has_classes = True

    def in_words(self) -> str:
        return f"{len(self.classes)} classes"

    def for_schema(self, schema: Schema) -> "Classes":
        return replace(self, coded_classes=np.array(schema.coded_classes) if schema.coded_classes else None)

    @property
    def class_names(self) -> np.ndarray:
        return self.classes

    @property
    def output_names(self) -> list[Any]:
        return self.classes.tolist()

    def encode(self, labels: np.ndarray, what: str = "label") -> np.ndarray:
        return encode(labels, self.classes, what)

    def as_trained(self, labels: np.ndarray) -> np.ndarray:
        return labels if self.coded_classes is None else encode(labels, self.coded_classes)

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

    def default_score(self, labels: np.ndarray, scores: np.ndarray, weights: np.ndarray | None = None) -> float:
        is_right = encode(labels, self.classes, may_be_new=True) == self.predict_codes(scores)
        return float(np.average(is_right, weights=weights))

    def binary_weights(self, class_weight: Any, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
        codes = labels[:, 0] if labels.shape[1] == 1 else labels.argmax(1)
        return self.class_weights(class_weight, codes, counts)[codes, None]

    def suffices_to_validate(self, codes: np.ndarray) -> bool:
        return bool(np.bincount(codes).min() >= FEWEST_TO_VALIDATE)

    def for_loss(self, codes: np.ndarray, class_weight: Any, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return codes, self.class_weights(class_weight, codes, counts)[codes]

    def memberships(self, codes: Tensor) -> Tensor:
        return codes[:, None] == torch.arange(len(self.classes), device=codes.device)

    def summarise(self, scores: np.ndarray) -> str:
        counts = Counter(self.predict(scores).tolist())
        return ", ".join(f"{count:,} as {name!r}" for name, count in counts.most_common())

    def evidence(self, bag_scores: np.ndarray) -> Evidence:
        (predicted,) = self.predict_codes(bag_scores).tolist()
        shown = predicted if self.outputs_compete else 1
        return Evidence(str(self.classes[predicted]), f"evidence for {self.classes[shown]} (log odds)", shown, 0.0)

    def label_columns(self, codes: np.ndarray) -> dict[str, np.ndarray]:
        return {"label": or_none(self.classes[codes], self.is_known(codes))}

    def codes_from_columns(self, table: Mapping[str, Any]) -> np.ndarray:
        code_of_cell = {str(label): code for code, label in enumerate(self.classes.tolist())} | {"": -1}
        return np.array([code_of_cell[cell] for cell in table["label"]], np.int64)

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


class Binary(Classes):
    """Two classes, `[negative, positive]`. Scores have shape (rows,), and one above zero predicts positive."""

    metrics = BINARY_METRICS
    predicts_by_sign = True

    @classmethod
    def from_labels(cls, labels: np.ndarray, positive: Any = None) -> Self:
        return cls(binary_classes(labels, positive))

    def loss(self, logits: Tensor, codes: Tensor) -> Tensor:
        return functional.binary_cross_entropy_with_logits(logits, codes.to(logits.dtype), reduction="none")

    def constant_logit(self, codes: np.ndarray, weights: np.ndarray) -> float:
        return float(np.log((weights @ codes + 0.5) / (weights @ (1 - codes) + 0.5)))

    def derivatives(
        self, logits: np.ndarray, codes: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        p = expit(logits)
        loss = -weights @ log_expit(np.where(codes, logits, -logits))
        return float(loss), weights * (p - codes), weights * np.maximum(p * (1 - p), LEAST_CURVATURE)

    def predict_codes(self, scores: np.ndarray) -> np.ndarray:
        return (without_nan(scores) > 0).astype(np.intp)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return expit(without_nan(np.column_stack([-scores, scores])))

    def describe(self, labels: np.ndarray | None) -> str:
        if labels is None:
            return ""
        return f"{(self.encode(labels) == 1).sum():,} of the positive class, {self.classes[1].item()!r}"


class MultiClass(Classes):
    """More than two classes, sorted. Scores have shape (rows, classes): each class's log odds against the rest."""

    metrics = MULTI_CLASS_METRICS
    needs_one_vs_rest = True
    outputs_compete = True

    @classmethod
    def from_labels(cls, labels: np.ndarray, positive: Any = None) -> Self:
        return cls(any_classes(labels, positive))

    @property
    def n_outputs(self) -> int:
        return len(self.classes)

    def may_be_mask(self, labels: np.ndarray, bag_labels: np.ndarray, sizes: np.ndarray) -> bool:
        """They may if they are 0 and 1, and 1 occurs in bags of a class that is neither."""
        known = labels[~is_unknown(labels)].tolist()
        if labels.ndim > 1 or not set(known) <= {0, 1}:
            return False
        return not set(bag_labels.repeat(sizes)[labels == 1].tolist()) <= {0, 1}

    def binary_problems(self, codes: np.ndarray) -> dict[Any, np.ndarray]:
        return {label: (codes == code).astype(np.int64) for code, label in enumerate(self.output_names)}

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
        return without_nan(scores).argmax(1)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return softmax(log_expit(without_nan(scores)), axis=1)  # separate models' need not sum to 1

    def columns(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        return {"score": scores.max(1), "prediction": self.predict(scores), **self.output_columns("score", scores)}

    def describe(self, labels: np.ndarray | None) -> str:
        return f"for {len(self.classes)} classes"
