"""What the deep learners share: the way from a job to a trained network and its scores."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import field, replace
from functools import partial
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from sklearn.utils.metaestimators import available_if
from torch import nn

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
from milgpu.learners.base.learner import SCORING, intervals_parameter, refuse_shadowing, survival_loss_parameter
from milgpu.learners.deep.parts import MODULE, made, probe, with_arguments
from milgpu.nn import AverageNetwork, MILNetwork, MLPEncoder
from milgpu.nn.scorers import CovariateEncoder, PatchEncoder
from milgpu.preprocessing.preprocessor import dense, preprocessed
from milgpu.runtime import processes
from milgpu.runtime.caller import isolated
from milgpu.runtime.device import has_fast_bfloat16, resolve_device
from milgpu.runtime.errors import InputError
from milgpu.runtime.randomness import Stream, seed_of
from milgpu.solvers.novelty import guess_instances
from milgpu.storage.checkpoints import Store
from milgpu.storage.fingerprint import fingerprint
from milgpu.training.feed import Feed
from milgpu.training.first_steps import train_on_guesses
from milgpu.training.inference import embed, score
from milgpu.training.trainer import Outcome, Recipe, Trainer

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
    """

    epochs: int = parameter(default=30, allowed=at_least(1), help="The most passes over the training bags.")
    batch_size: int = parameter(default=8, allowed=at_least(1), help="The number of bags in a step of Adam.")
    lr: float = parameter(
        default=5e-4, allowed=POSITIVE, search=Range(1e-4, 3e-3, log=True), help="The learning rate of Adam."
    )
    weight_decay: float = parameter(
        default=1e-4, allowed=NOT_NEGATIVE, search=Range(1e-5, 1e-2, log=True), help="The L2 penalty on all weights."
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
        help="A batch is cut into micro-batches of at most this many instances, whose gradients are summed. A bag is "
        f"never cut. None is {HOST_INSTANCES:,} on the CPU and {DEVICE_INSTANCES:,} elsewhere.",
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
        "events, and else 0, since the validation loss would be mostly noise.",
    )
    patience: int = parameter(
        default=10, allowed=at_least(1), help="Training stops after this many epochs without a lower validation loss."
    )
    class_weight: dict[Any, float] | str | None = parameter(
        default=None, allowed=CLASS_WEIGHT, help='The weight of each class in the loss. "balanced" evens them out.'
    )
    precision: str = parameter(
        default="auto",
        allowed=one_of("auto", "float32", "float64", "mixed"),
        help='"mixed" trains in bfloat16 where it is safe. "auto" is "mixed" on a GPU that is fast at it, and else '
        '"float32". Prediction is never mixed.',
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

    capabilities = Capabilities(targets=KINDS, weights=True, covariates=True, log_odds=True, streams=True)

    def __init_subclass__(cls, **options: Any) -> None:
        """A network always streams its bags, and trains and scores in no other way."""
        super().__init_subclass__(**options)
        cls.capabilities = replace(cls.capabilities, streams=True, log_odds=True)
        refuse_shadowing(cls, "_trainers", by=["_fit", "fit_batch", *SCORING], remedy="build_network")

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
        return fit_in_steps(bags, jobs, fit_in_stacks)

    def _cut_folds(self, sizes: np.ndarray) -> tuple[int, int]:
        """Half of the bags, since a network's cuts should cost less than the network."""
        return 2, 1

    def _for_inner_fold(self, bags: Bags, job: Job) -> Self:
        """The fold stops early if the model does, so that it is trained alike, and costs less."""
        target = self.target_of(bags, job.labels)
        stops_early = job.validation is not None or target.suffices_to_validate(target.encode(job.labels))
        return self._with(validation=AUTO_SHARE) if self.validation == "auto" and stops_early else self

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

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the weights once, and nothing on a device."""
        return {name: value for name, value in super().__getstate__().items() if name != "_kept"}

    def _trainers(self, bags: Bags, task: Task, store: Store | None) -> Iterator[Trainer]:
        """The trainer of each member, for a task's training bags. The first is that of `members=1`."""
        first_seed = self.random_state
        if first_seed is None:
            first_seed = int.from_bytes(processes.from_first(np.random.default_rng().bytes(4)))
        feed = self._feed(bags, reused=True)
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
            self._start_from_novel(network, feed.bags, task.y, np.flatnonzero(~aside), seed)
            yield Trainer(network, feed, codes, weights, recipe, aside, name, section)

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
        if len(outcomes) == 1:
            self.weights_, self.history_, self.best_epoch_ = outcomes[0]
            return
        self.weights_ = {}
        self.history_ = np.full((len(outcomes), max(len(outcome.history) for outcome in outcomes), 2), np.nan)
        self.best_epoch_ = np.array([outcome.best_epoch for outcome in outcomes])
        for member, (weights, history, _) in enumerate(outcomes):
            self.weights_ |= {f"members.{member}.{key}": value for key, value in weights.items()}
            self.history_[member, : len(history)] = history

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
        auto_share = AUTO_SHARE if self.target_.suffices_to_validate(y) else 0.0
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
            compile=self.compile,
            seed=seed,
            sample=self.sample,
        )
        network = self._new_network(seed)
        self._start(network, bags.sizes.clip(0, self.sample))
        for module in network.modules():
            if isinstance(module, CovariateEncoder):
                module.mute(network)
        first_logits = self.target_.first_logits(y, weights)
        if first_logits.any():
            self._shift(network, torch.tensor(first_logits, dtype=self._dtype()))
        return network, codes, weights / weights.mean(), recipe

    def _new_network(self, seed: int) -> MILNetwork:
        with Stream(seed).redirected():
            network = self._build(self.target_.n_outputs).to(self._dtype())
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
        shape = probe(encoder, self.n_features_in_, "encoder")
        if len(shape) != 1:
            raise InputError(f"the encoder must give (instances, width); it gave an instance the shape {shape}")
        return encoder, shape[0]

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
