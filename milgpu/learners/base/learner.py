"""`Learner`, the base of every method that learns from the features itself.

Vanwinckelen, Tragante do O, Fierens and Blockeel, "Instance-level accuracy versus bag-level accuracy in
multi-instance learning", turn either kind of classifier into the other:

    Eq. 1   a bag's score is the highest of its instances' scores
    Eq. 2   an instance's score is that of the bag that holds only it
"""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags, BagsLike, SparseBags, micro_batches
from milgpu.core.departures import Departures
from milgpu.core.neighbours import check_coords
from milgpu.core.parameters import parameter, with_parameters
from milgpu.core.rules import at_least, one_of
from milgpu.core.segments import bag_max
from milgpu.core.targets import NAMES, Target
from milgpu.fitting.constancy import warn_if_constant
from milgpu.fitting.cuts import Scores
from milgpu.fitting.jobs import Fit, Job
from milgpu.fitting.protocol import Capabilities, Solution, Task, checked_solutions
from milgpu.fitting.steps import fit_in_batches, fit_in_steps
from milgpu.learners.base.classifier import BagClassifier, Part, is_shadowed, threshold_parameter
from milgpu.nn.aggregators import AGGREGATORS
from milgpu.preprocessing.columns import encoded
from milgpu.preprocessing.drift import TrainingBags
from milgpu.preprocessing.preprocessor import CovariateScaler, Preprocessor, dense, on_device, preprocessed
from milgpu.preprocessing.scaling import Scaler, SparseScaler
from milgpu.runtime import monitor
from milgpu.runtime.device import memory_budget, resolve_device, retry_with_less_memory
from milgpu.runtime.errors import InputError

SCORING = ("compute_scores", "_score_instances", "_score_bags")
SCORED_ON_HOST = 2**21  # values at a time, so that their scaled copy needs no fresh memory
BYTES_PER_VALUE = 32  # of the bags that a GPU scores at a time


def survival_loss_parameter() -> Any:
    """The declaration of `survival_loss`, for a learner that takes survival times."""
    return parameter(
        default="cox",
        allowed=one_of("cox", "hazards"),
        help='For survival: Cox\'s partial likelihood, or the log loss of discrete-time "hazards".',
    )


def intervals_parameter() -> Any:
    """The declaration of `intervals`, which goes with `survival_loss`."""
    return parameter(
        default=4, allowed=at_least(1), help="Of those hazards. Each has a like share of the training events."
    )


@with_parameters
class Learner(BagClassifier):
    """The base class for a new learner. It checks input, codes labels, scales features, and fits the cuts.

    A subclass declares its parameters under `with_parameters`, and what it can do in `capabilities`. Then it defines
    how it learns and how it scores, in one of two ways:

    - for one fit and one level at a time, `_fit`, and `_score_instances` or `_score_bags` or both;
    - for many fits and both levels at once, `fit_batch` and `compute_scores`.

    The two ways can be mixed. All these methods see scaled float64 bags on the device, and labels of 0 and 1. Fitted
    state ends in `_`, and lives on the host.

    Attributes
    ----------
    classes_ : ndarray of shape (classes,)
        `[negative, positive]`; more than two classes are sorted.
    cuts_ : dict
        What is subtracted from the method's own scores, under "bag" and "instance": a number, or an array with one for
        each class or label. Only with `threshold="auto"`. Probabilities come from the scores before the cut.
    columns_ : list
        Only where a method of two classes has more, or several labels: for each, the fitted learner that tells it from
        the rest. For a label on which all the training bags agreed, its one score.
    n_features_in_ : int
    scaler_ : Scaler
        Fills gaps, and scales the features.
    schema_ : Schema
        What was known of the training bags' features, such as their names.
    covariate_scaler_ : CovariateScaler
        Only if the training bags had covariates.
    training_bags_ : TrainingBags
        Their sizes, and a hash of each. New bags are compared with them.
    """

    scale: str | None = parameter(
        default="auto",
        allowed=one_of("auto", "auto_minmax", "standard", "minmax", "robust", None),
        help="How the features are scaled. The scaler is fitted to the training instances, and kept with the model. "
        '"auto" standardises them, but first tames heavy tails and stray values such as -9999, and leaves sparse '
        'weights alone. "auto_minmax" is "minmax" without the stray values. '
        '"robust" takes the median and the interquartile range, and clips extreme values.',
    )
    target: str | None = parameter(
        default=None,
        allowed=one_of(None, *NAMES),
        help='The kind of label: "classes", "multilabel", "regression" or "survival". None takes the kind that the '
        "bags were read with, and else classes.",
    )
    positive: Any = parameter(default=None, help="The label of the positive class, where the labels do not say.")
    device: str | torch.device = parameter(
        default="auto", help='"auto" (CUDA if there is one), "cpu", "cuda" or "cuda:N".'
    )
    threshold: str | None = threshold_parameter()
    columns_: list[Any] = field(init=False)
    scaler_: Scaler = field(init=False)
    covariate_scaler_: CovariateScaler = field(init=False)
    training_bags_: TrainingBags = field(init=False)

    capabilities: ClassVar[Capabilities] = Capabilities()

    def __init_subclass__(cls, **options: Any) -> None:
        """See that no method which a subclass has changed is passed by: stop batching it, or else refuse it."""
        super().__init_subclass__(**options)
        if cls.fit_batch is not Learner.fit_batch:
            refuse_shadowing(cls, "fit_batch", by=["_fit_batch"])
            if is_shadowed(cls, "fit_batch", by=["_fit", *SCORING]):
                cls.capabilities = replace(cls.capabilities, batched=None)
        if cls.compute_scores is not Learner.compute_scores:
            refuse_shadowing(cls, "compute_scores", by=SCORING[1:])

    # What a subclass defines

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        """Fit several models to the same bags, such as all the folds and candidates of a search.

        Parameters
        ----------
        bags : Bags
            Each task trains on some of them, and holds the others out.
        tasks : sequence of Task
            Their learners differ from this one only in the parameters that `capabilities.batched` names.

        Returns
        -------
        list of Solution
            One for each task, in their order.
        """
        raise NotImplementedError(f"{type(self).__name__} must define _fit or fit_batch")

    def compute_scores(self, bags: Bags, levels: Sequence[str]) -> dict[str, Tensor]:
        """The method's own scores of some bags, before any cut.

        Parameters
        ----------
        bags : Bags
        levels : sequence of str
            "bag", "instance" or both: the scores that are wanted.

        Returns
        -------
        dict from str to tensor
            At least those levels' scores, of shape (bags,) and (instances,).
        """
        bag_scores = self._score_bags(bags) if "bag" in levels else None
        if bag_scores is not None and "instance" not in levels:
            return {"bag": bag_scores}
        scores = {"instance": self._score_instances(bags)}
        if "bag" in levels:
            scores["bag"] = self._pooled(scores["instance"], bags) if bag_scores is None else bag_scores
        return scores

    def _fit(self, bags: Bags, y: np.ndarray, *arguments: Any, **named: Any) -> None:
        """Learn from bags and their labels' codes, of shape (bags,). By default, as a batch of one.

        Where `capabilities` asks for them, it also gets `groups`, and for bags that have weights `sample_weight`.
        """
        self._fit_as_batch(bags, y, *arguments, **named)

    def _score_instances(self, bags: Bags) -> Tensor:
        """Scores of shape (instances,). By default Eq. 2."""
        scores = self._score_bags(bags.singletons())
        if scores is None:
            raise NotImplementedError(f"{type(self).__name__} must define _score_instances or _score_bags")
        return scores

    def _score_bags(self, bags: Bags) -> Tensor | None:
        """Scores of shape (bags,). By default None, which stands for those that the instances' scores give."""
        return None

    def _pooled(self, instance_scores: Tensor, bags: Bags) -> Tensor:
        """The bags' scores from their instances': Eq. 1, or for a target other than classes its own pooling."""
        pooling = self.target_.pooling
        return bag_max(instance_scores, bags) if pooling == "max" else AGGREGATORS[pooling]()(instance_scores, bags)

    # Fitting

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        return fit_in_steps(bags, jobs, partial(fit_in_batches, cls.capabilities))

    def target_of(self, bags: Bags, labels: np.ndarray) -> Target:
        target = super().target_of(bags, labels)
        if target.has_times and getattr(self, "survival_loss", None) == "hazards":
            intervals = self.get_params(deep=False)["intervals"]
            self._rules["intervals"].check("intervals", intervals)
            return target.with_intervals(labels, intervals)
        return target

    def _check_bags(self, bags: Bags) -> None:
        """Refuse training bags that this learner cannot take."""
        if bags.schema.patch_shape and getattr(self, "encoder", None) is None:
            raise InputError(
                "bags of raw patches need a deep learner with an encoder=; for any other, make features with "
                "milgpu.data.from_images, or give each bag the shape (instances, features)"
            )
        if self.capabilities.coords:
            check_coords(bags, type(self).__name__)
        if bags.covariates is not None and not self.capabilities.covariates:
            raise InputError(
                f"{type(self).__name__} does not take covariates; leave them out, or use auto, boosted_trees, milr, "
                "summary_forest or a deep learner such as abmil"
            )

    def _fit_preprocessor(self, bags: Bags) -> tuple[Preprocessor, Bags]:
        """`Preprocessor.fit` for this learner. Every pass over the features is made here, after one upload."""
        can = self.capabilities
        staged = (bags if can.sparse else dense(bags, type(self).__name__)).staged(self._staging_device())
        device = self._working_device()
        return Preprocessor.fit(staged, self.scale, device, can.streams, can.float32, can.gaps, can.blocks)

    def _take_preprocessor(self, preprocessor: Preprocessor, bags: Bags) -> None:
        """Set the fitted attributes that come from the training bags' features."""
        self._take_features(bags)
        self.scaler_ = preprocessor.scaler
        self.training_bags_ = preprocessor.training_bags
        if preprocessor.covariate_scaler is not None:
            self.covariate_scaler_ = preprocessor.covariate_scaler

    def _fit_task(self, bags: Bags, task: Task) -> None:
        """Fit one task by itself, given its training bags alone."""
        known: dict[str, np.ndarray | None] = {}
        if task.weights is not None:
            known["sample_weight"] = task.weights
        if self.capabilities.groups:
            known["groups"] = task.groups
        with monitor.progress(type(self).__name__, 1) as advance:  # a fit that counts no steps still shows its time
            retry_with_less_memory(partial(self._fit, bags, task.y, **known))
            advance(1)

    def _fit_as_batch(self, bags: Bags, y: np.ndarray, sample_weight: Any = None, groups: Any = None) -> None:
        tasks = [Task(self, np.arange(len(bags)), sample_weight, y, groups)]
        (solution,) = checked_solutions(self.fit_batch(bags, tasks), bags, tasks)
        if solution.finish is not None:
            solution.finish()

    def _check_scores(self, bags: Bags, train: np.ndarray) -> None:
        """Warn if the fitted model gives all of `bags[train]` one score."""
        warn_if_constant(self, bags, train)

    def _working_device(self) -> torch.device:
        if self.capabilities.cpu_only and self.device == "auto":
            return torch.device("cpu")
        device = resolve_device(self.device)  # which refuses one that does not exist
        return torch.device("cpu") if self.capabilities.cpu_only else device

    # Scoring

    def _matched(self, bags: BagsLike, compare: bool = True) -> Bags:
        bags = super()._matched(bags, compare)
        shapes = (bags.schema.patch_shape, self.schema_.patch_shape)
        if all(shapes) and shapes[0] != shapes[1]:
            raise InputError(f"these patches have the shape {shapes[0]}, but the model's had {shapes[1]}")
        if bags.n_features != self.n_features_in_:
            raise InputError(f"these bags have {bags.n_features} features, but the model has {self.n_features_in_}")
        return encoded(bags, self.schema_)

    def _covariate_scaler(self) -> CovariateScaler | None:
        return getattr(self, "covariate_scaler_", None)

    def _preprocessed(self, bags: Bags) -> Bags:
        """Matched bags, as the fit saw the training bags."""
        held = bags if self._was_sparse() else on_device(bags, self._working_device())
        return preprocessed(held, self.scaler_, self._covariate_scaler(), self.capabilities.gaps)

    def _was_sparse(self) -> bool:
        """Whether the training bags stayed sparse."""
        models = getattr(self, "columns_", [self])
        return any(isinstance(getattr(model, "scaler_", None), SparseScaler) for model in models)

    def _uncut_scores(self, bags: Bags, levels: Sequence[str]) -> Scores:
        return retry_with_less_memory(partial(self._scores_in_parts, bags, levels))

    def _scores_in_parts(self, bags: Bags, levels: Sequence[str]) -> Scores:
        """Score as many whole bags at a time as the memory budget allows."""
        device = self._working_device()
        n_values = SCORED_ON_HOST if device.type == "cpu" else memory_budget(device) // BYTES_PER_VALUE
        most_rows = n_values // (bags.n_features + 2)  # a row has its index and its score too
        if bags.n_instances <= most_rows or (isinstance(bags, SparseBags) and self._was_sparse()):
            return self._scores_at_once(bags, levels)
        parts = []
        with monitor.progress("scoring", len(bags)) as advance:
            for chosen in micro_batches(np.arange(len(bags)), bags.sizes, most_rows):
                parts.append(self._scores_at_once(bags.take(chosen), levels))
                advance(len(chosen))
        return {level: np.concatenate([part[level] for part in parts]) for level in levels}

    def _scores_at_once(self, bags: Bags, levels: Sequence[str]) -> Scores:
        if not hasattr(self, "columns_"):
            return _checked_scores(self, self._preprocessed(bags), levels)
        models = [column for column in self.columns_ if not isinstance(column, float)]
        for model in models:
            model.device = self.device
        scaled = models[0]._preprocessed(bags) if models else bags  # the columns have one scaler
        n_rows = {"bag": len(bags), "instance": bags.n_instances}
        by_column = []
        for column in self.columns_:
            if isinstance(column, float):
                by_column.append({level: np.full(n_rows[level], column) for level in levels})
            else:
                by_column.append(_checked_scores(column, scaled, levels))
        return {level: np.column_stack([own[level] for own in by_column]) for level in levels}

    # Reasons

    def _parts(self, column: int) -> list[Part] | None:
        if not hasattr(self, "columns_"):
            return None
        model = self.columns_[column]
        return [] if isinstance(model, float) else [Part(1.0, model._with(device=self.device), 0)]

    def _slopes(self) -> np.ndarray | None:
        """If an instance's score is linear in the preprocessed features, the weight of each."""
        return None

    def _has_exact_shares(self) -> bool:
        return self._slopes() is not None

    def _exact_shares(self, rows: Departures) -> np.ndarray:
        """Each player's share in the scores of some preprocessed rows, of shape (rows, players)."""
        slopes = self._slopes()
        assert slopes is not None
        return rows.by_player(rows.differences * slopes[rows.features])


def _checked_scores(model: Learner, bags: Bags, levels: Sequence[str]) -> Scores:
    """A model's `compute_scores`, on the host. Scores of the wrong shape raise an `InputError`."""
    scores = model.compute_scores(bags, levels)
    for level in levels:
        n_rows = len(bags) if level == "bag" else bags.n_instances
        if getattr(scores.get(level), "shape", None) != (n_rows,):
            found = f"the shape {tuple(np.shape(scores[level]))}" if level in scores else "none"
            raise InputError(f"{type(model).__name__} must give {level} scores of shape ({n_rows},), but gave {found}")
    return {level: torch.as_tensor(scores[level]).detach().double().cpu().numpy() for level in levels}


def refuse_shadowing(kind: type, method: str, by: Sequence[str], remedy: str = "") -> None:
    """Raise `TypeError` if a class defines one of the methods `by`, which the `method` that it inherits never calls."""
    if is_shadowed(kind, method, by):
        raise TypeError(f"the parent of {kind.__name__} never calls {' or '.join(by)}; define {remedy or method}")
