"""The learner that chooses, weighs and calibrates other learners."""

from collections.abc import Mapping, Sequence
from dataclasses import field
from typing import Any

import numpy as np
import torch

from milgpu.core.bags import Bags
from milgpu.core.rules import SEED, Rule, one_of
from milgpu.core.splits import CV
from milgpu.core.targets import KINDS, NAMES, target_kind
from milgpu.fitting.held_out import LEVELS, Scores
from milgpu.fitting.jobs import Plan
from milgpu.learners.base import BagClassifier, Capabilities, Fit, Job, parameter, with_parameters
from milgpu.learners.base.classifier import threshold_parameter
from milgpu.learners.meta.calibration import tempered
from milgpu.learners.meta.ensembling import Ensembling
from milgpu.learners.meta.portfolio import EFFORTS
from milgpu.learners.meta.wrapper import CV_HELP, MetaLearner, scores_at, without_splitter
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


@with_parameters
class Auto(MetaLearner):
    """A weighted average of learners that suit the data, with honest probabilities, for any target.

    All the members are cross-validated on the same inner folds. Their held-out scores give their weights, then the
    calibration, then the cuts. It sees only its training bags and their labels, so its own cross-validation
    measures the whole procedure.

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
    _revision = 2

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

    def _has_log_odds(self) -> bool:
        return target_kind(self.target).is_categorical

    def _combined(self, by_member: Sequence[np.ndarray]) -> np.ndarray:
        total = self.intercept_ + sum(coef * scores for coef, scores in zip(self.coef_, by_member, strict=True))
        return tempered(total, self.limit_) if self.target_.has_probabilities else total


def one_threshold_to_cuts(parameters: dict[str, Any], state: dict[str, Any]) -> None:
    """The migration of a stored `Auto` that had one threshold for both levels."""
    if "threshold_" in state:
        state["cuts_"] = dict.fromkeys(LEVELS, state.pop("threshold_"))
