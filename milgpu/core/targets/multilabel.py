"""Several labels for each bag."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy.special import expit, logit
from torch import Tensor
from torch.nn import functional

from milgpu.core.labels import as_flags, find_labels, is_unknown
from milgpu.core.metrics import MULTI_LABEL_METRICS, MULTI_LABEL_PROBABILITY_METRICS
from milgpu.core.registry import storable
from milgpu.core.targets.base import FEWEST_TO_VALIDATE, RARE, Evidence, Target, numbers_of_cells, or_none, without_nan
from milgpu.runtime.errors import InputError, listed


@storable("MultiLabel")
@dataclass(frozen=True, eq=False)
class MultiLabel(Target):
    """Several labels, each of which a bag has or lacks. Labels, codes and scores have shape (rows, labels).

    A code is 1, 0, or NaN where that label is unknown. A score above zero predicts its label.

    Attributes
    ----------
    names : ndarray of shape (labels,)
    """

    names: np.ndarray

    name = "multilabel"
    metrics = MULTI_LABEL_METRICS
    probability_metrics = MULTI_LABEL_PROBABILITY_METRICS
    default_metric = "bag_auc"
    has_probabilities = True
    is_categorical = True
    has_several_labels = True
    needs_one_vs_rest = True
    predicts_by_sign = True

    @classmethod
    def from_labels(cls, labels: np.ndarray, positive: Any = None, names: Any = None) -> Self:
        if labels.ndim != 2:
            raise InputError("target=multilabel needs a column for each of two labels or more, as in label=[a,b]")
        has_names = isinstance(names, list) and len(names) == labels.shape[1]
        return cls(np.array(names) if has_names else np.arange(labels.shape[1]))

    def describe(self, labels: np.ndarray | None) -> str:
        if labels is None:
            return ""
        codes = self.encode(labels)
        positives = (codes == 1).sum(0)
        text = f"{len(self.names)} labels, of {positives.min():,} to {positives.max():,} bags each"
        return f"{text}; {np.isnan(codes).sum():,} unknown" if np.isnan(codes).any() else text

    def encode(self, labels: np.ndarray, what: str = "label") -> np.ndarray:
        if labels.shape[1:] != self.names.shape:
            raise InputError(f"each row needs the {len(self.names)} {what}s {listed(self.names)}; got {labels.shape}")
        columns = zip(self.names.tolist(), labels.T, strict=True)
        return np.column_stack([as_flags(column, f"the {what} {name!r}") for name, column in columns])

    def encode_instances(self, labels: np.ndarray) -> np.ndarray:
        """In a single column, each instance names its one label."""
        if labels.ndim == 2:
            return super().encode_instances(labels)
        values, inverse = np.unique(labels.astype(str), return_inverse=True)
        columns = np.array(find_labels(values.tolist(), self.names.tolist()))
        has = columns[inverse, None] == np.arange(len(self.names))
        is_known = ~is_unknown(labels) & has.any()
        return np.where(is_known[:, None], has, np.nan)

    def in_own_order(self, labels: np.ndarray, columns: Sequence[str] | None) -> np.ndarray:
        if not columns or labels.ndim != 2 or self.names.dtype.kind != "U":
            return labels
        if set(columns) != set(self.names.tolist()):
            raise InputError(f"the model has the labels {listed(self.names)}, but these data have {listed(columns)}")
        return labels[:, [list(columns).index(name) for name in self.names.tolist()]]

    def unknown(self, count: int) -> np.ndarray:
        return np.full((count, len(self.names)), np.nan)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        """Each bag's rarest label, or -1 if it has none."""
        has = self.encode(labels) == 1
        return np.where(has.any(1), np.where(has, has.sum(0), np.inf).argmin(1), -1)

    def binary_problems(self, codes: np.ndarray) -> dict[Any, np.ndarray]:
        return dict(zip(self.output_names, np.nan_to_num(codes, nan=-1).astype(np.int64).T, strict=True))

    @property
    def n_outputs(self) -> int:
        return len(self.names)

    def suffices_to_validate(self, codes: np.ndarray) -> bool:
        return bool(min((codes == 0).sum(), (codes == 1).sum()) >= FEWEST_TO_VALIDATE * len(self.names))

    def for_loss(self, codes: np.ndarray, class_weight: Any, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of shape (rows, 2, labels): the label, and its weight, which is 0 if it is unknown."""
        weights = np.zeros_like(codes)
        for value in (0, 1):
            if class_weight == "balanced":
                own = counts @ ~np.isnan(codes) / np.maximum(2 * counts @ (codes == value), 1e-300)
            elif set(class_weight or ()) - {0, 1}:
                raise InputError("for target=multilabel, class_weight is 'balanced', or has the keys 0 and 1")
            else:
                own = (class_weight or {}).get(value, 1.0)
            weights += (codes == value) * own
        return np.stack([codes == 1, weights], 1), np.ones(len(codes))

    def binary_weights(self, class_weight: Any, labels: np.ndarray, counts: np.ndarray) -> np.ndarray:
        outcomes, _ = self.for_loss(np.where(labels < 0, np.nan, labels), class_weight, counts)
        return outcomes[:, 1]

    def loss(self, logits: Tensor, codes: Tensor) -> Tensor:
        has, weights = codes.to(logits.dtype).unbind(1)
        return (functional.binary_cross_entropy_with_logits(logits, has, reduction="none") * weights).sum(1)

    def first_logits(self, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """The log odds of each rare label. See `Classes.first_logits`."""
        share = (weights @ (codes == 1) + 0.5) / (weights @ ~np.isnan(codes) + 1)
        return np.where(2 * np.minimum(share, 1 - share) < RARE, logit(share), 0.0)

    def memberships(self, codes: Tensor) -> Tensor:
        return codes[:, 0] == 1

    def predict(self, scores: np.ndarray) -> np.ndarray:
        return (without_nan(scores) > 0).astype(np.int64)

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        return expit(without_nan(scores))

    def summarise(self, scores: np.ndarray) -> str:
        counts = zip(self.output_names, self.predict(scores).sum(0).tolist(), strict=True)
        return ", ".join(f"{count:,} with {name!r}" for name, count in counts)

    def evidence(self, bag_scores: np.ndarray) -> Evidence:
        best = int(bag_scores[0].argmax())
        prediction = ", ".join(map(str, self.names[bag_scores[0] > 0])) or "no label"
        return Evidence(prediction, f"evidence for {self.names[best]}", best, 0.0)

    def label_columns(self, codes: np.ndarray) -> dict[str, np.ndarray]:
        columns = self.output_columns("label", codes)
        return {name: or_none((column == 1).astype(np.int64), ~np.isnan(column)) for name, column in columns.items()}

    def columns(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        return self.output_columns("score", scores) | self.output_columns("prediction", self.predict(scores))

    @property
    def output_names(self) -> list[Any]:
        return self.names.tolist()

    def codes_from_columns(self, table: Mapping[str, Any]) -> np.ndarray:
        return np.column_stack([numbers_of_cells(table[f"label_{name}"]) for name in self.output_names])
