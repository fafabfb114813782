"""A time to an event for each bag, which may be censored."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from scipy.special import logit
from torch import Tensor
from torch.nn import functional

from milgpu.core.arrays import on_host
from milgpu.core.labels import as_numbers
from milgpu.core.metrics import Metric, Weights
from milgpu.core.registry import storable
from milgpu.core.survival import breslow, c_index
from milgpu.core.targets.base import (
    LEAST_CURVATURE,
    Evidence,
    Target,
    numbers_of_cells,
    or_none,
    spread_of,
    without_nan,
)
from milgpu.runtime.errors import InputError

FEWEST_EVENTS = 50  # from which some bags are set aside
MOST_EXPONENT = 30.0  # so that a network which has gone astray gives no infinite loss


def survival_labels(event: np.ndarray, time: np.ndarray) -> np.ndarray:
    """scikit-survival's structured array, of shape (rows,), from two arrays of that shape."""
    event, time = on_host(event), on_host(time)
    labels = np.empty(len(time), [("event", bool), ("time", np.float64)])
    labels["event"] = event
    labels["time"] = time
    return labels


def _c_index(codes: np.ndarray, scores: np.ndarray, weights: Weights) -> float:
    return c_index(codes[:, 0] == 1, codes[:, 1], scores, weights)


@storable("Survival")
@dataclass(frozen=True, eq=False)
class Survival(Target):
    """Right-censored times, learnt by Cox's partial likelihood, with Breslow's treatment of ties.

    Labels are a structured array of (event, time), and codes have shape (rows, 2): the event as 0 or 1, and the time.
    Scores have shape (rows,), and a higher one is a higher risk: here the logarithm of a relative hazard. An instance's
    is the risk that it would have as a bag of one.

    The partial likelihood compares each bag with all that outlive it. Given Breslow's baseline hazard H at a bag's
    time, it has the gradient of `H exp(risk) - event risk`, which is one bag's alone. So a network estimates H from all
    its training bags after each epoch, and batches of any size, in any number of processes, follow that gradient.
    """

    name = "survival"
    metrics = {"c_index": Metric(_c_index)}  # noqa: RUF012
    default_metric = "bag_c_index"
    pooling = "logsumexp"  # a bag's hazard is the mean of its instances'
    pools_folds = False
    has_baseline = True
    has_times = True
    plot = "kaplan_meier"

    @classmethod
    def from_labels(cls, labels: np.ndarray, positive: Any = None) -> Self:
        target = cls()
        if not target.encode(labels)[:, 0].any():
            raise InputError("no training bag has an event; check whether the column means event= or censored=")
        return target

    def with_intervals(self, labels: np.ndarray, intervals: int) -> "Hazards":
        return Hazards.of(self.encode(labels), intervals)

    def describe(self, labels: np.ndarray | None) -> str:
        if labels is None:
            return ""
        n_events = int(self.encode(labels)[:, 0].sum())
        return f"{n_events:,} events, {len(labels) - n_events:,} censored"

    def encode(self, labels: np.ndarray, what: str = "label") -> np.ndarray:
        parts = labels.dtype.names or ()
        if len(parts) != 2 or labels.dtype[0].kind != "b":
            raise InputError(
                "survival labels are a structured array of (event, time) whose first field is boolean, as in "
                "scikit-survival; of a table, name the columns with time=, and event= or censored="
            )
        time = as_numbers(labels[parts[1]], "a time must be a number, but one is")
        if (time < 0).any():
            raise InputError(f"a time cannot be negative, but one is {np.nanmin(time):g}")
        return np.column_stack([np.where(np.isnan(time), np.nan, labels[parts[0]]), time])

    def encode_instances(self, labels: np.ndarray) -> np.ndarray:
        return super().encode_instances(labels) if labels.dtype.names else self.unknown(len(labels))

    def unknown(self, count: int) -> np.ndarray:
        return np.full((count, 2), np.nan)

    def strata(self, labels: np.ndarray) -> np.ndarray:
        codes = labels if labels.ndim == 2 else self.encode(labels)
        return codes[:, 0].astype(np.int64)

    def signal(self, codes: np.ndarray) -> np.ndarray:
        """Martingale residuals: the event, less the hazard that all the rows have gathered by its time."""
        event = codes[:, 0] == 1
        log_cumulative, _ = breslow(event, codes[:, 1], np.zeros(len(codes)), np.ones(len(codes)))
        return event - np.exp(log_cumulative)

    def suffices_to_validate(self, codes: np.ndarray) -> bool:
        """Times are so noisy that a network overfits them within a few epochs, so even a rough stop is a gain."""
        return bool(codes[:, 0].sum() >= FEWEST_EVENTS)

    def for_loss(self, codes: np.ndarray, class_weight: Any, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The columns are the event, the rank of the time, and the two results of `breslow`."""
        ranks = np.unique(codes[:, 1], return_inverse=True)[1]
        columns = np.column_stack([codes[:, 0], ranks, np.zeros((len(codes), 2))])
        return super().for_loss(columns, class_weight, counts)

    def with_baseline(self, codes: np.ndarray, logits: np.ndarray, weights: np.ndarray) -> np.ndarray:
        event = codes[:, 0] == 1
        log_cumulative, log_step = breslow(event, codes[:, 1], logits, weights)
        return np.column_stack([codes[:, :2], log_cumulative, np.where(event, log_step, 0.0)])

    def loss(self, logits: Tensor, codes: Tensor) -> Tensor:
        """Summed over the bags that gave the baseline, this is the negative log partial likelihood plus a constant."""
        event, _, log_cumulative, log_step = codes.to(logits.dtype).unbind(1)
        return (logits + log_cumulative).clamp_max(MOST_EXPONENT).exp() - event * (logits + log_step)

    def derivatives(
        self, logits: np.ndarray, codes: np.ndarray, weights: np.ndarray
    ) -> tuple[float, np.ndarray, np.ndarray]:
        """The baseline is that of these rows alone."""
        if not len(logits):
            return 0.0, logits, logits
        event, _, log_cumulative, log_step = self.with_baseline(codes, logits, weights).T
        expected = np.exp(np.minimum(logits + log_cumulative, MOST_EXPONENT))
        loss = weights @ (expected - event * (1 + logits + log_step))
        return float(loss), weights * (expected - event), weights * np.maximum(expected, LEAST_CURVATURE)

    def memberships(self, codes: Tensor) -> Tensor:
        return torch.stack([codes[:, 0] == 0, codes[:, 0] == 1], 1)

    def summarise(self, scores: np.ndarray) -> str:
        return f"risks {spread_of(scores)}"

    def evidence(self, bag_scores: np.ndarray) -> Evidence:
        return Evidence(f"risk {bag_scores[0]:.3g}", "risk predicted from each alone", 0, None)

    def label_columns(self, codes: np.ndarray) -> dict[str, np.ndarray]:
        known = self.is_known(codes)
        return {"time": or_none(codes[:, 1], known), "event": or_none((codes[:, 0] == 1).astype(np.int64), known)}

    def columns(self, scores: np.ndarray) -> dict[str, np.ndarray]:
        return {"score": without_nan(scores)}

    def codes_from_columns(self, table: Mapping[str, Any]) -> np.ndarray:
        return np.column_stack([numbers_of_cells(table["event"]), numbers_of_cells(table["time"])])


@storable("Hazards")
@dataclass(frozen=True, eq=False)
class Hazards(Survival):
    """Right-censored times, learnt as the chance of the event in each of some intervals, for one who has reached it.

    A network has a logit for each interval. The score is the sum, over the intervals, of the chance that the event has
    come by their ends. A censored bag counts as having survived each interval of which it saw half.

    Attributes
    ----------
    ends : ndarray of shape (intervals,)
        Each interval has a like share of the training events, and includes its end. The last ends with the last event.

    References
    ----------
    Gensheimer and Narasimhan, "A scalable discrete-time survival model for neural networks", PeerJ 7, 2019.
    """

    ends: np.ndarray

    pooling = "mean"
    has_baseline = False

    @classmethod
    def of(cls, codes: np.ndarray, intervals: int) -> Self:
        """The target for some training codes. Where times tie, there may be fewer intervals."""
        event_times = codes[codes[:, 0] == 1, 1]
        return cls(np.unique(np.quantile(event_times, np.arange(1, intervals + 1) / intervals, method="inverted_cdf")))

    @property
    def n_outputs(self) -> int:
        return len(self.ends)

    def for_loss(self, codes: np.ndarray, class_weight: Any, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Of shape (rows, 2, intervals): whether the event came in each interval, and whether that interval counts."""
        event = codes[:, :1] == 1
        time = codes[:, 1:]
        own_interval = np.searchsorted(self.ends, time)
        intervals = np.arange(self.n_outputs)
        middles = (self.ends + np.append(0.0, self.ends[:-1])) / 2
        counted = np.where(event, intervals <= own_interval, time >= middles)
        outcomes = np.stack([event & (intervals == own_interval), counted], 1)
        return Target.for_loss(self, outcomes.astype(np.float64), class_weight, counts)

    def loss(self, logits: Tensor, codes: Tensor) -> Tensor:
        came, counted = codes.to(logits.dtype).unbind(1)
        by_interval = functional.binary_cross_entropy_with_logits(logits.reshape(came.shape), came, reduction="none")
        return (by_interval * counted).sum(1)

    def first_logits(self, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
        outcomes, _ = self.for_loss(codes, None, weights)
        came, counted = np.tensordot(weights, outcomes, 1)
        return logit((came + 0.5) / (counted + 1))

    def memberships(self, codes: Tensor) -> Tensor:
        came = codes[:, 0] == 1
        return came if self.n_outputs > 1 else torch.cat([~came, came], 1)

    def scores(self, logits: Tensor) -> Tensor:
        log_survival = functional.logsigmoid(-logits.reshape(len(logits), -1)).cumsum(1)
        return -log_survival.expm1().sum(1)
