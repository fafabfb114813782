"""What every learner answers, however it is fitted."""

import copy
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import RegressorTags
from sklearn.utils.metaestimators import available_if

from milgpu.core.alignment import by_bag_id
from milgpu.core.annotations import with_annotations
from milgpu.core.arrays import from_dlpack
from milgpu.core.bags import Bags, BagsLike, as_bags
from milgpu.core.coding import positive_code, told_positive
from milgpu.core.dataset import labels_for, with_label_names
from milgpu.core.labels import are_alike, as_weights
from milgpu.core.metrics import Metric
from milgpu.core.parameters import declared_space, default_values, parameter
from milgpu.core.rules import Rule, one_of
from milgpu.core.schema import Schema
from milgpu.core.splits import Split
from milgpu.core.targets import (
    NAMES,
    Binary,
    MultiClass,
    MultiLabel,
    Target,
    target_kind,
    target_of_classes,
    target_of_labels,
)
from milgpu.data.matching import in_layout_of
from milgpu.fitting.cuts import LEVELS, Scores
from milgpu.fitting.jobs import Fit, Job, checked, fit_jobs
from milgpu.fitting.protocol import Capabilities
from milgpu.preprocessing.drift import warn_if_strange
from milgpu.runtime.caller import isolated
from milgpu.runtime.errors import InputError, listed
from milgpu.storage.modelfile import is_fitted_name

NO_PROBABILITIES = "gives no probabilities to measure; use calibration=sigmoid, which in Python is Calibrated(learner)"
THRESHOLD_HELP = (
    '"auto" fits a cut for bags and one for instances, from held-out scores and bag labels, so that a score above zero '
    "means positive at both levels. None leaves the scores as the method's paper has them. Regression and survival "
    "have no cuts."
)
PUBLIC_SCORING = ("decision_function", "instance_scores", "bag_and_instance_scores", "all_scores")


class Part(NamedTuple):
    """A fitted learner inside a model, with its weight in one column of that model's scores, and its own column."""

    weight: float
    model: Any
    column: int


def threshold_parameter() -> Any:
    """The declaration of `threshold`, for a classifier that fits cuts."""
    return parameter(default="auto", help=THRESHOLD_HELP)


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
    cuts_ : dict
        What is subtracted from the method's own scores, under "bag" and "instance": a number, or an array with one for
        each class or label. Only with `threshold="auto"`. Probabilities come from the scores before the cut.
    schema_ : Schema
        What was known of the training bags' features.
    """

    classes_: np.ndarray
    coding_: Target
    cuts_: dict[str, Any]
    n_features_in_: int
    schema_: Schema
    capabilities: ClassVar[Capabilities] = Capabilities(targets=(Binary,), annotations=False)
    _rules: ClassVar[dict[str, Rule]] = {}  # `with_parameters` fills it
    _is_inner_fold = False  # such a model is thrown away, so nobody is warned of its scores

    def __init_subclass__(cls, **options: Any) -> None:
        """A subclass with its own `fit` or public scoring is fitted through `fit`, so that no job passes those by."""
        super().__init_subclass__(**options)
        if is_shadowed(cls, "_fit_jobs", by=["fit"]) or is_shadowed(cls, "_scores", by=PUBLIC_SCORING):
            cls.capabilities = replace(cls.capabilities, through_fit=True)

    @isolated()
    def fit(
        self,
        bags: BagsLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        validation: ArrayLike | None = None,
        annotations: ArrayLike | None = None,
    ) -> Self:
        """Learn from bags and one label for each. If that fails, the learner is left unfitted.

        Parameters
        ----------
        bags : Bags, or a list of arrays of shape (size, features)
        y : array of shape (bags,)
        sample_weight : array of shape (bags,), optional
            A bag of weight 2 counts as two, and one of weight 0 is left out. The scaler counts every other bag once.
            A learner that has no meaning for weights refuses them.
        groups : array of shape (bags,), optional
            Bags of one group stay together in every inner fold, and on one side of a network's validation split.
        validation : bool array of shape (bags,), optional
            The bags on which a network stops early, in place of a random share. Any other learner trains on them,
            and so does a search or another wrapper of a network.
        annotations : array of shape (instances,), optional
            1 for an instance that is known to be positive, 0 for a negative one, and NaN for the rest. They need two
            classes. By default they are those that the bags of a `Dataset` carry, if any.

        Returns
        -------
        self
        """
        self._forget()
        bags = with_label_names(with_annotations(as_bags(bags, self._staging_device()), annotations), y)
        (fit,) = self._fit_jobs(bags, [checked(Job.on_all(self, bags, y, sample_weight, groups, validation), bags)])
        self.__dict__.update(vars(fit.model))
        return self

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        """Fit many jobs whose learners are of this class, and give a `Fit` for each, in order.

        Take from `jobs` only as many as are fitted together, since a later job may wait for an earlier fit.
        """
        raise NotImplementedError(f"{cls.__name__} must define fit, or be a subclass of Learner")

    def decision_function(self, bags: BagsLike) -> np.ndarray:
        """Score bags.

        Parameters
        ----------
        bags : Bags, or a list of arrays of shape (size, features)

        Returns
        -------
        ndarray of shape (bags,), or (bags, classes) for more than two classes
        """
        return self._scores(bags, ["bag"])["bag"]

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
        return self._scores(bags, ["instance"])["instance"]

    def bag_and_instance_scores(self, bags: BagsLike) -> tuple[np.ndarray, np.ndarray]:
        """`decision_function` and `instance_scores`, without doing shared work twice."""
        if self.capabilities.through_fit:
            return self.decision_function(bags), self.instance_scores(bags)
        scores = self._scores(bags, LEVELS)
        return scores["bag"], scores["instance"]

    def all_scores(self, bags: BagsLike) -> dict[str, np.ndarray]:
        """The scores under "bag" and "instance", and if the model has attention weights, those under "attention"."""
        if not self.capabilities.through_fit:
            return self._scores(bags, LEVELS)
        with_attention = self._scores(bags, LEVELS) if self.capabilities.attention else {}
        return with_attention | dict(zip(LEVELS, self.bag_and_instance_scores(bags), strict=True))

    def predict(self, bags: BagsLike) -> np.ndarray:
        """A label for each bag, of shape (bags,), as the training labels were given."""
        scores = self.decision_function(bags)
        return self.target_.predict(scores)

    def predict_instances(self, bags: BagsLike) -> np.ndarray:
        """A label for each instance, of shape (instances,), as the training labels were given."""
        scores = self.instance_scores(bags)
        return self.target_.predict(scores)

    @available_if(lambda self: self._has_log_odds())
    def predict_proba(self, bags: BagsLike) -> np.ndarray:
        """Probabilities of shape (bags, classes), in the order of `classes_`; or one for each of several labels."""
        log_odds = self.decision_function(bags) + self._cut("bag")
        return self.target_.probabilities(log_odds)

    def score(self, X: BagsLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The share of the bags `X` whose label is predicted rightly; for another target, its default metric."""
        self._check_fitted()
        X = list(X) if isinstance(X, Iterator) else X
        scores = self.decision_function(X)
        bags = X if isinstance(X, Bags) else _without_features(X)
        weights = None if sample_weight is None else as_weights(by_bag_id(sample_weight, bags, "weights"), bags.ids)
        return self.target_.default_score(labels_for(self.target_, bags, y), scores, weights)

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
        if hasattr(self, "coding_"):
            return self.coding_
        return target_of_classes(self.classes_, getattr(self, "schema_", None))

    def target_of(self, bags: Bags, labels: np.ndarray) -> Target:
        """The `target_` that a fit to these bags and their labels, of shape (bags, ...), would have."""
        schema = bags.schema
        name = self._requested_target() or schema.target
        one_of(None, *NAMES).check("target", name)
        columns = schema.options.get("label_columns")
        target = target_of_labels(labels, self._positive_for(labels, schema, name), name, columns)
        if not self.capabilities.takes(target):
            raise InputError(f"{type(self).__name__} does not take {target.in_words()}; use {_who_takes(target)}")
        return target.for_schema(schema)

    def _positive_for(self, labels: np.ndarray, schema: Schema, target_name: str | None) -> Any:
        """The positive one among some training labels: the learner's own `positive`, or else that of the bags."""
        positive = getattr(self, "positive", None)
        if schema.coded_classes:
            return positive_code(positive, schema)
        if positive is None:
            return told_positive(labels, schema)
        is_usual = any(are_alike(positive, yes) for yes in (1, "yes", schema.positive))
        if target_kind(target_name).has_several_labels and not is_usual:
            raise InputError(
                f"a learner's positive={positive!r} does not apply to several labels; code them with 1 for yes, or "
                "give positive= to read"
            )
        return positive

    def _requested_target(self) -> str | None:
        """The learner's own parameter `target`, if it declares one."""
        return getattr(self, "target", None) if "target" in self._rules else None

    def _take_target(self, target: Target) -> None:
        """Set the fitted attributes that `target_` is made from."""
        if target.has_classes:
            self.classes_ = target.class_names
        else:
            self.coding_ = target

    def _take_features(self, bags: Bags) -> None:
        """Set the fitted attributes that say what features the training bags had."""
        self.n_features_in_ = bags.n_features
        self.schema_ = bags.schema

    def _unused_parameters(self) -> tuple[str, ...]:
        """Those that play no part in a fit, given the values of the others."""
        return ()

    def _resolved_parameters(self) -> dict[str, Any]:
        """For a fingerprint, the content behind those parameters that only name it, as a path does."""
        return {}

    def _refuse_seen(self, bags: Bags, held_out: np.ndarray) -> None:
        """Raise `InputError` if it goes on from a model that was trained on some bags that are to be held out."""
        for part in learners_in(self.get_params(deep=False)):
            part._refuse_seen(bags, held_out)

    def _with(self, **state: Any) -> Self:
        """A copy of this model with some other attributes."""
        model = copy.copy(self)
        for name, value in state.items():
            setattr(model, name, value)
        return model

    # Devices

    def _working_device(self) -> torch.device | None:
        """Where this learner works on the features; None if it does not say."""
        return None

    def _staging_device(self) -> torch.device | None:
        """Where bags are sent on arrival, so that all the checks and fits that follow share one upload."""
        return None if self.capabilities.through_fit else self._working_device()

    # Cuts

    def _has_threshold(self) -> bool:
        """Whether the constructor takes `threshold_parameter`. A subclass may leave it out, or have its own."""
        declared = getattr(self, "_declarations", {}).get("threshold")
        is_ours = declared is not None and declared.help == THRESHOLD_HELP
        return is_ours and default_values(type(self)).get("threshold", "absent") in ("auto", None)

    def _has_auto_threshold(self) -> bool:
        threshold = getattr(self, "threshold", None)
        return isinstance(threshold, str) and threshold == "auto" and self._has_threshold()

    def _wants_cuts(self) -> bool:
        """Whether a fit to classes or labels ends with cuts of this learner's own."""
        return self.capabilities.cuts and self._has_auto_threshold()

    def _cut_folds(self, sizes: np.ndarray) -> tuple[int, int]:
        """For bags of these sizes, the number of inner folds, and how many of them are fitted.

        With their scoring, they should cost no more than twice as much as the model.
        """
        return 3, 1

    def _for_inner_fold(self, bags: Bags, job: Job) -> Self:
        """This learner as it is fitted to some of the training bags of `job`, which is the model's."""
        return self

    def _own_folds(self) -> int:
        """If a model is the mean of those of some inner folds, their number. `_of_fold` then gives each."""
        return 0

    def _cut(self, level: str) -> Any:
        return self.cuts_[level] if hasattr(self, "cuts_") else 0.0

    # Scores

    @isolated()
    def _scores(self, bags: BagsLike, levels: Sequence[str], compare: bool = True) -> Scores:
        """The scores of new bags at some levels, less the cuts."""
        bags = self._matched(bags, compare)
        scores = self._uncut_scores(bags, levels)
        for level in levels:
            scores[level] = scores[level] - self._cut(level)
            _check_finite(scores[level], bags, level)
        return scores

    def _matched(self, bags: BagsLike, compare: bool = True) -> Bags:
        """New bags with the features of the training bags. Where both name theirs, they are matched by name.

        With `compare`, it warns if they are far unlike the training bags. An ensemble does that for all its members.
        """
        self._check_fitted()
        bags = in_layout_of(bags, self.schema_, self._staging_device())
        if compare:
            warn_if_strange(self, bags)
        return bags

    def _uncut_scores(self, bags: Bags, levels: Sequence[str]) -> Scores:
        """The method's own scores of matched bags, at least at the given levels."""
        raise NotImplementedError(f"{type(self).__name__} must define decision_function and instance_scores")

    def _parts(self, column: int) -> list[Part] | None:
        """If a column of the instance scores rises with a weighted sum of other learners' scores, those learners."""
        return None

    def _has_log_odds(self) -> bool:
        return self.capabilities.log_odds

    def _log_odds(self, bag_scores: np.ndarray) -> np.ndarray | None:
        """The log odds that some results of `decision_function` stand for; None if the model has no such thing."""
        return bag_scores + self._cut("bag") if self._has_log_odds() and self.target_.has_probabilities else None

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

    # State

    def _check_params(self) -> None:
        for name, rule in self._rules.items():
            rule.check(name, getattr(self, name))
        if self._has_threshold():
            one_of("auto", None).check("threshold", getattr(self, "threshold", None))

    def _forget(self) -> None:
        for name in list(filter(is_fitted_name, vars(self))):
            delattr(self, name)

    def _check_fitted(self) -> None:
        if not self.__sklearn_is_fitted__():
            raise NotFittedError(f"this {type(self).__name__} is not fitted; call fit first")

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "classes_") or hasattr(self, "coding_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.classifier_tags.multi_class = MultiClass in self.capabilities.targets
        tags.classifier_tags.multi_label = MultiLabel in self.capabilities.targets
        if not target_kind(self._requested_target()).is_categorical:  # so that its tools do not stratify
            tags.estimator_type = "regressor"
            tags.classifier_tags = None
            tags.regressor_tags = RegressorTags()
        return tags


def is_shadowed(kind: type, method: str, by: Collection[str]) -> bool:
    """Whether a class has one of the methods `by` from lower in its hierarchy than it has `method`."""
    for ancestor in kind.__mro__:
        if method in vars(ancestor):
            return False
        if not vars(ancestor).keys().isdisjoint(by):
            return True
    return False


def _check_finite(scores: np.ndarray, bags: Bags, level: str) -> None:
    finite = np.isfinite(scores).reshape(len(scores), -1).all(1)
    if not finite.all():
        bag_ids = bags.ids if level == "bag" else bags.ids.repeat(bags.sizes)
        raise InputError(f"bag {bag_ids[finite.argmin()]} has no finite score; look for extreme features")


def _without_features(bags: Iterable[Any]) -> Bags:
    """Bags of the same sizes, to match labels to. Frames with text are no `Bags` until a model has coded them."""
    sizes = [np.shape(from_dlpack(bag))[0] for bag in from_dlpack(bags)]
    return Bags(np.zeros((sum(sizes), 1)), sizes)


def _who_takes(target: Target) -> str:
    if target.has_times:
        return "boosted_trees, milr, sil_logistic or a deep learner such as abmil"
    if target.has_amounts:
        return "auto, boosted_trees, summary_svm, sil, mi_svm_bag, milr or a deep learner such as abmil"
    return "any of milgpu's own learners"


def learners_in(value: Any) -> Iterator[BagClassifier]:
    """A learner, and all those among its parameters, at any depth."""
    if isinstance(value, BagClassifier):
        yield value
        value = value.get_params(deep=False)
    if isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from learners_in(part)


def check_classifier(learner: Any) -> BagClassifier:
    """Give `learner` back if it is one of milgpu's kind, and else say what to do."""
    if not isinstance(learner, BagClassifier):
        raise InputError(
            f"expected a milgpu learner, got {type(learner).__name__}; a classifier of instances goes inside SILWrapper"
        )
    return learner
