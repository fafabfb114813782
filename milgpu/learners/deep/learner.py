"""What the deep learners share: the way from a job to a trained network and its scores."""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import field, replace
from functools import partial
from itertools import chain, groupby
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.utils.metaestimators import available_if
from torch import Tensor, nn

from milgpu.core.bags import Bags, BagsLike
from milgpu.core.lazy import LazyBags
from milgpu.core.rules import BOOLEAN, CLASS_WEIGHT, NOT_NEGATIVE, POSITIVE, SEED, SHARE, Rule, at_least, one_of
from milgpu.core.spaces import Range
from milgpu.core.splits import hold_out
from milgpu.core.targets import KINDS
from milgpu.fitting.cuts import LEVELS, Scores
from milgpu.fitting.stacks import fit_in_stacks
from milgpu.fitting.steps import fit_in_steps
from milgpu.learners.base import Capabilities, Fit, Job, Learner, Task, parameter, with_parameters
from milgpu.learners.base.classifier import BagClassifier
from milgpu.learners.base.learner import SCORING, intervals_parameter, refuse_shadowing, survival_loss_parameter
from milgpu.learners.deep import going_on, settings
from milgpu.learners.deep.going_on import Pretrained
from milgpu.learners.deep.parts import MODULE, made, probe, with_arguments
from milgpu.learners.deep.settings import FUNCTION
from milgpu.nn import AverageNetwork, MILNetwork, MLPEncoder
from milgpu.nn.scorers import CovariateEncoder, PatchEncoder
from milgpu.preprocessing.drift import seen_bags
from milgpu.preprocessing.preprocessor import Preprocessor, dense, preprocessed
from milgpu.runtime import processes
from milgpu.runtime.caller import isolated
from milgpu.runtime.device import has_fast_bfloat16, resolve_device
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.randomness import Stream, seed_of
from milgpu.solvers.novelty import guess_instances
from milgpu.storage.checkpoints import Store
from milgpu.storage.fingerprint import fingerprint
from milgpu.training.feed import Feed
from milgpu.training.first_steps import train_on_guesses
from milgpu.training.fit import HOST_ROWS
from milgpu.training.inference import embed, score
from milgpu.training.pieces import fewest_rows, limit_rows
from milgpu.training.recipe import OPTIMIZERS, SCHEDULES, Recipe
from milgpu.training.trainer import TRAINING_LOSS, VALIDATION_LOSS, Callback, Outcome, Trainer

HOST = torch.device("cpu")
HOST_INSTANCES = 4096  # in a micro-batch
DEVICE_INSTANCES = 131_072
AUTO_SHARE = 0.15  # of validation bags
WIDTHS = Rule(
    "a list of layer widths",
    lambda value: isinstance(value, list | tuple) and all(at_least(1).holds(width) for width in value),
)
BACK_END = Rule("the name of a back end", lambda name: name in torch.compiler.list_backends(()))
FEATURES_OF_USUAL = 256  # a micro-batch of patches has as many values as a usual one with this many features
MOST_SEARCHED = 2**26  # values, among which the novel instances are looked for
HOST_ACTIVATIONS = 2**27  # bytes, that a user's encoder may fill at a time
SHARE_OF_CARD = 8  # and on a GPU, such a part of all its memory. What is free must not decide the model.
WIDE = 128  # features, from which the products are most of a step on the CPU
FEWEST_IN_PIECE = 4  # instances, so that no piece is too small for batch normalisation
TRAINING_ONLY = ("optimizer", "schedule", "monitor", "augment")  # whose functions a prediction does not need
EARLIER_FEWEST = 300  # bags in all, from which release 0.1.0 set some aside


class _KeptNetwork(NamedTuple):
    network: MILNetwork
    state: list[int]  # ids and checksums of what it was built from
    sources: list[Any]  # held, so that no other object can take their ids


@with_parameters
class DeepLearner(Learner):
    """A network over instance embeddings, for any target. A subclass defines `build_network`.

    Bags stay where they are, unscaled, until a micro-batch of them is needed. With more than two classes, scores have
    a column for each: its log odds against the rest. Covariates follow each instance's embedding, so they join the
    bag's as it is pooled.

    Attributes
    ----------
    weights_ : dict from str to ndarray
        The network's state; `network()` gives the module.
    history_ : ndarray of shape (epochs run, 2)
        The training and the validation loss. With several `members`, of shape (members, most epochs run, 2), and NaN
        after a member has stopped.
    best_epoch_ : int
        The epoch whose weights were kept, from 0. With several `members`, an array of shape (members,).
    curves_ : dict from str to ndarray of shape (epochs run,)
        Every named value of the history, as `Trainer.history` lists them; with a leading axis as in `history_`.
    inherited_ : dict
        Only with `init_from`: the parameters, such as `hidden`, whose values came from that model.
    """

    epochs: int = parameter(default=30, allowed=at_least(1), help="The most passes over the training bags.")
    batch_size: int = parameter(default=8, allowed=at_least(1), help="The number of bags in a step of the optimizer.")
    lr: float = parameter(
        default=5e-4, allowed=POSITIVE, search=Range(1e-4, 3e-3, log=True), help="The learning rate, at its highest."
    )
    weight_decay: float = parameter(
        default=1e-4,
        allowed=NOT_NEGATIVE,
        search=Range(1e-5, 1e-2, log=True),
        help="On all weights. Under Adam it is an L2 penalty. AdamW shrinks them by `lr * weight_decay` in each step.",
    )
    optimizer: str | Callable[..., torch.optim.Optimizer] = parameter(
        default="adam",
        allowed=one_of(*OPTIMIZERS) | FUNCTION,
        help="A function, such as `torch.optim.SGD`, is called as `optimizer(parameters, lr=, weight_decay=)`.",
    )
    schedule: str | Callable[[float], float] | None = parameter(
        default=None,
        allowed=one_of(None, *SCHEDULES) | FUNCTION,
        help='How the learning rate changes from step to step, after any warm-up. "cosine" and "linear" fall to zero '
        "by the last epoch. A function takes the share of those steps that are done, and gives a factor on `lr`.",
    )
    warmup: float = parameter(
        default=0,
        allowed=NOT_NEGATIVE,
        help="The number of epochs over which the learning rate rises evenly to `lr`. A number below 1 is a share of "
        "all the epochs.",
    )
    clip: float | None = parameter(
        default=None,
        allowed=POSITIVE | one_of(None),
        help="A step's gradient is scaled down to this norm, which is taken over all the weights.",
    )
    augment: str | Mapping[str, float] | Callable[[Tensor], Tensor] | None = parameter(
        default=None,
        allowed=settings.AUGMENTATION | FUNCTION,
        help='Changes the scaled training instances anew in each epoch. "noise" adds normal noise, and "mask" sets '
        "values to zero; by name, each has a strength of 0.1. A function gets one bag's instances as a tensor, in the "
        "shape that the encoder takes, and returns such a tensor.",
    )
    hidden: Sequence[int] = parameter(
        default=(256, 128), allowed=WIDTHS, help="The ReLU layers of the encoder, which embeds each instance."
    )
    dropout: float = parameter(
        default=0.5, allowed=SHARE, search=[0.0, 0.25, 0.5], help="The dropout rate after each of those layers."
    )
    encoder: nn.Module | Callable[[int], nn.Module] | None = parameter(
        default=None,
        allowed=one_of(None) | MODULE,
        help="Takes the place of those layers: a module from (instances, features) to (instances, width), which is "
        "copied with its weights, or a function of the number of features that makes one.",
    )
    max_instances: int | None = parameter(
        default=None,
        allowed=at_least(1) | one_of(None),
        help="A batch is cut into micro-batches of at most this many instances, whose gradients are summed. A larger "
        "bag is pooled whole, but goes through an `encoder` or a `scorer` of yours in pieces. None is "
        f"{HOST_INSTANCES:,} on the CPU and {DEVICE_INSTANCES:,} elsewhere, and for those pieces as many as fit.",
    )
    sample: int | None = parameter(
        default=None,
        allowed=at_least(1) | one_of(None),
        help="Train on this many random instances of each larger bag, drawn anew in every epoch. Validation and "
        "prediction take all.",
    )
    validation: float | str = parameter(
        default="auto",
        allowed=SHARE | one_of("auto"),
        help="The share of the training bags that is set aside to stop early and keep the best epoch. With 0, all bags "
        f'train for all epochs. "auto" is {AUTO_SHARE} if every class has 500 bags, or survival labels have 50 '
        "events, or there is a `monitor`; and else 0, since the validation loss would be mostly noise.",
    )
    patience: int = parameter(
        default=10, allowed=at_least(1), help="Training stops after this many epochs without a better one."
    )
    monitor: str | Callable[[np.ndarray, np.ndarray], float] = parameter(
        default="loss",
        allowed=one_of("loss") | settings.METRIC_NAME | FUNCTION,
        help='What decides the best epoch, on the validation bags: their loss, a metric such as "bag_auc", or a '
        "function of their labels' codes and their scores, which is higher for a better model. The loss breaks ties.",
    )
    callbacks: Sequence[Callback] = parameter(
        default=(),
        allowed=settings.CALLBACKS,
        help="They watch or steer the training. Each network gets copies of them, and `callbacks_` has the model's.",
    )
    init_from: Any = parameter(
        default=None,
        allowed=going_on.SOURCE,
        help="A model to go on from. The new network starts with its weights, and keeps its scaling and the widths of "
        "its layers. For other classes or another target, the last layer is new.",
    )
    freeze: bool | str | Sequence[str] | None = parameter(
        default=None,
        allowed=going_on.PARTS,
        help='The parts that do not learn, by their names in the network: "encoder", "encoder.0", "attention" and so '
        "on. True is the encoder.",
    )
    class_weight: dict[Any, float] | str | None = parameter(
        default=None, allowed=CLASS_WEIGHT, help='The weight of each class in the loss. "balanced" evens them out.'
    )
    precision: str = parameter(
        default="auto",
        allowed=one_of("auto", "float32", "float64", "mixed"),
        help='"mixed" trains in bfloat16 where it is safe. "auto" is "mixed" on a GPU that is fast at it, and else '
        '"float32"; but on the CPU it takes two shortcuts on large bags: products in bfloat16 where the CPU has those, '
        'and for `ABMIL` a sampled gradient. "float32" takes neither. Prediction is never mixed.',
    )
    compile: bool | str = parameter(
        default=False,
        allowed=BOOLEAN | BACK_END,
        help="Whether to train under `torch.compile`, or with which back end.",
    )
    members: int = parameter(
        default=1,
        allowed=at_least(1),
        help="The number of networks whose logits are averaged. Each has its own first weights, validation bags, "
        "batches and dropout.",
    )
    random_state: int | None = parameter(
        default=0, allowed=SEED, help="Draws the first weights, the validation bags, the batches and dropout."
    )
    survival_loss: str = survival_loss_parameter()
    intervals: int = intervals_parameter()
    best_epoch_: int | np.ndarray = field(init=False)
    _kept: _KeptNetwork | None = field(default=None, init=False)
    _callbacks: list[Any] | None = field(default=None, init=False)

    capabilities = Capabilities(targets=KINDS, weights=True, covariates=True, log_odds=True, streams=True)

    def __init_subclass__(cls, **options: Any) -> None:
        """A network always streams its bags, and trains and scores in no other way."""
        super().__init_subclass__(**options)
        cls.capabilities = replace(cls.capabilities, streams=True, log_odds=True)
        refuse_shadowing(cls, "_trainers", by=["_fit", "fit_batch", *SCORING], remedy="build_network")

    def __setattr__(self, name: str, value: Any) -> None:
        is_model = name == "init_from" and isinstance(value, BagClassifier)
        super().__setattr__(name, Pretrained(value) if is_model else value)

    @property
    def callbacks_(self) -> list[Any]:
        """The network's copies of the `callbacks`, as training left them; with several `members`, a list for each."""
        if self._callbacks is None:
            raise AttributeError("callbacks_: this model was not fitted in this process")
        return self._callbacks

    def build_network(self, encoder: nn.Module, width: int, outputs: int) -> MILNetwork:
        """A new network around a new encoder.

        Parameters
        ----------
        encoder : torch module
            From scaled instances to their embeddings. It has the learner's `hidden` layers, or its `encoder`.
        width : int
            Of the embeddings, with any covariates.
        outputs : int
            The number of logits that a bag must get. With 1, their shape is (bags,).

        Returns
        -------
        MILNetwork
        """
        raise NotImplementedError(f"{type(self).__name__} must define build_network")

    def _build(self, outputs: int) -> MILNetwork:
        """A whole new network. A learner that makes its own encoder defines this in place of `build_network`."""
        return self.build_network(*self._encoder(), outputs)

    def _start(self, network: MILNetwork, sizes: np.ndarray) -> None:
        """Adjust a new network to the sizes of its training bags."""

    def _shift(self, network: MILNetwork, logits: torch.Tensor) -> None:
        """Raise a new network's logits by about these, of shape (outputs,)."""
        network.shift(logits)

    def _examples(self, bags: Bags) -> np.ndarray:
        """How much each bag counts in the loss, of shape (bags,)."""
        return np.ones(len(bags))

    @classmethod
    def _fit_jobs(cls, bags: Bags, jobs: Iterable[Job]) -> Iterator[Fit]:
        for _, alike in groupby(jobs, lambda job: job.learner.init_from):
            first = next(alike)
            yield from fit_in_steps(first.learner._in_layout_of_source(bags), chain([first], alike), fit_in_stacks)  # noqa: B031

    def _check_params(self) -> None:
        super()._check_params()
        settings.check_callbacks(self.callbacks)

    def _source(self) -> Any:
        """The fitted learner that `init_from` names, or None."""
        return None if self.init_from is None else going_on.source_of(self)._with(device=self.device)

    def _in_layout_of_source(self, bags: Bags) -> Bags:
        """Training bags with the features of `init_from`, as that model would read them to predict."""
        source = self._source()
        try:
            return bags if source is None else source._matched(bags)
        except InputError as error:
            raise InputError(f"init_from does not fit the data: {error}") from error

    def _refuse_seen(self, bags: Bags, held_out: np.ndarray) -> None:
        if self.init_from is None or bags.schema.allow_overlap:
            return
        seen = np.intersect1d(np.flatnonzero(seen_bags(self._source(), self._in_layout_of_source(bags))), held_out)
        if len(seen):
            raise InputError(
                f"init_from was trained on {len(seen)} of the bags that would be held out ({listed(bags.ids[seen])}), "
                "so the figures would be too good; leave those out, measure on a separate test set, or give "
                "allow_overlap"
            )

    def _take_preprocessor(self, preprocessor: Preprocessor, bags: Bags) -> None:
        """The weights of `init_from` mean nothing under another scaling. And its bags count as seen."""
        if (source := self._source()) is not None:
            covariate_scaler = source._covariate_scaler()
            if (covariate_scaler is None) != (preprocessor.covariate_scaler is None):
                raise InputError("init_from and these bags must both have covariates, or neither")
            seen = preprocessor.training_bags.after(getattr(source, "training_bags_", None))
            preprocessor = Preprocessor(source.scaler_.for_bags(bags), covariate_scaler, seen)
            self.inherited_ = going_on.inherited_shape(self, source)
        super()._take_preprocessor(preprocessor, bags)

    def _resolved_parameters(self) -> dict[str, Any]:
        """`init_from` stands for that model's numbers, whatever its file is called, until training has ended."""
        source = None if hasattr(self, "weights_") else self._source()
        return {} if source is None else {"init_from": [source.weights_, source.scaler_.shift, source.scaler_.scale]}

    def _stored_as(self) -> Self:
        """A model file has only a note of the code and the models that served in training alone."""
        given = {name: getattr(self, name) for name in TRAINING_ONLY}
        notes: dict[str, Any] = {name: "a function, which was not stored" for name in given if callable(given[name])}
        if self.callbacks and not isinstance(self.callbacks, str):
            notes["callbacks"] = f"{listed(type(own).__name__ for own in self.callbacks)}, which were not stored"
        if not isinstance(self.init_from, str | None):
            is_model = isinstance(self.init_from, Pretrained)
            notes["init_from"] = going_on.NOT_STORED if is_model else os.fspath(self.init_from)
        return self._with(**notes) if notes else self

    def _cut_folds(self, sizes: np.ndarray) -> tuple[int, int]:
        """Half of the bags, since a network's cuts should cost less than the network."""
        return 2, 1

    def _for_inner_fold(self, bags: Bags, job: Job) -> Self:
        """The fold stops early if the model does, so that it is trained alike, and costs less."""
        target = self.target_of(bags, job.labels)
        stops_early = job.validation is not None or target.suffices_to_validate(target.encode(job.labels))
        return self._with(validation=AUTO_SHARE) if isinstance(self.validation, str) and stops_early else self

    def set_params(self, **params: Any) -> Self:
        """Set parameters, as in scikit-learn. `aggregator__r` is the argument `r` of the `aggregator`, and so on."""
        arguments: dict[str, dict[str, Any]] = {}
        for key in [key for key in params if "__" in key]:
            part, _, name = key.partition("__")
            if part in self.get_params(deep=False):
                arguments.setdefault(part, {})[name] = params.pop(key)
        super().set_params(**params)
        for part, changes in arguments.items():
            self._set_arguments(part, changes)
        return self

    def _set_arguments(self, part: str, changes: dict[str, Any]) -> None:
        setattr(self, part, with_arguments(getattr(self, part), changes, part))

    def network(self) -> MILNetwork:
        """A copy of the fitted network, in evaluation mode, on the device.

        It takes features scaled by `scaler_`, and after them any covariates, scaled by `covariate_scaler_`.
        """
        self._check_fitted()
        members = [self._new_network(0) for _ in range(self.members)]
        network = members[0] if self.members == 1 else AverageNetwork(members)
        network.learner_target = self.target_
        try:
            network.load_state_dict({key: torch.tensor(value) for key, value in self.weights_.items()})
        except RuntimeError as error:
            reason = " ".join(str(error).split())
            raise InputError(f"the fitted weights do not fit the network that the parameters give: {reason}") from error
        return network.to(resolve_device(self.device)).eval()

    @available_if(lambda self: self.capabilities.attention)
    def attention(self, bags: BagsLike) -> np.ndarray:
        """How much each instance counts in its bag. For which class it counts, `instance_scores` says.

        Parameters
        ----------
        bags : Bags, or a list of arrays of shape (size, features)

        Returns
        -------
        ndarray of shape (instances,), or (instances, classes) for a network with one branch for each class
        """
        scores = self._scores(bags, LEVELS)
        if "attention" not in scores:
            raise InputError(f"{type(self).__name__} declares attention, but its network's explain gives none")
        return scores["attention"]

    def embed(self, bags: BagsLike) -> np.ndarray:
        """What the network makes of each bag before its last layer, to plot, to cluster or to feed another model.

        Parameters
        ----------
        bags : Bags, or a list of arrays of shape (size, features)

        Returns
        -------
        ndarray of shape (bags, width)
            Several branches of attention, and several `members`, stand side by side.
        """
        return self._embeddings(bags, "bag")

    def embed_instances(self, bags: BagsLike) -> np.ndarray:
        """The encoder's output for each instance, with any covariates after it.

        Parameters
        ----------
        bags : Bags, or a list of arrays of shape (size, features)

        Returns
        -------
        ndarray of shape (instances, width)
            Flat, in the order of the rows.
        """
        return self._embeddings(bags, "instance")

    @isolated()
    def _embeddings(self, bags: BagsLike, level: str) -> np.ndarray:
        matched = self._matched(bags)
        return embed(self._kept_network(), self._feed(matched), level)

    def _uncut_scores(self, bags: Bags, levels: Sequence[str]) -> Scores:
        bags_only = "instance" not in levels
        return score(self._kept_network(), self._feed(bags), self.target_, bags_only)

    def _kept_network(self) -> MILNetwork:
        """The network that predicts. It is built again only when a parameter, a part or a weight has changed."""
        sources = list(self.get_params(deep=False).values())
        for part in [part for part in sources if isinstance(part, nn.Module)]:
            sources += vars(part).values()
        checksums = [zlib.crc32(np.ascontiguousarray(weight).data) for weight in self.weights_.values()]
        state = [*map(id, sources), *checksums]
        if self._kept is None or self._kept.state != state:
            self._kept = _KeptNetwork(self.network(), state, sources)
        return self._kept.network

    def _check_scores(self, bags: Bags, train: np.ndarray) -> None:
        """A model that is never used leaves nothing on the device."""
        super()._check_scores(bags, train)
        self._kept = None

    def _forget(self) -> None:
        super()._forget()
        self._kept = None
        self._callbacks = None

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the weights once, and nothing on a device."""
        return {name: value for name, value in super().__getstate__().items() if name not in ("_kept", "_callbacks")}

    def _trainers(self, bags: Bags, task: Task, store: Store | None) -> Iterator[Trainer]:
        """The trainer of each member, for a task's training bags. The first is that of `members=1`."""
        first_seed = self.random_state
        if first_seed is None:
            first_seed = int.from_bytes(processes.from_first(np.random.default_rng().bytes(4)))
        feed = self._feed(bags, reused=True)
        source = self._source()
        for member in range(self.members):
            seed = seed_of(first_seed, member) if member else first_seed
            aside = self._set_aside(task, seed)
            name = None
            if store:
                name_for = partial(_checkpoint_name, store, self, bags, task, member)
                is_auto = self.validation == "auto" and task.validation is None and self.target_.has_classes
                if is_auto and len(bags) >= EARLIER_FEWEST:
                    # A fit that release 0.1.0 began goes on with the validation bags that it had.
                    strata = self.target_.strata(task.y)
                    earlier = hold_out(strata, AUTO_SHARE, task.groups, np.random.default_rng(seed))
                    aside = earlier if store.holds(name_for(earlier)) else aside
                name = name_for(aside)
            section = f"{task.name}/member_{member}".lstrip("/") if self.members > 1 else task.name
            network, codes, weights, recipe = self._setup(feed, task.y, seed, task.weights)
            feed.max_instances = int(min(feed.max_instances, fewest_rows(network)))
            going_on.freeze(network, self.freeze)
            if source is None:
                self._start_from_novel(network, feed.bags, task.y, np.flatnonzero(~aside), seed)
            else:
                self._start_from(source, network, member)
            metrics = settings.validation_metrics(self, task, aside)
            yield Trainer(
                network, feed, codes, weights, recipe, aside, name, section, self.callbacks, metrics, self._feed_for
            )

    def _feed_for(self, bags: Bags) -> Feed:
        """The feed of any bags, while the model is still in training."""
        return self._feed(self._matched(bags, compare=False))

    def _start_from(self, source: Any, network: MILNetwork, member: int) -> None:
        """Give a new network the weights of a fitted learner's; of several members, those of each in turn."""
        theirs = source._with(device="cpu").network()
        theirs = theirs.members[member % source.members] if source.members > 1 else theirs
        fresh: dict[str, bool] = {}
        has_fixed_outputs = isinstance(getattr(self, "scorer", None), nn.Module)
        if not going_on.is_same_question(self.target_, source.target_) and not has_fixed_outputs:
            with Stream(0).redirected():
                fresh = going_on.output_weights(self._shaped()._build)
        going_on.take_weights(network, theirs, fresh)

    def _shaped(self) -> Self:
        """This learner with the parameters that shape its network, some of which may have come from `init_from`."""
        return self._with(**self.inherited_) if getattr(self, "inherited_", None) else self

    def _start_from_novel(self, network: MILNetwork, bags: Bags, y: np.ndarray, train: np.ndarray, seed: int) -> None:
        """Where large positive bags have instances unlike any in the negative ones, teach a new network those first.

        A module of the user's starts as it was given. Very large bags, or those on disk, are not worth another pass.
        """
        has_modules = self.encoder is not None or not isinstance(getattr(self, "scorer", ""), str)
        is_large = isinstance(bags, LazyBags) or bags.n_instances * bags.n_features > MOST_SEARCHED
        if has_modules or is_large or not self.target_.has_classes or self.target_.n_outputs > 1:
            return
        scaled = self.scaler_.for_training().on(bags.device, torch.float64)
        if guesses := guess_instances(bags, y, train, scaled):
            instances = bags.singletons()[guesses.rows].to(HOST)
            instances = preprocessed(instances, self.scaler_, self._covariate_scaler()).to(dtype=self._dtype())
            with Stream(seed).redirected():
                train_on_guesses(network, instances, guesses.is_novel, seed)

    def _keep(self, outcomes: list[Outcome]) -> None:
        """Set the fitted attributes from the outcome of each member."""
        names = dict.fromkeys(name for outcome in outcomes for values in outcome.history for name in values)
        shape = (len(outcomes), max(len(outcome.history) for outcome in outcomes))
        curves = {name: np.full(shape, np.nan) for name in (TRAINING_LOSS, VALIDATION_LOSS, *names)}
        for member, outcome in enumerate(outcomes):
            for epoch, values in enumerate(outcome.history):
                for name, value in values.items():
                    curves[name][member, epoch] = value
        if len(outcomes) == 1:
            self.weights_, _, self.best_epoch_, self._callbacks = outcomes[0]
            self.curves_ = {name: values[0] for name, values in curves.items()}
        else:
            self.weights_ = {}
            for member, outcome in enumerate(outcomes):
                self.weights_ |= {f"members.{member}.{key}": value for key, value in outcome.weights.items()}
            self.best_epoch_ = np.array([outcome.best_epoch for outcome in outcomes])
            self._callbacks = [outcome.callbacks for outcome in outcomes]
            self.curves_ = curves
        self.history_ = np.stack([self.curves_[TRAINING_LOSS], self.curves_[VALIDATION_LOSS]], -1)

    def _set_aside(self, task: Task, seed: int) -> np.ndarray:
        """The mask of the validation bags."""
        y = task.y
        strata = self.target_.strata(y)
        if task.validation is not None and self.validation:
            mask = task.validation
            needed = strata if self.target_.needs_every_stratum else np.zeros(len(y))
            if mask.dtype != bool or mask.shape != strata.shape or set(needed[~mask]) != set(needed):
                raise InputError(
                    f"validation must be a mask of the {len(y)} bags that leaves every class a training bag"
                )
            return mask
        auto_share = AUTO_SHARE if self.monitor != "loss" or self.target_.suffices_to_validate(y) else 0.0
        share = auto_share if isinstance(self.validation, str) else self.validation
        return hold_out(strata, share, task.groups, np.random.default_rng(seed)) if share else np.zeros(len(y), bool)

    def _setup(
        self, feed: Feed, y: np.ndarray, seed: int, sample_weight: np.ndarray | None
    ) -> tuple[MILNetwork, np.ndarray, np.ndarray, Recipe]:
        """A new network, the labels' codes, the bags' weights in the loss, and the settings of its training."""
        bags = feed.bags
        counts = self._examples(bags)
        if sample_weight is not None:
            counts = counts * sample_weight
        codes, factors = self.target_.for_loss(y, self.class_weight, counts)
        weights = factors * counts
        recipe = Recipe(
            epochs=self.epochs,
            batch_size=self.batch_size,
            lr=self.lr,
            weight_decay=self.weight_decay,
            patience=self.patience,
            mixed=self.precision == "mixed" or (self.precision == "auto" and has_fast_bfloat16(feed.device)),
            shortcuts=self._takes_shortcuts(feed),
            compile=self.compile,
            seed=seed,
            sample=self.sample,
            optimizer=self.optimizer,
            schedule=self.schedule or "constant",
            warmup=self.warmup * self.epochs if self.warmup < 1 else self.warmup,
            clip=self.clip,
            augment=settings.as_augmentation(self.augment),
        )
        network = self._new_network(seed)
        self._shaped()._start(network, bags.sizes.clip(0, self.sample))
        for module in network.modules():
            if isinstance(module, CovariateEncoder):
                module.mute(network)
        first_logits = self.target_.first_logits(y, weights)
        if first_logits.any():
            self._shift(network, torch.tensor(first_logits, dtype=self._dtype()))
        return network, codes, weights / weights.mean(), recipe

    def _takes_shortcuts(self, feed: Feed) -> bool:
        """`Recipe.shortcuts`. Smaller work than this would gain nothing by them."""
        rows = feed.bags.sizes.clip(0, self.sample).mean() * min(self.batch_size, len(feed.bags))
        is_large = bool(rows > HOST_ROWS) and feed.bags.n_features >= WIDE
        return is_large and feed.device == HOST and self.precision in ("auto", "mixed") and not self.compile

    def _new_network(self, seed: int) -> MILNetwork:
        with Stream(seed).redirected():
            network = self._shaped()._build(self.target_.n_outputs).to(self._dtype())
        network.learner_target = self.target_
        return network

    def _encoder(self) -> tuple[nn.Module, int]:
        """A new encoder, and the width of its embeddings, the covariates included."""
        return self._passing_covariates(*self._feature_encoder())

    def _passing_covariates(self, encoder: nn.Module, width: int) -> tuple[nn.Module, int]:
        scaler = self._covariate_scaler()
        if scaler is None:
            return encoder, width
        return CovariateEncoder(encoder, width, scaler.width), width + scaler.width

    def _feature_encoder(self) -> tuple[nn.Module, int]:
        if self.encoder is None:
            width = self.hidden[-1] if self.hidden else self.n_features_in_
            return MLPEncoder(self.n_features_in_, self.hidden, self.dropout), width
        patch_shape = self.schema_.patch_shape
        if patch_shape:
            encoder: nn.Module = PatchEncoder(made(self.encoder, patch_shape[2]), patch_shape)
        else:
            encoder = made(self.encoder, self.n_features_in_)
        shape = self._probe(encoder, self.n_features_in_, "encoder")
        if len(shape) != 1:
            raise InputError(f"the encoder must give (instances, width); it gave an instance the shape {shape}")
        return encoder, shape[0]

    def _probe(self, module: nn.Module, width: int, name: str) -> tuple[int, ...]:
        """The shape of one instance's output from a user's module, which is told how many it may take at a time."""
        shape, n_bytes = probe(module, width, name)
        device = resolve_device(self.device)
        room = HOST_ACTIVATIONS
        if device.type == "cuda":
            room = torch.cuda.get_device_properties(device).total_memory // SHARE_OF_CARD
        limit_rows(module, self.max_instances or max(FEWEST_IN_PIECE, room // n_bytes))
        return shape

    def _dtype(self) -> torch.dtype:
        return torch.float64 if self.precision == "float64" else torch.float32

    def _budget(self) -> int:
        usual = HOST_INSTANCES if resolve_device(self.device) == HOST else DEVICE_INSTANCES
        if self.schema_.patch_shape:  # a convolution holds many values for each pixel
            usual = max(1, usual * FEATURES_OF_USUAL // max(self.n_features_in_, FEATURES_OF_USUAL))
        return self.max_instances or usual

    def _feed(self, bags: Bags, reused: bool = False) -> Feed:
        device = resolve_device(self.device)
        bags = dense(bags, type(self).__name__)
        features = self.scaler_.for_training() if reused else self.scaler_.for_bags(bags)
        scaling = partial(features.on, device, self._dtype())
        scaler = self._covariate_scaler()
        covariates = None if scaler is None else scaler(bags).to(device, self._dtype())
        return Feed(bags, device, self._budget(), scaling(), reused, scaling(overwrite=True), covariates)


def _checkpoint_name(store: Store, learner: DeepLearner, bags: Bags, task: Task, member: int, aside: np.ndarray) -> str:
    """The name of a member's checkpoint. One that release 0.1.0 wrote for the same fit is given this name."""
    name = f"fit-{fingerprint(learner, bags, task.y, aside, weights=task.weights)}"
    if member:
        return f"{name}-{member}"
    store.adopt(f"fit-{fingerprint(learner, bags, task.y, aside, weights=task.weights, coarse=True)}", name)
    return name
