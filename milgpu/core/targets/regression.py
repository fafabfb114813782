"""A number for each bag."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from milgpu.core.labels import as_numbers, is_unknown
from milgpu.core.metrics import REGRESSION_METRICS
from milgpu.core.registry import storable
from milgpu.core.targets.base import Evidence, Target, numbers_of_cells, or_none, spread_of
from milgpu.runtime.errors import InputError

MOST_STRATA = 5
STRATUM_BAGS = 20  # the fewest


@storable("Regression")
@dataclass(frozen=True, eq=False)
class Regression(Target):
    """A number for each bag. Codes and scores have shape (rows,), and are in the labels' own units.

    An instance's score is the number that would be predicted for it as a bag of one.

    Attributes
    ----------
    mean, deviation : float
        Of the training labels. A fit works on `standardised` labels, so that its parameters suit any units.
    """

    mean: float
    deviation: float

    name = "regression"
    metrics = REGRESSION_METRICS
    default_metric = "bag_r2"
    pooling = "mean"
    has_amounts = True
    plot = "true_and_predicted"

    @classmethod
    def from_labels(cls, labels: np.ndarray, positive: Any = None) -> Self:
        values = cls(0.0, 1.0).encode(labels)
        if not np.ptp(values):
            raise InputError(f"all bags have the label {values[0]:g}; regression needs labels that differ")
        unit = 2.0 ** np.frexp(np.ptp(values))[1]  # changes no digit, and keeps the squares within range
        return cls(float(values.mean()), float(unit * (values / unit).std()))

    @property
    def units(self) -> tuple[float, float]:
        return self.mean, self.deviation

    def standardised(self, values: np.ndarray) -> np.ndarray:
        """The inverse of `scores`."""
        return (values - self.mean) / self.deviation

    def describe(self, labels: np.ndarray | None) -> str:
        return "" if labels is None else f"labels {spread_of(self.encode(labels))}"

    def encode(self, labels: np.ndarray, what: str = "label") -> np.ndarray:
        if labels.ndim != 1 or labels.dtype.names:
            raise InputError(f"regression takes one number for each bag, not {what}s with several parts")
        return as_numbers(labels, f"regression needs numbers, but one {what} is")

    def encode_instances(self, labels: np.ndarray) -> np.ndarray:
        """Labels of at most two values mark instances, as a mask of tumour does, and are no numbers to predict."""
        are_marks = labels.ndim == 1 and len(set(labels[~is_unknown(labels)].tolist())) <= 2
        return self.unknown(len(labels)) if are_marks else super().encode_instances(labels)

    def may_be_mask(self, labels: np.ndarray, bag_labels: np.ndarray, sizes: np.ndarray) -> bool:
        """Marks of 0 and 1 are amounts themselves only if the bags' labels are their shares or their counts."""
        if labels.ndim > 1 or labels.dtype.kind not in "biuf" or not np.isin(labels[~is_unknown(labels)], (0, 1)).all():
            return False
        amounts = np.asarray(bag_labels, float)
        are_shares = ((amounts >= 0) & (amounts <= 1)).all()
        counts = np.add.reduceat(labels.astype(float), np.cumsum(sizes) - sizes)
        return not (are_shares or (np.isnan(counts) | (counts == amounts)).all())

    def unknown(self, count: int) -> np.ndarray:
        return np.full(count, np.nan)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        values = self.encode(labels)
        n_strata = int(np.clip(len(values) // STRATUM_BAGS, 1, MOST_STRATA))
        return np.searchsorted(np.quantile(values, np.arange(1, n_strata) / n_strata), values)

    def for_loss(self, codes: np.ndarray, class_weight: Any, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return super().for_loss(self.standardised(codes), class_weight, counts)

    def loss(self, logits: Tensor, codes: Tensor) -> Tensor:
        return (logits - codes.to(logits.dtype)).square() / 2

    def constant_logit(self, codes: np.ndarray, weights: np.ndarray) -> float:
        return float(np.average(codes, weights=weights))

    def derivatives(
        self, logits: np.ndarray, codes: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        errors = logits - codes
        return float(weights @ errors**2 / 2), weights * errors, weights

    def memberships(self, codes: Tensor) -> Tensor:
        return torch.stack([codes <= 0, codes > 0], 1)

    def scores(self, logits: Tensor) -> Tensor:
        return logits * self.deviation + self.mean

    def summarise(self, scores: np.ndarray) -> str:
        return spread_of(scores)

    def evidence(self, bag_scores: np.ndarray) -> Evidence:
        return Evidence(f"{bag_scores[0]:.4g}", "value predicted from each alone", None, None)

    def label_columns(self, codes: np.ndarray) -> dict[str, np.ndarray]:
        return {"label": or_none(codes, self.is_known(codes))}

    def codes_from_columns(self, table: Mapping[str, Any]) -> np.ndarray:
        return numbers_of_cells(table["label"])
