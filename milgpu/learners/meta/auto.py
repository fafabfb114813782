"""The learner that chooses, weighs and calibrates other learners, and how it does so from their held-out scores.

The weights are those of Breiman, "Stacked regressions", Machine Learning 24, 1996.
"""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby, islice
from typing import Any

import numpy as np
import torch
from scipy.optimize import nnls

from milgpu.core.bags import Bags
from milgpu.core.rules import SEED, Rule, one_of
from milgpu.core.splits import CV, Split, splits_for
from milgpu.core.targets import KINDS, NAMES, Target, target_kind
from milgpu.core.ties import first_equal
from milgpu.fitting.cuts import LEVELS, Scores, fit_cuts, own_fold_fits
from milgpu.fitting.jobs import Plan
from milgpu.learners.base import BagClassifier, Capabilities, Fit, Job, fit_jobs, parameter, with_parameters
from milgpu.learners.base.classifier import Part, threshold_parameter
from milgpu.learners.meta.calibration import calibration_line, max_log_odds, tempered, without_fold_offsets
from milgpu.learners.meta.portfolio import EFFORTS, Choice, choose_portfolio, is_streamed
from milgpu.learners.meta.wrapper import CV_HELP, MetaLearner, scores_at, without_splitter
from milgpu.runtime import monitor
from milgpu.runtime.device import resolve_device
from milgpu.runtime.errors import InputError

PORTFOLIO = one_of(None) | Rule(
    "a list of learners, or a dict of them by name",
    lambda value: (
        isinstance(value, list | tuple | Mapping)
        and len(value) > 0
        and all(isinstance(one, BagClassifier) for one in (value.values() if isinstance(value, Mapping) else value))
    ),
)
FOLDS = {"quick": 3, "normal": 5, "thorough": 10}
STREAMED_FOLDS = {"quick": 2, "normal": 3, "thorough": 5}
PENALTY = 30.0  # on the weights. It is worth about as many bags.
DRAWS = 30  # of the bootstrap that compares the members
# A member is clearly worse than the best if it lags by so many standard errors, and has so many times its error.
CLEAR_LAG = 2.5
CLEAR_RATIO = 1.5
TOLERATED_LAG = 1.25  # for instances, at which a member keeps 60% of its trust
LEAST_WEIGHT = 0.02  # a member with less is not worth its time and space
LEAST_SLOPE = 1e-3  # of a regression's line, in standard deviations of the labels


@with_parameters
class Auto(MetaLearner):
    """A weighted average of learners that suit the data, with honest probabilities, for any target.

    All the members are cross-validated on the same inner folds. Their held-out scores give their weights, then the
    calibration, then the cuts. A member that is clearly worse than the best gets no weight. It sees only its training
    bags and their labels, so its own cross-validation measures the whole procedure.

    For classes and labels a score is the log odds less the cut of its level.

    Attributes
    ----------
    leaderboard_ : list of dict
        For each member, the best first: its name under "member", the "metric", its held-out "value", its "weight", and
        under "error" why it failed, or "".
    members_ : dict from str to BagClassifier
        Those with a weight, fitted to all the bags.
    coef_ : ndarray of shape (members,), or (members, columns) where scores have several
        What each one's scores are multiplied by.
    intercept_ : float or ndarray of shape (columns,)
    limit_ : float
        The log odds beyond which they grow only as a logarithm, as in `Calibrated`.
    cuts_ : dict
        What is subtracted from the log odds, under "bag" and "instance". Only with `threshold="auto"`.

    References
    ----------
    Breiman, "Stacked regressions", Machine Learning 24, 1996.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")[:80]
    >>> model = Auto(effort="quick").fit(data.bags, data.labels)
    >>> round(sum(row["weight"] for row in model.leaderboard_), 6)
    1.0
    """

    goal: str = parameter(
        default="bags",
        kw_only=False,
        allowed=one_of("bags", "instances"),
        help='"instances" takes the members that rank instances well, and scores a bag as its best instance. It too '
        "uses bag labels alone.",
    )
    effort: str = parameter(
        default="normal",
        kw_only=False,
        allowed=one_of(*EFFORTS),
        help="How many members, trees and inner folds. It counts work and not time, so a seed repeats.",
    )
    portfolio: Sequence[BagClassifier] | Mapping[str, BagClassifier] | None = parameter(
        default=None, allowed=PORTFOLIO, help="Your own members, in place of those that suit the data."
    )
    cv: "CV | None" = parameter(default=None, help=f"{CV_HELP} None goes by the effort, and by the rarest class.")
    scale: str | None = parameter(
        default="auto",
        allowed=one_of("auto", "standard", "minmax", "robust", None),
        search=["auto", "minmax", "robust"],
        help='How every member scales the features. "auto" leaves that to each member.',
    )
    target: str | None = parameter(
        default=None,
        allowed=one_of(None, *NAMES),
        help="The kind of label. None takes the kind that the bags were read with, and else classes.",
    )
    positive: Any = parameter(default=None, help="The label of the positive class, where the labels do not say.")
    device: str | torch.device = parameter(
        default="auto", help='"auto" (CUDA if there is one), "cpu", "cuda" or "cuda:N".'
    )
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws the inner folds, and seeds the members.")
    threshold: str | None = threshold_parameter()
    leaderboard_: list[dict[str, Any]] = field(init=False)
    members_: dict[str, BagClassifier] = field(init=False)
    coef_: np.ndarray = field(init=False)
    intercept_: Any = field(init=False)
    limit_: float = field(init=False)

    capabilities = Capabilities(targets=KINDS, weights=True, covariates=True)
    _revision = 3

    def _plan(self, bags: Bags, job: Job) -> Plan[Fit]:
        """It has no jobs to share, since a member that fails is tried again by itself."""
        return Plan([], lambda _: Fit.of(bags, Ensembling(self, bags, job).fitted_model()))

    def _working_device(self) -> torch.device | None:
        """None for a portfolio of the user's, whose members may expect the bags where the user had them."""
        return resolve_device(self.device) if self.portfolio is None else None

    def _check_params(self) -> None:
        super()._check_params()
        members = self.portfolio.values() if isinstance(self.portfolio, Mapping) else self.portfolio or ()
        for member in members:
            for key, value in member.get_params().items():
                name = key.rpartition("__")[2]
                if name in ("positive", "target") and value is not None and value != getattr(self, name):
                    raise InputError(f"a member has {name}={value!r}; give that to Auto, which tells all its members")

    def _stored_as(self) -> BagClassifier:
        return self if self.cv is None else without_splitter(self)

    @property
    def threshold_(self) -> Any:
        """The cut for bags: what a bag's score is less than its log odds."""
        self._check_fitted()
        return self._cut("bag")

    def _uncut_scores(self, bags: Bags, levels: Sequence[str]) -> Scores:
        needed = ["instance"] if self.goal == "instances" else levels
        by_member = [scores_at(member, bags, needed) for member in self.members_.values()]
        scores = {level: self._combined([own[level] for own in by_member]) for level in needed}
        if self.goal == "instances":
            scores["bag"] = np.maximum.reduceat(scores["instance"], bags.starts)
        return scores

    def _parts(self, column: int) -> list[Part]:
        weights = self.coef_.reshape(len(self.coef_), -1)[:, column]
        return [Part(weight, member, column) for weight, member in zip(weights, self.members_.values(), strict=True)]

    def _has_log_odds(self) -> bool:
        return target_kind(self.target).is_categorical

    def _combined(self, by_member: Sequence[np.ndarray]) -> np.ndarray:
        total = self.intercept_ + sum(coef * scores for coef, scores in zip(self.coef_, by_member, strict=True))
        return tempered(total, self.limit_) if self.target_.has_probabilities else total


def one_threshold_to_cuts(parameters: dict[str, Any], state: dict[str, Any]) -> None:
    """The migration of a stored `Auto` that had one threshold for both levels."""
    if "threshold_" in state:
        state["cuts_"] = dict.fromkeys(LEVELS, state.pop("threshold_"))


@dataclass
class Member:
    """What one learner gave.

    Attributes
    ----------
    name : str
    bag_scores, instance_scores : list of ndarray
        Held out, for each fold. The latter only where they were asked for.
    fits : list of Fit
        To each fold, and last to all the bags.
    error : Exception or None
        Why it has none of these.
    """

    name: str
    bag_scores: list[np.ndarray] = field(default_factory=list)
    instance_scores: list[np.ndarray] = field(default_factory=list)
    fits: list[Fit] = field(default_factory=list)
    error: Exception | None = None

    def reason(self) -> str:
        """Its error in one line, or ""."""
        return "" if self.error is None else " ".join(f"{type(self.error).__name__}: {self.error}".split())


class Ensembling:
    """One job of an `Auto`.

    Attributes
    ----------
    held_out : ndarray
        The test bags of one inner fold after another, as indices into the job's bags. `codes`, `signal`, `counts`
        and `fold` have an entry for each.
    """

    def __init__(self, model: Any, bags: Bags, job: Job) -> None:
        self.bags = bags
        self.job = job.without_weightless(bags)
        self.model = model
        self.training = bags.take(self.job.train)
        self.target = self.model.target_of(self.training, self.job.labels)
        self.splits = self._splits(job)
        self.held_out = np.concatenate([test for _, test in self.splits])
        self.fold = np.repeat(np.arange(len(self.splits)), [len(test) for _, test in self.splits])
        self.codes = self.target.encode(self.job.labels)[self.held_out]
        self.counts = self.job.counts[self.held_out]
        self.signal = self.target.signal(self.codes)
        self.ranks_instances = self.model.goal == "instances"

    def _splits(self, given: Job) -> list[Split]:
        """A user's folds index the `given` job's bags, which may include some of weight 0."""
        model = self.model
        job = self.job
        if not isinstance(model.cv, list | tuple):
            cv = self._n_folds() if model.cv is None else model.cv
            return splits_for(self.target, cv, job.labels, job.groups, 1, model.random_state)
        kept = np.arange(len(given.train)) if given.weights is None else np.flatnonzero(given.weights)
        splits = splits_for(self.target, model.cv, given.labels, given.groups, 1, None)
        splits = [(np.flatnonzero(np.isin(kept, train)), np.flatnonzero(np.isin(kept, test))) for train, test in splits]
        return [(train, test) for train, test in splits if len(test)]

    def _n_folds(self) -> int:
        """Those of the effort, or as many as the rarest class has bags or groups."""
        units = self.job.train if self.job.groups is None else self.job.groups
        strata = self.target.strata(self.job.labels) if self.target.needs_every_stratum else np.zeros(len(units))
        rarest = min(len(set(units[strata == value].tolist())) for value in np.unique(strata))
        if rarest < 2:
            raise InputError("Auto needs two bags of every class, in two groups, to hold one out; use sil or milr")
        return min(rarest, (STREAMED_FOLDS if is_streamed(self.training) else FOLDS)[self.model.effort])

    def _portfolio(self) -> dict[str, Choice]:
        """The members by name, with this model's settings wherever they have such a parameter."""
        model = self.model
        shared = {"device": model.device, "positive": model.positive, "target": model.target}
        if model.scale != "auto":
            shared["scale"] = model.scale
        if model.portfolio is None:
            choices = choose_portfolio(self.training, self.target, model.goal, model.effort)
            shared["random_state"] = model.random_state
        elif isinstance(model.portfolio, Mapping):
            choices = {str(name): Choice(learner) for name, learner in model.portfolio.items()}
        else:
            choices = {f"{number}: {type(own).__name__}": Choice(own) for number, own in enumerate(model.portfolio)}
        for name, (learner, trust) in choices.items():
            keys = {key: key.rpartition("__")[2] for key in learner.get_params()}
            settings = {key: shared[own] for key, own in keys.items() if own in shared}
            choices[name] = Choice(learner.with_params(settings).without_cuts(), trust)
        return choices

    def fitted_model(self) -> BagClassifier:
        """Do the job."""
        choices = self._portfolio()
        learners = {name: choice.learner for name, choice in choices.items()}
        everyone = fit_members(self.bags, self.job, learners, self.splits, self.ranks_instances)
        members = [member for member in everyone if member.error is None]
        weights, weights_by_fold = self._weights(members, np.array([choices[own.name].trust for own in members]))
        standard, means, deviations = self._standard_scores(members)
        # Each fold is combined by the other folds' weights, so that the calibration is not flattered.
        combined = self._within_folds(self._combined(standard, weights_by_fold))
        slope, intercept = final_line(self.target, self.codes, combined, self.counts)

        model = self.model
        kept = np.flatnonzero(weights)
        model.members_ = {members[index].name: members[index].fits[-1].model for index in kept}
        model.coef_ = (weights[kept] / deviations[kept].T).T * slope
        model.intercept_ = intercept - (model.coef_ * means[kept]).sum(0)
        model.limit_ = max_log_odds(self.job)
        model.leaderboard_ = self._leaderboard(everyone, dict(zip(model.members_, weights[kept].tolist(), strict=True)))
        model._take_features(self.bags)
        model._take_target(self.target)
        if model._wants_cuts() and self.target.has_probabilities:
            self._fit_cuts(model, [members[index] for index in kept])
        return model

    def _fit_cuts(self, model: Any, members: list[Member]) -> None:
        """A fold's model is this one, with the members that were fitted to that fold."""
        fits = [Fit.of(self.bags, model)]
        for fold in range(len(self.splits)):
            fold_members = {member.name: member.fits[fold].model for member in members}
            fits.append(Fit.of(self.bags, model._with(members_=fold_members)))
        model.cuts_ = fit_cuts(self.bags, self.job, fits, self.splits)

    def _within_folds(self, scores: np.ndarray) -> np.ndarray:
        return without_fold_offsets(scores, self.signal, self.fold, self.counts)

    def _weights(self, members: list[Member], trust: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The weights from all the folds, and for each fold those from the others, of shape (folds, members).

        Bag labels show which members rank bags badly, but not which of the rest ranks instances best. So for instances
        the weights start from the members' `trust`, and only fall with their lags.
        """
        by_member = [self._within_folds(np.concatenate(member.bag_scores)) for member in members]
        errors, lags = self._standings(by_member)
        if self.ranks_instances:
            weights = _without_least(trust * np.exp(-((lags / TOLERATED_LAG) ** 2) / 2))
            return weights, np.tile(weights, (len(self.splits), 1))
        contenders = np.flatnonzero((lags <= CLEAR_LAG) | (errors <= CLEAR_RATIO * errors.min()))
        scores = np.stack([standardised(by_member[index], self.counts) for index in contenders])
        signal = standardised(self.signal, self.counts)
        counts = self.counts / self.counts.mean()

        def weights_from(counted: np.ndarray) -> np.ndarray:
            weights = stacking_weights(scores, signal, counts * counted, PENALTY)
            return _without_least(np.bincount(contenders, weights, len(members)))

        by_fold = [weights_from(self.fold != fold) for fold in range(len(self.splits))]
        return weights_from(np.ones(len(counts))), np.array(by_fold)

    def _standings(self, by_member: list[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Each member's error, as 1 less the target's metric, and by how many standard errors it exceeds the least."""
        metric = self.target.metrics[self.target.default_metric.removeprefix("bag_")]
        groups = self.held_out if self.job.groups is None else first_equal(self.job.groups.astype(str))[self.held_out]
        factors = np.random.default_rng(0).exponential(size=(DRAWS, groups.max() + 1))[:, groups]
        draws = np.vstack([self.counts, self.counts * factors])
        errors = 1 - np.nan_to_num([[metric(self.codes, scores, counts) for counts in draws] for scores in by_member])
        excess = errors - errors[errors[:, 0].argmin()]
        return errors[:, 0], excess[:, 0] / (excess[:, 1:].std(1) + 1e-4)

    def _standard_scores(self, members: list[Member]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The held-out scores at the level of the goal, standardised, and each member's mean and deviation.

        Those are of each bag's best score. The spread of all the instances would be that of the many negative ones.
        """
        by_level = [member.instance_scores if self.ranks_instances else member.bag_scores for member in members]
        by_member = [centred_by_fold(by_fold, self.target) for by_fold in by_level]
        sizes = self._rows_of_bags()
        best = [np.maximum.reduceat(own, np.cumsum(sizes) - sizes) for own in by_member]
        means, deviations = np.array([moments(own, self.counts) for own in best]).swapaxes(0, 1)
        return (np.stack(by_member) - means[:, None]) / deviations[:, None], means, deviations

    def _rows_of_bags(self) -> np.ndarray:
        """How many scores each held-out bag has at the level of the goal."""
        return self.training.sizes[self.held_out] if self.ranks_instances else np.ones_like(self.held_out)

    def _combined(self, standard: np.ndarray, weights_by_fold: np.ndarray) -> np.ndarray:
        """The held-out bags' scores."""
        sizes = self._rows_of_bags()
        combined = np.einsum("rm,mr...->r...", weights_by_fold[self.fold.repeat(sizes)], standard)
        return np.maximum.reduceat(combined, np.cumsum(sizes) - sizes)

    def _leaderboard(self, members: list[Member], weights: dict[str, float]) -> list[dict[str, Any]]:
        name = self.target.default_metric
        metric = self.target.metrics[name.removeprefix("bag_")]
        rows = []
        for member in members:
            in_folds = [self.fold == fold for fold in range(len(member.bag_scores))]
            values = [
                metric(self.codes[own], scores, self.counts[own])
                for own, scores in zip(in_folds, member.bag_scores, strict=True)
            ]
            defined = [value for value in values if not np.isnan(value)]
            value = float(np.mean(defined)) if defined else np.nan
            weight = weights.get(member.name, 0.0)
            rows.append(
                {"member": member.name, "metric": name, "value": value, "weight": weight, "error": member.reason()}
            )
        return sorted(rows, key=lambda row: np.nan_to_num(-metric.oriented(row["value"]), nan=np.inf))


def fit_members(
    bags: Bags, job: Job, portfolio: Mapping[str, BagClassifier], splits: Sequence[Split], with_instances: bool
) -> list[Member]:
    """Fit each learner to each fold of a job's bags, and to all of them. Neighbours of one class are one batch.

    A learner that fails is warned of. If all fail, the first one's error is raised.
    """

    def tried(learners: dict[str, BagClassifier]) -> list[Member]:
        try:
            return list(_fit_batch(bags, job, learners, splits, with_instances))
        except Warning:  # the caller has asked for it as an error
            raise
        except Exception as error:  # noqa: BLE001  (it is reported below)
            if len(learners) == 1:
                return [Member(next(iter(learners)), error=error)]
        return [member for name, learner in learners.items() for member in tried({name: learner})]

    members: list[Member] = []
    with monitor.progress("members", len(portfolio)) as advance:
        for _, alike in groupby(portfolio.items(), lambda item: type(item[1])):
            batch = dict(alike)
            members += tried(batch)
            advance(len(batch))
    errors = [member.error for member in members if member.error is not None]
    if len(errors) == len(members):
        raise errors[0]
    for member in members:
        if member.error is not None:
            warnings.warn(f"Auto leaves out {member.name}, which failed with {member.reason()}", stacklevel=2)
    return members


def _fit_batch(
    bags: Bags, job: Job, learners: Mapping[str, BagClassifier], splits: Sequence[Split], with_instances: bool
) -> Iterator[Member]:
    """The fit to all the bags has the pool of the folds, and so shares their work.

    A learner that is the mean of its own folds' models takes these folds for its own, if they part the bags.
    """
    tests = np.concatenate([test for _, test in splits])
    are_parts = len(np.unique(tests)) == len(tests) and all(len(a) + len(b) == len(job.train) for a, b in splits)
    wholes = []
    jobs = []
    for name, learner in learners.items():
        whole = replace(job, learner=learner, name=job.name_of(name.replace(" ", "_")), validation=None, pool=job.train)
        if learner._own_folds() and are_parts and len(splits) > 1:
            whole = whole.with_splits(splits)
        else:
            jobs += whole.inner_jobs([learner], splits)
        jobs.append(whole)
        wholes.append(whole)
    fits = fit_jobs(bags, jobs)
    for name, whole in zip(learners, wholes, strict=True):
        own = list(islice(fits, 1 if whole.n_folds else len(splits) + 1))
        member = Member(name, fits=[*own_fold_fits(bags, own[-1], whole), *own])
        for fit, (_, test) in zip(member.fits, splits, strict=False):
            member.bag_scores.append(fit.bag_scores(job.train[test]))
            if with_instances:
                member.instance_scores.append(fit.model.instance_scores(bags.take(job.train[test])))
        if not all(np.isfinite(scores).all() for scores in (*member.bag_scores, *member.instance_scores)):
            raise InputError("some held-out scores are not finite; look for extreme features")
        yield member


def _without_least(weights: np.ndarray) -> np.ndarray:
    """Weights that sum to 1, and are 0 for the members that hardly count."""
    shares = weights / weights.sum()
    shares[shares < min(LEAST_WEIGHT, shares.max())] = 0.0
    return shares / shares.sum()


def stacking_weights(scores: np.ndarray, signal: np.ndarray, counts: np.ndarray, penalty: float) -> np.ndarray:
    """Weights from 0 that sum to 1, by ridge regression. The penalty spreads them over members that are alike.

    Parameters
    ----------
    scores : ndarray of shape (members, bags, ...)
        Held out, and standardised.
    signal : ndarray of shape (bags, ...)
        What they should rise with, standardised; NaN where it is unknown.
    counts : ndarray of shape (bags,)
    penalty : float
        On the squared weights, beside the sum of the squared errors.

    Returns
    -------
    ndarray of shape (members,)
        Even, if no member's scores rise with the signal.
    """
    n_members = len(scores)
    known = ~np.isnan(signal)
    roots = np.sqrt(np.broadcast_to(counts, signal.T.shape).T[known])
    design = np.vstack([scores[:, known].T * roots[:, None], penalty**0.5 * np.eye(n_members)])
    weights, _ = nnls(design, np.append(signal[known] * roots, np.zeros(n_members)))
    return weights / weights.sum() if weights.any() else np.full(n_members, 1 / n_members)


def moments(values: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The weighted mean and deviation of `values`, of shape (rows, ...), less any NaN. A constant's deviation is 1."""
    known = ~np.isnan(values)
    total = np.maximum(counts @ known, 1e-300)
    mean = counts @ np.where(known, values, 0.0) / total
    deviation = np.sqrt(counts @ np.where(known, values - mean, 0.0) ** 2 / total)
    return mean, np.where(deviation > 1e-12 * np.abs(mean), deviation, 1.0)


def standardised(values: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """`values`, of shape (rows, ...), less their mean and over their deviation."""
    mean, deviation = moments(values, counts)
    return (values - mean) / deviation


def centred_by_fold(by_fold: Sequence[np.ndarray], target: Target) -> np.ndarray:
    """The folds' scores in one array. Where two models' scores cannot be compared, each loses its mean."""
    return np.concatenate([scores if target.pools_folds else scores - scores.mean(0) for scores in by_fold])


def final_line(target: Target, codes: np.ndarray, scores: np.ndarray, counts: np.ndarray) -> tuple[Any, Any]:
    """The slope and the intercept from held-out scores to log odds, or to the labels' own units. A risk has neither."""
    if target.has_probabilities:
        return calibration_line(target, codes, scores, counts)
    if not target.pools_folds:
        return 1.0, 0.0
    score_mean, score_deviation = moments(scores, counts)
    mean, deviation = moments(codes, counts)
    correlation = np.average(standardised(scores, counts) * standardised(codes, counts), weights=counts)
    slope = max(correlation, LEAST_SLOPE) * deviation / score_deviation
    return slope, mean - slope * score_mean
