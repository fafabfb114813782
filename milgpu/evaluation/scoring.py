"""Bag metrics, such as `bag_auc`, as scorers for scikit-learn."""

from collections.abc import Callable
from functools import partial
from typing import Any

from numpy.typing import ArrayLike
from sklearn.pipeline import Pipeline

from milgpu.core.bags import BagsLike, as_bags
from milgpu.core.dataset import labels_for
from milgpu.core.targets import bag_metric, metric_for, target_of_classes


def scorer(name: str = "bag_auc") -> Callable[[Any, BagsLike, ArrayLike], float]:
    """A bag metric for scikit-learn's `scoring=`.

    scikit-learn's own "roc_auc" takes the label that sorts last for positive, so it turns "active" against
    "inactive" upside down. This one asks the learner. It takes `Dataset.labels` or `Dataset.y`, whichever the learner
    was fitted to, and matches several labels by their columns' names.

    Parameters
    ----------
    name : str
        Such as "bag_auc" or "bag_accuracy".

    Returns
    -------
    callable
        Of a fitted learner, bags and their labels. As scikit-learn expects, higher is better: a metric for which
        lower is better is negated.
    """
    bag_metric(name)  # so that a wrong name is refused now
    return partial(_score, name)


def _score(name: str, learner: Any, bags: BagsLike, y: ArrayLike) -> float:
    bags = as_bags(bags)
    last = _last_step(learner)
    target = last.target_ if hasattr(last, "target_") else target_of_classes(last.classes_)
    metric = bag_metric(metric_for(target, name), target.all_metrics)
    codes = target.encode(labels_for(target, bags, y))
    scores = learner.decision_function(bags)
    return metric.oriented(metric(codes, last._for_metric(metric, scores) if metric.of_probabilities else scores))


def _last_step(learner: Any) -> Any:
    """The learner inside scikit-learn's pipelines and searches."""
    if isinstance(learner, Pipeline):
        return _last_step(learner[-1])
    is_search = not hasattr(learner, "target_") and hasattr(learner, "best_estimator_")
    return _last_step(learner.best_estimator_) if is_search else learner
