"""The parameters that all the deep learners have."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from milgpu.core.rules import BOOLEAN, CLASS_WEIGHT, NOT_NEGATIVE, POSITIVE, SEED, SHARE, Rule, at_least, one_of
from milgpu.core.spaces import Range
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.base.survival import SurvivalLearner
from milgpu.learners.deep.parts import MODULE

HOST_INSTANCES = 4096  # in a micro-batch
DEVICE_INSTANCES = 131_072
AUTO_SHARE = 0.15  # of validation bags
WIDTHS = Rule(
    "a list of layer widths",
    lambda value: isinstance(value, list | tuple) and all(at_least(1).holds(width) for width in value),
)
BACK_END = Rule("the name of a back end", lambda name: name in torch.compiler.list_backends(()))


@with_parameters
class DeepParameters(SurvivalLearner):
    """Declares how a network is built and trained. `DeepLearner` does the work."""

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

    def _idle_parameters(self) -> tuple[str, ...]:
        return (*super()._idle_parameters(), *self._at_default(members=1, sample=None))
