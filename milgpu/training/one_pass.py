"""Networks that go through a vast cohort side by side, so that one reading of the disk serves all the folds.

An epoch has one order for the whole cohort, from which each network takes its own bags. The network that is farthest
behind in that order takes the next step. So all ask for a slide at about one time, and all but the first find it in the
system's cache. Each network is trained exactly as it would be alone.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing

import numpy as np

from milgpu.core.lazy import count_readers, is_vast
from milgpu.runtime import processes
from milgpu.training.eager import EagerSteps
from milgpu.training.loop import Steps
from milgpu.training.structure import has_unknown_parts
from milgpu.training.trainer import Trainer, Values

IN_USE = 4  # micro-batches of a network beside those that its readers fill


def can_share_pass(trainer: Trainer) -> bool:
    """Whether a network gains by it. A user's code may keep state that another network's steps would disturb."""
    is_alone = trainer.device.type == "cpu" and processes.count() == 1 and not trainer.recipe.compile
    return is_vast(trainer.feed.bags) and is_alone and not has_unknown_parts(trainer.network)


def reading_bytes(trainer: Trainer) -> int:
    """About the memory for the bags that one network has read ahead."""
    bags = trainer.feed.bags
    rows = max(int(trainer.training_sizes().max()), trainer.feed.max_instances)
    return (count_readers() + IN_USE) * rows * bags.n_features * trainer.weights.itemsize


class OnePass(Steps):
    """The steps of several networks, in the order of the bags that they need."""

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        super().__init__(trainers)
        self._each = list(map(EagerSteps, trainers))

    def train(self, check: Callable[[], None]) -> list[Values]:
        places = [trainer.places()[[batch[-1] for batch in trainer.batches()]] for trainer in self.trainers]
        owners = np.repeat(np.arange(len(places)), list(map(len, places)))
        with ExitStack() as stack:
            epochs = [stack.enter_context(closing(own.steps(check))) for own in self._each]
            for owner in owners[np.argsort(np.concatenate(places), kind="stable")].tolist():
                next(epochs[owner])
            return [values for epoch in epochs for values in epoch if values is not None]

    def validate(self) -> list[Values]:
        return [values for own in self._each for values in own.validate()]
