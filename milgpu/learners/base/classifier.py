"""What every learner answers, however it is fitted."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import RegressorTags

from milgpu.core.alignment import by_bag_id
from milgpu.core.arrays import from_dlpack
from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.coding import positive_code, told_positive
from milgpu.core.dataset import labels_for, with_label_names
from milgpu.core.labels import are_alike, as_weights, encode
from milgpu.core.metrics import Metric
from milgpu.core.parameters import declared_space
from milgpu.core.rules import Rule, one_of
from milgpu.core.schema import Schema
from milgpu.core.splits import Split
from milgpu.core.targets import (
    NAMES,
    Binary,
    Classes,
    MultiClass,
    MultiLabel,
    Regression,
    Survival,
    Target,
    target_of_classes,
    target_of_labels,
)
from milgpu.fitting.jobs import Fit, Job, apply_seed, fit_jobs, fit_one_by_one
from milgpu.runtime.caller import isolated
from milgpu.runtime.errors import InputError, listed
from milgpu.storage.encoding import is_fitted_name

ABLE: dict[type[Target], str] = {
    Binary: "use any of milgpu's own learners",
    MultiClass: "use any of milgpu's own learners",
    MultiLabel: "use any of milgpu's own learners",
    Regression: "use auto, summary_svm, sil, mi_svm_bag, milr or a deep learner such as abmil",
    Survival: "use milr, sil_logistic or a deep learner such as abmil",
}
# The methods through which a subclass may see the bags as the user gave them.
TAKE_BAGS = (
    *("fit", "_fit_jobs", "_fit_preprocessing"),
    *("decision_function", "instance_scores", "bag_and_instance_scores", "all_scores"),
)
NO_PROBABILITIES = "gives no probabilities to measure; use calibration=sigmoid, which in Python is Calibrated(learner)"


class BagClassifier(ClassifierMixin, BaseEstimator):
    """A scikit-learn classifier of bags that scores their instances too. Scores above zero mean positive.

    Wherever a method takes bags, it takes `Bags` or a list of arrays of shape (size, features). With more than two
    classes, or several labels, scores have a column for each. For regression a score is the predicted number, and for
    survival a risk. Data frames are matched to the training bags by their columns' names.

    scikit-learn's tools take the label that sorts last for the positive one. Where that is wrong, as of `active` and
    `inactive`, give them `Dataset.y`.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        `[negative, positive]`, whatever their alphabetical order; more than two classes are sorted.
    coding_ : Target
        Only for a target other than classes. `target_` serves for all.
    schema_ : Schema
        What was known of the training bags' features.
    """

    classes_: np.ndarray
    coding_: Target
    schema_: Schema
    _targets: ClassVar[tuple[type[Target], ...]] = (Binary,)  # the kinds of label that the learner takes
    _rules: ClassVar[dict[str, Rule]] = {}  # `with_parameters` fills it
    _is_inner_fold = False  # such a model is thrown away, so nobody is warned of its scores

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        """The hook that fits many: a `Fit` for each job, in order. Every job's learner is of this class.

        Take from `jobs` only as many as are fitted together, since a later job may wait for an earlier fit.
        """
        return fit_one_by_one(bags, jobs)

    @classmethod
    def _fit_and_cut(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        """`_fit_jobs`, and then the cuts, if the class has the parameter `threshold`."""
        return cls._fit_jobs(bags, jobs)

    def _working_device(self) -> torch.device | None:
        """Where this learner works on the features; None if it does not say."""
        return None

    def _staging_device(self) -> torch.device | None:
        """Where bags are sent on arrival, so that all the checks and fits that follow share one upload.

        It is None for a class that takes bags in a method of its own, which may expect them where the user had them.
        """
        return self._working_device() if _takes_bags_as_ours_do(type(self)) else None

    def decision_function(self, bags: BagsLike) -> np.ndarray:
        """Score bags.

        Parameters
        ----------
        bags : Bags, or a list of arrays of shape (size, features)

        Returns
        -------
        ndarray of shape (bags,), or (bags, classes) for more than two classes
        """
        raise NotImplementedError

    def instance_scores(self, bags: BagsLike) -> np.ndarray:
        """Score the instances of bags.

        Parameters
        ----------
        bags : Bags, or a list of arrays of shape (size, features)

        Returns
        -------
        ndarray of shape (instances,), or (instances, classes) for more than two classes
            Flat, in the order of the rows.
        """
        raise NotImplementedError

    def bag_and_instance_scores(self, bags: BagsLike) -> tuple[np.ndarray, np.ndarray]:
        """`decision_function` and `instance_scores`, without doing shared work twice."""
        return self.decision_function(bags), self.instance_scores(bags)

    def all_scores(self, bags: BagsLike) -> dict[str, np.ndarray]:
        """The scores under "bag" and "instance", and if the model has attention weights, those under "attention"."""
        bag_scores, instance_scores = self.bag_and_instance_scores(bags)
        return {"bag": bag_scores, "instance": instance_scores}

    def predict(self, bags: BagsLike) -> np.ndarray:
        """A label for each bag, of shape (bags,), as the training labels were given."""
        scores = self.decision_function(bags)
        return self.target_.predict(scores)

    def predict_instances(self, bags: BagsLike) -> np.ndarray:
        """A label for each instance, of shape (instances,), as the training labels were given."""
        scores = self.instance_scores(bags)
        return self.target_.predict(scores)

    def score(self, X: BagsLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The share of the bags `X` whose label is predicted rightly; for another target, its default metric."""
        self._check_fitted()
        target = self.target_
        X = list(X) if isinstance(X, Iterator) else X
        answers = self.predict(X) if isinstance(target, Classes) else self.decision_function(X)
        bags = X if isinstance(X, Bags) else _without_features(X)
        labels = labels_for(target, bags, y)
        weights = None if sample_weight is None else as_weights(by_bag_id(sample_weight, bags, "weights"), bags.ids)
        if isinstance(target, Classes):
            is_right = encode(labels, target.classes, may_be_new=True) == target.encode(answers)
            return float(np.average(is_right, weights=weights))
        metric = target.metrics[target.default_metric.removeprefix("bag_")]
        return metric(target.encode(labels), answers, weights)

    def held_out_scores(
        self, bags: BagsLike, y: ArrayLike, candidates: Sequence[Mapping[str, Any]], splits: Sequence[Split]
    ) -> list[list[np.ndarray]]:
        """Cross-validate several settings of this learner, which is left as it is.

        The scaler is fitted once, on all these bags, so that the folds can share their work.

        Parameters
        ----------
        bags : Bags, or a list of arrays of shape (size, features)
        y : array of shape (bags,)
        candidates : sequence of dict
            Settings of the parameters.
        splits : sequence of (train, test) bag indices

        Returns
        -------
        list of list of ndarray
            For each candidate and each split, the test bags' scores.
        """
        bags = with_label_names(as_bags(bags, self._staging_device()), y)
        variants = [self.with_params(candidate) for candidate in candidates]
        fits = fit_jobs(bags, Job.on_all(self, bags, y).inner_jobs(variants, splits))
        indices = np.arange(len(bags))
        return [[next(fits).bag_scores(indices[test]) for _, test in splits] for _ in variants]

    def with_params(self, params: Mapping[str, Any]) -> Self:
        """An unfitted copy with some parameters changed. Those of a part are named as in `aggregator__r`."""
        try:
            return clone(self).set_params(**clone(dict(params), safe=False))
        except InputError:
            raise
        except ValueError as error:
            known = listed(self.get_params(), most=12)
            raise InputError(f"{type(self).__name__} does not take {listed(params)}; it takes {known}") from error

    def without_cuts(self) -> Self:
        """An unfitted copy with `threshold=None`, as have all the learners inside it; itself, if all have that."""
        parts = {"": self} | {f"{key}__": part for key, part in self.get_params().items()}
        learners = {key: part for key, part in parts.items() if isinstance(part, BagClassifier)}
        changes = {f"{key}threshold": None for key, learner in learners.items() if learner._has_auto_threshold()}
        return self.with_params(changes) if changes else self

    def _has_auto_threshold(self) -> bool:
        """Whether this learner takes the parameter `threshold`, and has it at "auto"."""
        return False

    def _wants_cuts(self) -> bool:
        """Whether a fit to classes or labels ends with cuts of this learner's own."""
        return self._has_auto_threshold()

    def search_space(self) -> dict[str, Any]:
        """What a search tries by default: for each searched parameter a list of values, or `{low, high, log}`."""
        return declared_space(type(self))

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the training bags' features, of shape (features,). As in scikit-learn, only if they had any."""
        if self.schema_.names is None:
            raise AttributeError("feature_names_in_: the training bags' features had no names")
        return np.array(self.schema_.names, dtype=object)

    @property
    def target_(self) -> Target:
        """The `Target` of the fit, which codes its labels and reads its scores."""
        if "coding_" in vars(self):
            return self.coding_
        return target_of_classes(self.classes_, getattr(self, "schema_", None))

    def target_of(self, bags: Bags, labels: np.ndarray) -> Target:
        """The `target_` that a fit to these bags and their labels, of shape (bags, ...), would have."""
        if type(self).classes_of is not BagClassifier.classes_of:  # a subclass has its own rule
            return target_of_classes(self.classes_of(bags, labels), bags.schema)
        return self._target_of_labels(bags, labels)

    def classes_of(self, bags: Bags, labels: np.ndarray) -> np.ndarray:
        """The `classes_` that a fit to these bags and their labels, of shape (bags,), would have."""
        if len(labels) == len(bags):  # as a subclass's own `fit` gives them
            bags = with_label_names(bags, labels)
        target = self._target_of_labels(bags, labels)
        if not isinstance(target, Classes):
            raise InputError(f"target={target.name} has no classes")
        return target.classes

    def _target_of_labels(self, bags: Bags, labels: np.ndarray) -> Target:
        schema = bags.schema
        name = self._told_target() or schema.target
        one_of(None, *NAMES).check("target", name)
        columns = schema.options.get("label_columns")
        target = target_of_labels(labels, self._positive_for(labels, schema, name), name, columns)
        if not isinstance(target, self._targets):
            raise InputError(f"{type(self).__name__} does not take {_in_words(target)}; {ABLE[type(target)]}")
        return target_of_classes(target.classes, schema) if isinstance(target, Classes) else target

    def _positive_for(self, labels: np.ndarray, schema: Schema, target_name: str | None) -> Any:
        """The positive one among some training labels: the learner's own `positive`, or else that of the bags."""
        positive = getattr(self, "positive", None)
        if schema.coded_classes:
            return positive_code(positive, schema)
        if positive is None:
            return told_positive(labels, schema)
        if target_name == MultiLabel.name and not any(are_alike(positive, yes) for yes in (1, "yes", schema.positive)):
            raise InputError(
                f"a learner's positive={positive!r} does not apply to several labels; code them with 1 for yes, or "
                "give positive= to read"
            )
        return positive

    def _told_target(self) -> str | None:
        """The learner's own parameter `target`, if it declares one."""
        return getattr(self, "target", None) if "target" in self._rules else None

    def _take_target(self, target: Target) -> None:
        """Set the fitted attributes that `target_` is made from."""
        if isinstance(target, Classes):
            self.classes_ = target.classes
        else:
            self.coding_ = target

    def _idle_parameters(self) -> tuple[str, ...]:
        """What model files and fingerprints leave out, so that an option changes nothing where it is not used."""
        return ()

    def _at_default(self, **defaults: Any) -> tuple[str, ...]:
        """The names of those of some parameters that have the given values."""
        return tuple(name for name, value in defaults.items() if getattr(self, name) == value)

    @isolated()
    def _fit_in_place(self, bags: BagsLike, y: ArrayLike, **known: ArrayLike | None) -> Self:
        """`fit` as a batch of one job. If it fails, the learner is left unfitted."""
        self._forget()
        bags = with_label_names(as_bags(bags, self._staging_device()), y)
        (fit,) = self._fit_and_cut(bags, [Job.on_all(self, bags, y, **known)])
        self.__dict__.update(vars(fit.model))
        return self

    def _copy_for(self, job: Job) -> Self:
        """The unfitted model of a job of this learner, with its seed, and with its parameters checked."""
        model = copy.copy(self)
        model._forget()
        apply_seed(model, job)
        model._check_params()
        return model

    def _check_scores(self, bags: Bags, train: np.ndarray) -> None:
        """Warn of a fitted model whose scores on its training bags, `bags[train]`, show it to be useless."""

    def _before_cut(self, bag_scores: np.ndarray) -> np.ndarray:
        """Some results of `decision_function`, as they were before any cut was taken from them."""
        return bag_scores

    def _log_odds(self, bag_scores: np.ndarray) -> np.ndarray | None:
        """The log odds that some results of `decision_function` stand for; None if the model has no such thing."""
        return None

    def _probabilities(self, bag_scores: np.ndarray) -> np.ndarray | None:
        """Likewise the probabilities, in the scores' shape: of two classes, the positive one's."""
        log_odds = self._log_odds(bag_scores)
        if log_odds is None:
            return None
        probabilities = self.target_.probabilities(log_odds.astype(np.float64))
        return probabilities[:, 1] if log_odds.ndim == 1 else probabilities

    def _for_metric(self, metric: Metric, bag_scores: np.ndarray) -> np.ndarray:
        """What a metric takes: these scores, or their probabilities."""
        values = self._probabilities(bag_scores) if metric.of_probabilities else bag_scores
        if values is None:
            raise InputError(f"{type(self).__name__} {NO_PROBABILITIES}")
        return values

    def _check_params(self) -> None:
        for name, rule in self._rules.items():
            rule.check(name, getattr(self, name))

    def _forget(self) -> None:
        for name in list(filter(is_fitted_name, vars(self))):
            delattr(self, name)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit first")

    def __sklearn_is_fitted__(self) -> bool:
        return "classes_" in vars(self) or "coding_" in vars(self)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.classifier_tags.multi_class = MultiClass in self._targets
        tags.classifier_tags.multi_label = MultiLabel in self._targets
        if self._told_target() not in (None, Classes.name, MultiLabel.name):  # so that its tools do not stratify
            tags.estimator_type = "regressor"
            tags.classifier_tags = None
            tags.regressor_tags = RegressorTags()
        return tags


class LogOddsClassifier(BagClassifier):
    """Gives probabilities to a classifier whose scores are log odds."""

    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        """Probabilities of shape (bags, classes), in the order of `classes_`; or one for each of several labels."""
        scores = self._before_cut(self.decision_function(bags))
        return self.target_.probabilities(scores)

    def _log_odds(self, bag_scores: np.ndarray) -> np.ndarray | None:
        return self._before_cut(bag_scores) if self.target_.has_probabilities else None


def _takes_bags_as_ours_do(kind: type) -> bool:
    owners = [ancestor for ancestor in kind.__mro__ if not vars(ancestor).keys().isdisjoint(TAKE_BAGS)]
    return all(owner.__module__.startswith("milgpu.") for owner in owners)


def _without_features(bags: Iterable[Any]) -> Bags:
    """Bags of the same sizes, to match labels to. Frames with text are no `Bags` until a model has coded them."""
    sizes = [np.shape(from_dlpack(bag))[0] for bag in from_dlpack(bags)]
    return Bags(np.zeros((sum(sizes), 1)), sizes)


def _in_words(target: Target) -> str:
    return f"{len(target.classes)} classes" if isinstance(target, Classes) else f"target={target.name}"


def check_classifier(learner: Any) -> BagClassifier:
    """Give `learner` back if it is one of milgpu's kind, and else say what to do."""
    if not isinstance(learner, BagClassifier):
        raise InputError(
            f"expected a milgpu learner, got {type(learner).__name__}; a classifier of instances goes inside SILWrapper"
        )
    return learner
