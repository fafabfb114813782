"""What the deep learners share: their training parameters, the trainer, and scoring a piece at a time."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from milgpu.core.bags import Bags, BagsLike, micro_batches
from milgpu.core.rules import BOOLEAN, CLASS_WEIGHT, NOT_NEGATIVE, POSITIVE, SEED, SHARE, Rule, at_least, one_of
from milgpu.core.splits import hold_out
from milgpu.learners.base import Learner, LogOddsClassifier, with_parameters
from milgpu.learners.scaling import Scaler
from milgpu.learners.ties import first_copies
from milgpu.nn import MILNetwork, MLPEncoder
from milgpu.runtime import monitor, processes
from milgpu.runtime.device import has_fast_bfloat16, resolve_device
from milgpu.runtime.errors import InputError
from milgpu.storage import checkpoints
from milgpu.storage.fingerprint import fingerprint
from milgpu.training.feed import Feed
from milgpu.training.seeding import seeded
from milgpu.training.trainer import Plan, Trainer

HOST = torch.device("cpu")
HOST_INSTANCES, DEVICE_INSTANCES = 4096, 131_072
AUTO_SHARE, AUTO_FEWEST = 0.15, 300
MODULE = Rule("a torch module, or a function that makes one", callable)
WIDTHS = Rule(
    "a list of layer widths",
    lambda value: isinstance(value, list | tuple) and all(at_least(1).holds(width) for width in value),
)


@with_parameters
class DeepLearner(LogOddsClassifier, Learner):
    """A network over instance embeddings, for two classes or more. A subclass defines `_build`.

    With more than two classes, scores have a column for each: its log odds against the rest.

    Parameters
    ----------
    hidden, dropout : the layers of the encoder.
    encoder : takes their place: a module from `(instances, features)` to `(instances, width)`, which is copied with
        its weights, or a function of the number of features that makes one.
    epochs, batch_size, lr, weight_decay : of Adam, whose weight decay is an L2 penalty; a batch is a number of bags.
    max_instances : a batch is cut into pieces of at most this many instances, whose gradients are summed. A bag is
        never cut. None is 4,096 on the CPU and 131,072 elsewhere.
    validation, patience : this share of the training bags is set aside, and training stops after `patience` epochs
        without a lower loss on them. The best epoch's weights are kept. With 0, all bags train for all epochs.
        "auto" is 0.15 from 300 bags up, and 0 below, where the validation loss would be mostly noise.
    class_weight : as in scikit-learn, on the bags' losses.
    precision : "float32", "float64", or "mixed", which trains in bfloat16 where it is safe. "auto" is "mixed" on a
        GPU that is fast at it, and else "float32". Prediction is never mixed.
    compile : whether to use `torch.compile`, or the name of its back end.

    Attributes
    ----------
    weights_ : the network's state, as arrays; `network()` gives the module.
    history_ : `(epochs run, 2)`, the training and the validation loss.
    best_epoch_ : from 0.
    """

    hidden: Sequence[int] = (256, 128)
    dropout: float = 0.5
    encoder: nn.Module | Callable[[int], nn.Module] | None = None
    epochs: int = 30
    batch_size: int = 8
    lr: float = 5e-4
    weight_decay: float = 1e-4
    max_instances: int | None = None
    validation: float | str = "auto"
    patience: int = 10
    class_weight: dict[Any, float] | str | None = None
    precision: str = "auto"
    compile: bool | str = False
    random_state: int | None = 0

    _multi_class = True
    _rules: ClassVar[dict[str, Rule]] = Learner._rules | {
        "hidden": WIDTHS,
        "dropout": SHARE,
        "encoder": one_of(None) | MODULE,
        "epochs": at_least(1),
        "batch_size": at_least(1),
        "lr": POSITIVE,
        "weight_decay": NOT_NEGATIVE,
        "max_instances": at_least(1) | one_of(None),
        "validation": SHARE | one_of("auto"),
        "patience": at_least(1),
        "class_weight": CLASS_WEIGHT,
        "precision": one_of("auto", "float32", "float64", "mixed"),
        "compile": BOOLEAN | Rule("the name of a back end", lambda name: name in torch.compiler.list_backends(())),
        "random_state": SEED,
    }
    _batched = frozenset({"hidden", "dropout", "epochs", "batch_size", "lr", "weight_decay", "class_weight"})

    def _build(self, outputs: int) -> MILNetwork:
        raise NotImplementedError

    def _start(self, network: MILNetwork, sizes: np.ndarray) -> None:
        """Adjust a new network to the sizes of its training bags."""

    def _examples(self, bags: Bags) -> np.ndarray:
        """How much each bag counts in the loss."""
        return np.ones(len(bags))

    def fit(
        self, bags: BagsLike, y: ArrayLike, groups: ArrayLike | None = None, validation: ArrayLike | None = None
    ) -> Self:
        """Validation bags are set aside in whole `groups`, unless the mask `validation` names them."""
        with self._fitting():
            self._fit(*self._prepare(bags, y), groups, validation)
        return self

    def _fit(
        self, bags: Bags, y: np.ndarray, groups: ArrayLike | None = None, validation: ArrayLike | None = None
    ) -> None:
        seed = self.random_state
        if seed is None:
            seed = int.from_bytes(processes.from_first(np.random.default_rng().bytes(4)))
        aside = self._set_aside(y, groups, validation, seed)
        trainer = self._trainer(bags, y, seed)
        name = f"fit-{fingerprint(self, bags, y, aside)}" if checkpoints.current() else None
        trainer.fit(np.flatnonzero(~aside), np.flatnonzero(aside), name)
        self.weights_ = {key: value.cpu().numpy() for key, value in trainer.network.state_dict().items()}
        self.history_, self.best_epoch_ = np.array(trainer.history), trainer.best_epoch

    def _set_aside(self, y: np.ndarray, groups: ArrayLike | None, mask: ArrayLike | None, seed: int) -> np.ndarray:
        if mask is None or not self.validation:
            share = AUTO_SHARE * (len(y) >= AUTO_FEWEST) if isinstance(self.validation, str) else self.validation
            return hold_out(y, share, groups, np.random.default_rng(seed))
        mask = np.asarray(mask)
        if mask.dtype != bool or mask.shape != y.shape or len(set(y[~mask])) < len(self.classes_):
            raise InputError(f"validation must be a mask of the {len(y)} bags that leaves every class a training bag")
        return mask

    def _trainer(self, bags: Bags, y: np.ndarray, seed: int) -> Trainer:
        feed, counts = self._feed(bags, reused=True), self._examples(bags)
        weights = self._class_weights(self.class_weight, y, counts)[y] * counts
        mixed = self.precision == "mixed" or (self.precision == "auto" and has_fast_bfloat16(feed.device))
        rates = self.lr, self.weight_decay
        plan = Plan(self.epochs, self.batch_size, self._budget(), *rates, self.patience, mixed, self.compile, seed)
        self._start(network := self._new_network(seed), bags.sizes)
        return Trainer(network, feed, y, weights / weights.mean(), plan)

    def network(self) -> MILNetwork:
        """The fitted network, in evaluation mode, on the device. It takes features scaled by `scaler_`."""
        self._check_fitted()
        network = self._new_network(0)
        try:
            network.load_state_dict({key: torch.tensor(value) for key, value in self.weights_.items()})
        except RuntimeError as error:
            reason = " ".join(str(error).split())
            raise InputError(f"the fitted weights do not fit the network that the parameters give: {reason}") from error
        return network.to(resolve_device(self.device)).eval()

    def all_scores(self, bags: BagsLike) -> dict[str, np.ndarray]:
        return self._explained(self._transform(bags))

    def bag_and_instance_scores(self, bags: BagsLike) -> tuple[np.ndarray, np.ndarray]:
        scores = self.all_scores(bags)
        return scores["bag"], scores["instance"]

    def instance_scores(self, bags: BagsLike) -> np.ndarray:
        return self.all_scores(bags)["instance"]

    def _score_bags(self, bags: Bags) -> Tensor:
        return torch.from_numpy(self._explained(bags, bags_only=True)["bag"])

    @torch.no_grad()
    def _explained(self, bags: Bags, bags_only: bool = False) -> dict[str, np.ndarray]:
        network, found = self.network(), dict[str, list[Tensor]]()
        with monitor.progress("scoring", len(bags)) as advance:
            for piece, _ in self._feed(bags)(micro_batches(np.arange(len(bags)), bags.sizes, self._budget())):
                outputs = {"bag": network(piece)} if bags_only else network.explain(piece)._asdict()
                for name, values in outputs.items():
                    if values is not None:
                        values = values.double() if name == "attention" else _log_odds(values.double())
                        found.setdefault(name, []).append(values.cpu())
                advance(len(piece))
        scores = {name: torch.cat(parts).numpy() for name, parts in found.items()}
        first = first_copies(bags, scores["bag"].reshape(len(bags), -1)[:, 0])
        return {name: values[first if name == "bag" else bags.rows_of(first)] for name, values in scores.items()}

    def _new_network(self, seed: int) -> MILNetwork:
        with seeded(HOST, seed):
            return self._build(1 if len(self.classes_) == 2 else len(self.classes_)).to(self._dtype())

    def _encoder(self) -> tuple[nn.Module, int]:
        """A new encoder, and the width of its embeddings."""
        if self.encoder is None:
            return MLPEncoder(self.n_features_in_, self.hidden, self.dropout), [self.n_features_in_, *self.hidden][-1]
        encoder = made(self.encoder, self.n_features_in_)
        shape = probe(encoder, self.n_features_in_, "encoder")
        if len(shape) != 1:
            raise InputError(f"the encoder must give (instances, width); it gave an instance the shape {shape}")
        return encoder, shape[0]

    def _dtype(self) -> torch.dtype:
        return torch.float64 if self.precision == "float64" else torch.float32

    def _budget(self) -> int:
        return self.max_instances or (HOST_INSTANCES if resolve_device(self.device) == HOST else DEVICE_INSTANCES)

    def _feed(self, bags: Bags, reused: bool = False) -> Feed:
        device = resolve_device(self.device)
        return Feed(bags, device, self.scaler_.on(device, self._dtype()), reused)

    # Bags stay where they are, unscaled, until the feed takes a piece of them.
    def _on_device(self, bags: Bags) -> Bags:
        return bags

    def _scaled(self, bags: Bags) -> Bags:
        self.scaler_.check(bags)
        return bags

    def _fit_scaler(self, bags: Bags) -> Scaler:
        if bags.schema.impute:
            return Scaler.fit(bags.x.detach(), self.scale, bags.schema.impute)
        if self.scale is None:
            return Scaler.identity(bags.n_features)
        read = Feed(bags, bags.device, lambda x: x)(micro_batches(np.arange(len(bags)), bags.sizes, HOST_INSTANCES))
        return Scaler.fit_blocks((block for piece, _ in read for block in piece.x.split(HOST_INSTANCES)), self.scale)


def made(module: nn.Module | Callable[..., nn.Module], *arguments: int) -> nn.Module:
    """A copy of a user's module, or what a user's function makes of the arguments."""
    return copy.deepcopy(module).cpu() if isinstance(module, nn.Module) else module(*arguments)


def probe(module: nn.Module, width: int, name: str) -> tuple[int, ...]:
    """The shape of a module's output for one instance."""
    try:
        with torch.no_grad():
            dtype = next(module.parameters(), torch.zeros(())).dtype
            return tuple(module.eval()(torch.zeros((2, width), dtype=dtype)).shape[1:])
    except RuntimeError as error:
        raise InputError(f"the {name} does not take instances of {width} features: {error}") from error


def _log_odds(logits: Tensor) -> Tensor:
    if logits.ndim == 1:
        return logits
    log_p = logits.log_softmax(1)
    best = log_p.argmax(1, keepdim=True)  # the only class for which 1 - p can lose its digits
    rest = log_p.scatter(1, best, -torch.inf).logsumexp(1, keepdim=True)
    return log_p - torch.log1p(-log_p.exp()).scatter(1, best, rest)
