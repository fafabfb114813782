"""Which features a model relies on, by shuffling each in held-out bags."""

from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from milgpu.core.bags import Bags, SparseBags
from milgpu.core.dataset import Dataset
from milgpu.core.metrics import Metric
from milgpu.core.rules import at_least
from milgpu.core.schema import Schema
from milgpu.core.targets import bag_metric, metric_for
from milgpu.evaluation.results import Result
from milgpu.evaluation.validation import evaluate
from milgpu.learners.base import BagClassifier, Learner
from milgpu.learners.meta.wrapper import scores_at
from milgpu.preprocessing.scaling import Scaler, SparseScaler
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError

if TYPE_CHECKING:
    import pandas as pd

MOST_SPARSE = 5000  # features
BATCH_VALUES = 2**21  # shuffled copies of the bags are scored together, up to this many values


class Feature(NamedTuple):
    """A column of the user's table: its name, its columns in the bags (several for text), and where those are."""

    name: str
    columns: list[int]
    is_covariate: bool


def feature_importance(
    model: BagClassifier | Result,
    data: Dataset | None = None,
    metric: str = "bag_auc",
    shuffles: int = 5,
    random_state: int | None = 0,
) -> "pd.DataFrame":
    """How much a bag metric worsens when one feature's values are shuffled among the instances of all the bags.

    A text column is shuffled whole, and a covariate among the bags. Features that carry the same information stand in
    for each other, so each may look unimportant. It takes as long as `features * shuffles` predictions.

    Parameters
    ----------
    model : BagClassifier or Result
        A fitted learner. Or the result of `cross_validate(..., keep_models=True)`, each of whose models is measured on
        its own test bags.
    data : Dataset, optional
        For a learner, labelled bags that it was not trained on. On its training bags, memorised noise looks important.
    metric : str
        For a target that has no AUC, "bag_auc" stands for its own default.
    shuffles : int
        For each feature.
    random_state : int or None

    Returns
    -------
    DataFrame
        A row for each feature, the most important first: its name as `feature`, the mean worsening as `importance`,
        and its standard deviation over the shuffles as `sd`.

    References
    ----------
    Breiman, "Random forests", Machine Learning 45, 2001.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")
    >>> model = milgpu.learners.MILR().fit(data.bags[:120], data.labels[:120])
    >>> feature_importance(model, data[120:]).shape
    (64, 3)
    """
    import pandas as pd

    at_least(1).check("shuffles", shuffles)
    result = _with_models(model, data)
    name = metric_for(result.target, metric)
    if name.startswith("instance_"):
        raise InputError(f"features are not ranked by {name}, since instance labels serve for scoring alone")
    measure = bag_metric(name, result.target.all_metrics)
    if isinstance(result.data.bags, SparseBags) and result.data.bags.n_features > MOST_SPARSE:
        raise InputError(
            f"shuffling takes a prediction for each feature, so sparse rows may have at most {MOST_SPARSE:,}; "
            "read coef_ of milr, or feature_importances_ of boosted_trees"
        )
    features = features_of(result.data.bags)
    rng = np.random.default_rng(random_state)
    by_fold = []
    with monitor.progress("shuffles", len(result.folds) * len(features) * shuffles) as advance:
        for fold in result.folds:
            assert fold.model is not None
            bags = result.data.bags.take(fold.test).loaded().staged(fold.model._staging_device())
            values = [fold.model._for_metric(measure, fold.scores["bag"])]
            scorer, bags = _scaled_once(fold.model, bags)
            for batch in _shuffled(bags, [feature for feature in features for _ in range(shuffles)], rng):
                scores = fold.model._for_metric(measure, scores_at(scorer, batch, ["bag"])["bag"])
                values += np.split(scores, len(batch) // len(bags))
                advance(len(batch) // len(bags))
            by_fold.append(np.stack(values))
    oriented = measure.oriented(_measured(result, measure, by_fold))
    if np.isnan(oriented[0]):
        raise InputError(
            f"{name} is undefined on these bags, so no importance can be measured; they need varied labels"
        )
    losses = (oriented[0] - oriented[1:]).reshape(len(features), shuffles)
    table = pd.DataFrame({"feature": [own.name for own in features], "importance": losses.mean(1), "sd": losses.std(1)})
    table.attrs["metric"] = name
    return table.sort_values("importance", ascending=False, kind="stable", ignore_index=True)


def _with_models(model: BagClassifier | Result, data: Dataset | None) -> Result:
    if not isinstance(model, Result):
        if not isinstance(data, Dataset) or data.labels is None:
            raise InputError("feature_importance needs held-out bags with labels, as a Dataset")
        return evaluate(model, data)
    if data is not None:
        raise InputError("a result has its own held-out bags; leave out data")
    if any(fold.model is None for fold in model.folds):
        raise InputError("this result has no models; call cross_validate with keep_models=True")
    return model


def features_of(bags: Bags) -> list[Feature]:
    """The user's columns behind the features of some bags, and then those behind their covariates."""
    features = _named(bags.schema, bags.n_features, is_covariate=False)
    if bags.covariates is not None:
        features += _named(bags.covariates.schema, bags.covariates.values.shape[1], is_covariate=True)
    return features


def _named(schema: Schema, width: int, is_covariate: bool) -> list[Feature]:
    if schema.names:
        return [Feature(name, list(levels.values()), is_covariate) for name, levels in schema.features().items()]
    kind = "covariate" if is_covariate else "feature"
    return [Feature(f"{kind} {column}", [column], is_covariate) for column in range(width)]


def _scaled_once(model: BagClassifier, bags: Bags) -> tuple[BagClassifier, Bags]:
    """A plain learner without its scaler, and the bags scaled; or else both as they are. Scaling goes by the column."""
    if not isinstance(model, Learner) or model.capabilities.through_fit or model.capabilities.gaps:
        return model, bags
    if hasattr(model, "columns_") or model.schema_.encoder is not None:
        return model, bags
    scaler: Scaler = model.scaler_
    if isinstance(scaler, SparseScaler) or bags.schema.names != model.schema_.names:
        return model, bags
    scaled = bags.with_features(scaler(bags).x, replace(bags.schema, impute=None))
    return model._with(scaler_=Scaler.identity(bags.n_features)), scaled


def _shuffled(bags: Bags, features: list[Feature], rng: np.random.Generator) -> Iterator[Bags]:
    """A copy of the bags for each feature, with that one shuffled; several copies at a time, one after another.

    The same copies serve again, so they must have been scored before the next are asked for.
    """
    n_bags = len(bags)
    n_rows = bags.n_instances
    per_batch = min(len(features), max(1, BATCH_VALUES // bags.x.numel()))
    batch = bags[np.tile(np.arange(n_bags), per_batch)]
    for start in range(0, len(features), per_batch):
        chosen = features[start : start + per_batch]
        batch = batch if len(chosen) == per_batch else batch[: len(chosen) * n_bags]
        changed: list[tuple[Any, list[int], Any]] = []
        for number, feature in enumerate(chosen):
            values: Any = batch.x[number * n_rows : (number + 1) * n_rows]
            if batch.covariates is not None and feature.is_covariate:
                values = batch.covariates.values[number * n_bags : (number + 1) * n_bags]
            before = values[:, feature.columns]
            values[:, feature.columns] = before[rng.permutation(len(values))]
            changed.append((values, feature.columns, before))
        yield batch
        for values, columns, before in changed:
            values[:, columns] = before


def _measured(result: Result, metric: Metric, by_fold: list[np.ndarray]) -> np.ndarray:
    """The metric as the result has it, for each variant. Each fold has values of shape (variants, bags, ...)."""
    held_out = result.held_out()
    values = []
    for variant in np.concatenate(by_fold, axis=1):
        rows = held_out.rows["bag"]._replace(scores=variant, probabilities=variant)
        values.append(replace(held_out, rows={"bag": rows}).value("bag", metric))
    return np.array(values)
