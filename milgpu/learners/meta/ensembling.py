"""One fit of `Auto`: from its members' held-out scores to their weights, the calibration and the cuts."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.splits import Split, splits_for
from milgpu.learners.base import BagClassifier, Fit, Job
from milgpu.learners.meta.calibration import sure_limit, without_fold_offsets
from milgpu.learners.meta.members import Member, fit_members
from milgpu.learners.meta.portfolio import choose_portfolio, is_streamed
from milgpu.learners.meta.stacking import centred_by_fold, final_line, moments, stacking_weights, standardised
from milgpu.runtime.errors import InputError

FOLDS = {"quick": 4, "normal": 5, "thorough": 10}
STREAMED_FOLDS = {"quick": 2, "normal": 3, "thorough": 5}
PENALTY = 30.0  # on the weights. It is worth about as many bags.
# However many bag labels there are, they do not show which member ranks instances best.
INSTANCE_PENALTY = 0.25  # more for each bag
LEAST_WEIGHT = 0.02  # a member with less is not worth its time and space


class Ensembling:
    """One job of an `Auto`.

    Attributes
    ----------
    held_out : ndarray
        The test bags of one inner fold after another, as indices into the job's bags. `codes`, `signal`, `counts`
        and `fold` have an entry for each.
    """

    def __init__(self, bags: Bags, job: Job) -> None:
        self.bags = bags
        self.job = job.without_weightless(bags)
        self.model: Any = job.learner._copy_for(job)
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

    def _portfolio(self) -> dict[str, BagClassifier]:
        """The members by name, with this model's settings wherever they have such a parameter."""
        model = self.model
        shared = {"device": model.device, "positive": model.positive, "target": model.target}
        if model.scale != "auto":
            shared["scale"] = model.scale
        portfolio = model.portfolio
        if portfolio is None:
            portfolio = choose_portfolio(self.training, self.target, model.goal, model.effort)
            shared["random_state"] = model.random_state
        elif not isinstance(portfolio, Mapping):
            portfolio = {f"{number}: {type(learner).__name__}": learner for number, learner in enumerate(portfolio)}
        members = {}
        for name, learner in portfolio.items():
            keys = {key: key.rpartition("__")[2] for key in learner.get_params()}
            settings = {key: shared[own] for key, own in keys.items() if own in shared}
            members[str(name)] = learner.with_params(settings).without_cuts()
        return members

    def fitted_model(self) -> BagClassifier:
        """Do the job."""
        everyone = fit_members(self.bags, self.job, self._portfolio(), self.splits, self.ranks_instances)
        members = [member for member in everyone if member.error is None]
        weights, weights_by_fold = self._weights(members)
        standard, means, deviations = self._standard_scores(members)
        # Each fold is combined by the other folds' weights, so that the calibration is not flattered.
        combined = self._within_folds(self._combined(standard, weights_by_fold))
        slope, intercept = final_line(self.target, self.codes, combined, self.counts)

        model = self.model
        kept = np.flatnonzero(weights)
        model.members_ = {members[index].name: members[index].model() for index in kept}
        model.coef_ = (weights[kept] / deviations[kept].T).T * slope
        model.intercept_ = intercept - (model.coef_ * means[kept]).sum(0)
        model.limit_ = sure_limit(self.job)
        model.leaderboard_ = self._leaderboard(everyone, dict(zip(model.members_, weights[kept].tolist(), strict=True)))
        model.n_features_in_ = self.bags.n_features
        model.schema_ = self.bags.schema
        model._take_target(self.target)
        if model._wants_cuts() and self.target.has_probabilities:
            self._fit_cuts(model, [members[index] for index in kept])
        return model

    def _fit_cuts(self, model: Any, members: list[Member]) -> None:
        """A fold's model is this one, with the members that were fitted to that fold."""
        fits = [Fit.of(self.bags, model)]
        for fold in range(len(self.splits)):
            fold_members = {member.name: member.folds[fold].model for member in members}
            fits.append(Fit.of(self.bags, model._with(members_=fold_members)))
        model._fit_cuts(self.bags, self.job, fits, self.splits)

    def _within_folds(self, scores: np.ndarray) -> np.ndarray:
        return without_fold_offsets(scores, self.signal, self.fold, self.counts)

    def _weights(self, members: list[Member]) -> tuple[np.ndarray, np.ndarray]:
        """The weights from all the folds, and for each fold those from the others, of shape (folds, members)."""
        by_member = [self._within_folds(np.concatenate(member.bag_scores)) for member in members]
        scores = np.stack([standardised(own, self.counts) for own in by_member])
        signal = standardised(self.signal, self.counts)
        counts = self.counts / self.counts.mean()
        penalty = PENALTY + INSTANCE_PENALTY * signal.size * self.ranks_instances

        def weights_from(counted: np.ndarray) -> np.ndarray:
            weights = stacking_weights(scores, signal, counts * counted, penalty)
            weights[weights < min(LEAST_WEIGHT, weights.max())] = 0.0
            return weights / weights.sum()

        by_fold = [weights_from(self.fold != fold) for fold in range(len(self.splits))]
        return weights_from(np.ones(len(counts))), np.array(by_fold)

    def _standard_scores(self, members: list[Member]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The held-out scores at the level of the goal, standardised, and each member's mean and deviation."""
        by_level = [member.instance_scores if self.ranks_instances else member.bag_scores for member in members]
        by_member = [centred_by_fold(by_fold, self.target) for by_fold in by_level]
        counts = self.counts.repeat(self._rows_of_bags())
        means, deviations = np.array([moments(own, counts) for own in by_member]).swapaxes(0, 1)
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
