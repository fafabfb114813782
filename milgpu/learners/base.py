"""The contract of every learner, and the base class that fulfils most of it.

Vanwinckelen, Tragante do O, Fierens and Blockeel, "Instance-level accuracy versus bag-level accuracy in
multi-instance learning", turn either kind of classifier into the other:

    Eq. 1   a bag's score is the highest of its instances' scores
    Eq. 2   an instance's score is that of the bag that holds only it
"""

import copy
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.exceptions import NotFittedError
from torch import Tensor

from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.labels import any_classes, as_labels, binary_classes, encode
from milgpu.core.rules import Rule, one_of
from milgpu.core.schema import Schema
from milgpu.core.segments import bag_max
from milgpu.core.targets import predicted
from milgpu.learners.scaling import Scaler
from milgpu.runtime import monitor
from milgpu.runtime.device import resolve_device
from milgpu.runtime.errors import ConstantScoresWarning, InputError, listed

Split = tuple[np.ndarray, np.ndarray]
Kind = TypeVar("Kind")


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(field,))
def with_parameters(kind: type[Kind]) -> type[Kind]:
    """Write a learner's constructor, as scikit-learn wants it, from its annotated attributes and those it inherits."""
    return dataclass(kw_only=True, eq=False, repr=False)(kind)


def is_fitted_name(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")


class BagClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of bags that scores their instances too. Scores above zero mean positive.

    `classes_` is `[negative, positive]`, whatever their alphabetical order. A learner that takes more than two
    classes sorts them, and its scores then have a column for each.
    """

    classes_: np.ndarray
    schema_: Schema
    _multi_class: ClassVar[bool] = False

    def decision_function(self, bags: BagsLike) -> np.ndarray:
        """One score for each bag."""
        raise NotImplementedError

    def instance_scores(self, bags: BagsLike) -> np.ndarray:
        """One score for each instance, flat, in row order."""
        raise NotImplementedError

    def bag_and_instance_scores(self, bags: BagsLike) -> tuple[np.ndarray, np.ndarray]:
        """Both of the above, without doing shared work twice."""
        return self.decision_function(bags), self.instance_scores(bags)

    def all_scores(self, bags: BagsLike) -> dict[str, np.ndarray]:
        """The scores under "bag" and "instance", and if the model has attention weights, those under "attention"."""
        return dict(zip(("bag", "instance"), self.bag_and_instance_scores(bags), strict=True))

    def predict(self, bags: BagsLike) -> np.ndarray:
        """One label for each bag, coded as the training labels were."""
        return self._labels(self.decision_function(bags))

    def predict_instances(self, bags: BagsLike) -> np.ndarray:
        """One label for each instance."""
        return self._labels(self.instance_scores(bags))

    def held_out_scores(
        self, bags: BagsLike, y: ArrayLike, candidates: Sequence[Mapping[str, Any]], splits: Sequence[Split]
    ) -> list[list[np.ndarray]]:
        """For each candidate and each (train, test) split, the test bags' scores. This learner is left as it is."""
        bags = as_bags(bags)
        y = as_labels(y, bags.ids)
        variants = [self.with_params(candidate) for candidate in candidates]
        return [
            [variant.fit(bags[train], y[train]).decision_function(bags[test]) for train, test in splits]
            for variant in variants
        ]

    def with_params(self, params: Mapping[str, Any]) -> Self:
        """An unfitted copy with some parameters changed."""
        try:
            return clone(self).set_params(**clone(dict(params), safe=False))
        except ValueError as error:
            known = listed(self.get_params(), most=12)
            raise InputError(f"{type(self).__name__} does not take {listed(params)}; it takes {known}") from error

    def classes_of(self, bags: Bags, labels: np.ndarray) -> np.ndarray:
        """The `classes_` that these labels would give."""
        positive = getattr(self, "positive", None)
        find = any_classes if self._multi_class else binary_classes
        return find(labels, bags.schema.positive if positive is None else positive)

    def _labels(self, scores: np.ndarray) -> np.ndarray:
        return self.classes_[predicted(scores)]

    def _forget(self) -> None:
        """Drop the last fit, so that a fit that fails cannot leave half of each."""
        for name in list(filter(is_fitted_name, vars(self))):
            delattr(self, name)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit first")

    def __sklearn_is_fitted__(self) -> bool:
        return "classes_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array, tags.classifier_tags.multi_class = False, self._multi_class
        return tags


class LogOddsClassifier(BagClassifier):
    """Gives probabilities to a classifier whose scores are log odds."""

    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        """`(bags, classes)`, in the order of `classes_`."""
        scores = self.decision_function(bags)
        return expit(scores[:, None] * [-1, 1] if scores.ndim == 1 else scores)


@dataclass(frozen=True)
class Task:
    """One fit of a batch: a learner that holds the parameters, and the bags that it trains on."""

    learner: Any
    train: np.ndarray

    def counts(self, bags: Bags) -> np.ndarray:
        """How often each bag is among the training bags."""
        return np.bincount(self.train, minlength=len(bags)).astype(np.float64)


@with_parameters
class Learner(BagClassifier):
    """Checks input, codes labels, scales features, moves them to the device, and gives the second level of scores.

    A subclass adds any parameters of its own by `with_parameters`, defines `_fit`, and defines `_score_instances`,
    `_score_bags` or both. These see scaled float64 bags on the device and labels of 0 or 1.
    Fitted state ends in `_` and lives on the host. To serve a search as one batch, it also defines `_score_tasks`.

    Parameters
    ----------
    scale : "standard", "minmax" or None. Fitted on the training instances, and kept with the model.
    positive : the label of the positive class, where the labels do not say.
    device : "auto", "cpu", "cuda" or "cuda:N".
    """

    scale: str | None = "standard"
    positive: Any = None
    device: str | torch.device = "auto"
    _rules: ClassVar[dict[str, Rule]] = {"scale": one_of("standard", "minmax", None)}
    _batched: ClassVar[frozenset[str]] = frozenset()  # the parameters in which the tasks of one batch may differ

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        raise NotImplementedError

    def _score_bags(self, bags: Bags) -> Tensor:
        """Eq. 1."""
        if not self._defines("_score_instances"):
            raise NotImplementedError(f"{type(self).__name__} must define _score_instances or _score_bags")
        return bag_max(self._score_instances(bags), bags)

    def _score_instances(self, bags: Bags) -> Tensor:
        """Eq. 2."""
        return self._score_bags(bags.singletons())

    def _score_tasks(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> np.ndarray:
        """`(tasks, bags)`: the scores of each task's model. Those of its own training bags are not used."""
        columns = [len(self.classes_)] if len(self.classes_) > 2 else []
        scores = np.full((len(tasks), len(bags), *columns), np.nan)
        with monitor.progress("fits", len(tasks)) as advance:
            for number, (row, task) in enumerate(zip(scores, tasks, strict=True)):
                model, others = copy.copy(task.learner), np.flatnonzero(task.counts(bags) == 0)
                with monitor.section(f"inner_{number}"):
                    model._fit(bags[task.train], y[task.train])
                row[others] = _to_host(model._score_bags(bags[others]))
                advance(1)
        return scores

    def fit(self, bags: BagsLike, y: ArrayLike) -> Self:
        """Learn from bags and one label for each."""
        with self._fitting():
            self._fit(*self._prepare(bags, y))
        return self

    @contextmanager
    def _fitting(self) -> Iterator[None]:
        self._forget()
        try:
            with torch.inference_mode(False):  # a fit may need gradients, whatever the caller has turned off
                yield
        except BaseException:
            self._forget()
            raise

    def decision_function(self, bags: BagsLike) -> np.ndarray:
        return _to_host(self._score_bags(self._transform(bags)))

    def instance_scores(self, bags: BagsLike) -> np.ndarray:
        return _to_host(self._score_instances(self._transform(bags)))

    def bag_and_instance_scores(self, bags: BagsLike) -> tuple[np.ndarray, np.ndarray]:
        bags = self._transform(bags)
        instances = self._score_instances(bags)
        whole = self._score_bags(bags) if self._defines("_score_bags") else bag_max(instances, bags)
        return _to_host(whole), _to_host(instances)

    @torch.inference_mode(False)
    def held_out_scores(
        self, bags: BagsLike, y: ArrayLike, candidates: Sequence[Mapping[str, Any]], splits: Sequence[Split]
    ) -> list[list[np.ndarray]]:
        """The scaler is fitted once, on all these bags, so that the folds can share their work."""
        variants = [self.with_params(candidate) for candidate in candidates]
        batches: dict[str, list[int]] = {}
        for place, variant in enumerate(variants):
            variant._check_params()
            shared = {name: value for name, value in candidates[place].items() if name not in self._batched}
            batches.setdefault(repr(sorted(shared.items())), []).append(place)
        scores: list[list[np.ndarray]] = [[] for _ in variants]
        for places in batches.values():
            first = variants[places[0]]
            prepared = first._prepare(bags, y)
            for place in places:
                for name in filter(is_fitted_name, list(vars(first))):
                    setattr(variants[place], name, getattr(first, name))
            tasks = [Task(variants[place], train) for place in places for train, _ in splits]
            rows = iter(first._score_tasks(*prepared, tasks))
            for place in places:
                scores[place] = [next(rows)[test] for _, test in splits]
        return scores

    def _defines(self, method: str) -> bool:
        return getattr(type(self), method) is not getattr(Learner, method)

    def _check_params(self) -> None:
        for name, rule in self._rules.items():
            rule.check(name, getattr(self, name))

    def _prepare(self, bags: BagsLike, y: ArrayLike) -> tuple[Bags, np.ndarray]:
        self._check_params()
        bags = as_bags(bags)
        labels = as_labels(y, bags.ids)
        self.classes_ = self.classes_of(bags, labels)
        self.n_features_in_, self.schema_ = bags.n_features, bags.schema
        bags = self._on_device(bags)
        self.scaler_ = self._fit_scaler(bags)
        order = np.argsort(self.classes_)
        return self._scaled(bags), order[np.searchsorted(self.classes_, labels, sorter=order)]

    def _transform(self, bags: BagsLike) -> Bags:
        """Bags as `_fit` saw them. Where both sides name their features, they are matched by name."""
        self._check_fitted()
        bags = self._on_device(as_bags(bags))
        if self.schema_.names and bags.schema.names and self.schema_.names != bags.schema.names:
            places, factors = (torch.tensor(v).to(bags.device) for v in self.schema_.places_in(bags.schema))
            bags = bags.with_features(bags.x[:, places] * factors, bags.schema)
        if bags.n_features != self.n_features_in_:
            raise InputError(f"these bags have {bags.n_features} features, but the model has {self.n_features_in_}")
        return self._scaled(bags)

    def _on_device(self, bags: Bags) -> Bags:
        bags = bags.loaded()
        return bags.with_features(bags.x.detach().to(resolve_device(self.device)), bags.schema)

    def _fit_scaler(self, bags: Bags) -> Scaler:
        return Scaler.fit(bags.x, self.scale, bags.schema.impute)

    def _scaled(self, bags: Bags) -> Bags:
        return self.scaler_(bags)

    def _class_weights(self, class_weight: Any, y: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """The classes' weights, as in scikit-learn, for examples with labels `y` that count `counts` times each."""
        weights = np.ones(len(self.classes_))
        if class_weight == "balanced":
            weights = counts.sum() / (len(weights) * np.bincount(y, counts, minlength=len(weights)))
        elif class_weight:
            labels = np.array(list(class_weight), dtype=object)
            weights[encode(labels, self.classes_, "class_weight label")] = list(class_weight.values())
        return weights

    def _warn_if_constant(self, scores: np.ndarray, resolution: float) -> None:
        if np.ptp(scores) <= resolution:
            warnings.warn(
                f"{type(self).__name__} gives all its training data the same score, so its ranking is noise; "
                "check the features, raise C, or try class_weight='balanced'",
                ConstantScoresWarning,
                stacklevel=4,
            )


def _to_host(scores: Tensor) -> np.ndarray:
    return scores.detach().double().cpu().numpy()
