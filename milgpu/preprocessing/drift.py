"""Comparing new bags with a model's training bags: are they too unlike them, or are they the same bags?

Only a gross change is reported, such as another unit, so that ordinary held-out bags pass in silence.
"""

import warnings
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags, SparseBags
from milgpu.core.blocks import mixed, row_hashes, run_totals
from milgpu.core.deferred import DeferredBags, blocks_of_bags
from milgpu.core.lazy import LazyBags
from milgpu.core.registry import storable
from milgpu.core.schema import Schema
from milgpu.data.matching import in_layout_of
from milgpu.preprocessing.columns import encoded
from milgpu.preprocessing.outliers import FAR, TAIL, Ranges, column_extremes, is_code, rows_at
from milgpu.runtime.errors import DataWarning, listed

FACTOR = 10  # by which values or sizes must differ from the usual ones to be strange
MARGIN = 4  # bags, by which a majority must be exceeded, so that a few odd bags are no evidence
UNLIKELY = 1e-6  # the chance of an empty column, below which it is strange
FEWEST_EMPTY = 5  # rows that make an empty column
JUDGED_BAGS = 200  # of which one row each is judged
JUDGED_ON_DISK = 20


@storable("TrainingBags")
@dataclass(frozen=True, eq=False)
class TrainingBags:
    """What a model remembers of its training bags. The ranges of their features are in its scaler.

    Attributes
    ----------
    sizes : ndarray of shape (4,)
        The 10% quantile of their sizes, the median, the 90% quantile and the greatest.
    digests : uint64 ndarray of shape (bags,)
        A hash of each one's content, in ascending order.
    """

    sizes: np.ndarray
    digests: np.ndarray

    @classmethod
    def of(cls, bags: Bags) -> "TrainingBags":
        """The record of these bags."""
        return cls(np.quantile(bags.sizes, [0.1, 0.5, 0.9, 1.0]), np.sort(bag_digests(bags)))

    def after(self, earlier: "TrainingBags | None") -> "TrainingBags":
        """The record of a model that went on from one with an `earlier` record, and so has seen its bags too."""
        if earlier is None:
            return self
        return TrainingBags(self.sizes, np.sort(np.append(self.digests, np.setdiff1d(earlier.digests, self.digests))))

    @property
    def share_repeated(self) -> float:
        """The share of the bags that equal another. About as many new bags will equal one of them by chance."""
        counts = np.unique(self.digests, return_counts=True)[1]
        return counts[counts > 1].sum() / len(self.digests)

    def strange_sizes(self, sizes: np.ndarray) -> list[str]:
        """A phrase, if new bags have sizes that training did not prepare the model for.

        Bags of one are never strange, since they are how single instances are scored.
        """
        small, median, large, greatest = self.sizes
        are_larger = _is_most(sizes > max(FACTOR * median, 2 * large))
        are_smaller = _is_most(sizes < min(median / FACTOR, small / 2)) and sizes.max() > 1
        if are_larger or are_smaller:
            return [f"their median size is {np.median(sizes):,.0f} instances, against {median:,.0f} in training"]
        if sizes.max() > greatest * max(FACTOR, greatest / median):
            return [f"the largest has a size of {sizes.max():,} instances, against {greatest:,.0f} in training"]
        return []


def warn_if_strange(model: Any, bags: Bags) -> None:
    """Give one warning that names whatever sets some bags far apart from those that a learner was fitted to.

    The bags are in the learner's layout. A model from a file that has no record of its training bags says nothing.
    """
    model = next(_learners_in(model), None)  # the columns of a model of several classes have one record
    if model is None or bags.n_features != model.n_features_in_:  # which it will refuse
        return
    bags = encoded(bags, model.schema_)
    record = model.training_bags_
    findings = record.strange_sizes(bags.sizes)
    # Slides from the very cohort that was trained on, as a fold's are, are not worth another reading.
    is_same_cohort = isinstance(bags, LazyBags | DeferredBags) and bags.schema is model.schema_
    if model.scaler_.ranges is not None and not is_same_cohort:
        findings += _strange_features(model.scaler_, bags, model.schema_, "feature")
    covariates = model._covariate_scaler()
    if covariates is not None and bags.covariates is not None:
        findings += _strange_features(covariates.scaler, covariates.as_bags(bags), covariates.schema, "covariate")
    if findings and not np.isin(bag_digests(bags), record.digests).all():
        warnings.warn(
            f"these bags are unlike the model's training bags: {'; '.join(findings)}. Their scores may mean little; "
            "check the units and how the bags were made, or train on bags like these",
            DataWarning,
            stacklevel=4,
        )


def _strange_features(scaler: Any, bags: Bags, schema: Schema, kind: str) -> list[str]:
    """A phrase for each way in which some features are strange. A later time or a new level is nothing strange."""
    names = schema.names
    ranges: Ranges = scaler.ranges
    rows = _row_of_each(bags)
    low, high = column_extremes(rows if isinstance(bags, LazyBags | DeferredBags) else bags.x.detach())
    values = rows.double().cpu().numpy()

    is_empty = np.isnan(low) & (ranges.gaps ** len(bags) < UNLIKELY) & (bags.n_instances >= FEWEST_EMPTY)
    has_code = (is_code(low) & (low < ranges.floor)) | (is_code(high) & (high > ranges.ceiling))
    has_code &= ~ranges.has_sentinels  # the fit has named those
    is_far = (_has_far_value(ranges, low, high) | _is_mostly_far(ranges, values)) & ~has_code
    is_small = _is_most(np.abs(values) < ranges.small / FACTOR, majority=0.75)
    masks = {
        "has values far outside its range in training": is_far,
        "is zero, or much nearer to zero than in training": is_small,
        "is empty": is_empty,
        "has a code such as -9999" + (", which counts as missing" if scaler.tames else ""): has_code,
    }
    for mask in (is_far, is_small):
        mask[schema.learned] = False
    return [
        f"{kind} {listed([names[k] if names else k for k in np.flatnonzero(mask)])} {phrase}"
        for phrase, mask in masks.items()
        if mask.any()
    ]


def _row_of_each(bags: Bags) -> Tensor:
    """One row from each of some bags. The rows of one bag may be alike, so more of them would be no more evidence."""
    most = JUDGED_ON_DISK if isinstance(bags, LazyBags) else JUDGED_BAGS
    chosen = np.linspace(0, len(bags) - 1, min(most, len(bags))).astype(np.intp)
    return rows_at(bags, bags.starts[chosen] + np.random.default_rng(0).integers(bags.sizes[chosen]))


def _has_far_value(ranges: Ranges, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """A single value is evidence only in a feature that kept close to its median in training."""
    kept_close = ~(ranges.is_sparse | ranges.is_heavy | ranges.has_strays | ranges.has_sentinels)
    is_low = low < np.minimum(ranges.floor, ranges.median - FAR * ranges.spread)
    is_high = high > np.maximum(ranges.ceiling, ranges.median + FAR * ranges.spread)
    return kept_close & (is_low | is_high)


def _is_mostly_far(ranges: Ranges, values: np.ndarray) -> np.ndarray:
    """Whether most values lie where few did in training. A feature that mostly had one is judged by its others."""
    distances = np.abs(values - ranges.median)
    is_outside = (values < ranges.low) | (values > ranges.high)
    is_known = ~np.isnan(values) & ~is_code(values)
    is_far = is_known & (distances > np.maximum(TAIL * ranges.spread, 2 * ranges.reach))
    is_unheard_of = is_known & is_outside & (distances > FAR * ranges.spread)
    by_all = _is_most(is_far, is_known.sum(0)) & ~ranges.is_sparse
    by_others = _is_most(is_unheard_of, (is_known & (distances > 0)).sum(0))
    return (by_all | by_others) & (ranges.spread > 0)


def _is_most(mask: np.ndarray, total: Any = None, majority: float = 0.5) -> np.ndarray:
    """Whether a clear majority of the rows, or of `total`, are true in each column."""
    return mask.sum(0) >= majority * (len(mask) if total is None else total) + MARGIN


def seen_bags(model: Any, bags: Bags) -> np.ndarray:
    """A mask of the bags that a fitted model was trained on. It is all false if chance explains their number.

    Parameters
    ----------
    model : BagClassifier
        A learner, or any wrapper or ensemble of learners.
    bags : Bags
        They are known by their content, whatever their ids and the order of their rows.

    Returns
    -------
    bool ndarray of shape (bags,)
    """
    records = {learner.training_bags_ for learner in _learners_in(model)}
    if not records:
        return np.zeros(len(bags), bool)
    digests = bag_digests(in_layout_of(bags, model.schema_))
    is_seen = np.isin(digests, np.concatenate([record.digests for record in records]))
    by_chance = len(bags) * max(record.share_repeated for record in records)
    return is_seen & (is_seen.sum() > by_chance + 3 * np.sqrt(by_chance))


def n_training_bags(model: Any) -> int:
    """The number of different bags that a fitted model was trained on; 0 if it has no record of them."""
    records = [learner.training_bags_.digests for learner in _learners_in(model)]
    return len(np.unique(np.concatenate(records))) if records else 0


def warn_if_seen(model: Any, bags: Bags) -> None:
    """Say how many of some bags are `seen_bags`, if any are."""
    is_seen = seen_bags(model, bags)
    if is_seen.any():
        warnings.warn(
            f"the model has seen {is_seen.sum()} of these {len(bags)} bags in training ({listed(bags.ids[is_seen])}), "
            "so figures that include them are too good; measure it on other bags, or by cross-validation",
            DataWarning,
            stacklevel=3,
        )


def _learners_in(model: Any) -> Iterator[Any]:
    """The learners with a record: the model, or those inside a wrapper, an ensemble or a model of several classes."""
    state = getattr(model, "__dict__", {})  # a constant column is a number
    if "training_bags_" in state:
        yield model
        return
    parts = state.get("columns_") or state.get("members_") or state.get("models") or [getattr(model, "_inner", None)]
    for part in parts.values() if isinstance(parts, Mapping) else parts:
        if part is not None:
            yield from _learners_in(part)


def bag_digests(bags: Bags) -> np.ndarray:
    """A 64-bit hash of each bag's rows in any order, in float32. Model files hold these, so it must never change.

    A bag on disk is not read for this. It is known by its size, and by the checksum of its first and its last row.
    """
    if isinstance(bags, LazyBags):
        checksums = np.array([bags.cache.bags[number].checksum for number in bags.numbers.tolist()], np.uint64)
        return (bags.sizes.astype(np.uint64) << np.uint64(32)) + checksums
    if isinstance(bags, DeferredBags):
        return np.concatenate([bag_digests(block) for _, block in blocks_of_bags(bags)])
    if isinstance(bags, SparseBags):
        by_row = bags.matrix.row_hashes()
    else:
        learned = torch.tensor(bags.schema.learned, dtype=torch.int64)  # they differ between a fit and a prediction
        x = bags.x.detach().index_fill(1, learned.to(bags.device), 0) if len(learned) else bags.x.detach()
        by_row = row_hashes(x, lambda block: block.float().nan_to_num())
    return run_totals(mixed(by_row.add_(1)), bags.sizes).view(np.uint64)
