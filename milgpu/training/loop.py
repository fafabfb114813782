"""The one loop over epochs, for a lone network and for stacks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from typing import TypeAlias

from milgpu.runtime import monitor, processes
from milgpu.storage.checkpoints import Store
from milgpu.training.callbacks import Checkpoints, Curves, EarlyStopping
from milgpu.training.trainer import LEARNING_RATE, Trainer, Values

Epochs: TypeAlias = dict[Trainer, Values]  # what an epoch of each network has given


class Steps(ABC):
    """How the arithmetic of an epoch is done: for a lone torch module, or for a stack on the host or on a device."""

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self.trainers = trainers

    def epoch(self, check: Callable[[], None] = lambda: None) -> Epochs:
        """Run the next epoch of each network that has not finished. `check` may raise, to cancel the work."""
        rates = {trainer: trainer.first_rate() for trainer in self.trainers if not trainer.finished}
        if not rates:
            return {}
        training = dict(zip(self.trainers, self.train(check), strict=True))
        for trainer in rates:
            trainer.update_baseline()
        validation = dict(zip(self.trainers, self.validate(), strict=True))
        return {trainer: training[trainer] | validation[trainer] | {LEARNING_RATE: rates[trainer]} for trainer in rates}

    @abstractmethod
    def train(self, check: Callable[[], None]) -> list[Values]:
        """Make a pass over the training bags. The host waits for the device once.

        For each network it gives the means of its loss, of its gradient's norm and of whatever it logs.
        """

    @abstractmethod
    def validate(self) -> list[Values]:
        """Each network's `validation_values`. The host waits for the device at most once."""

    @property
    def is_wasteful(self) -> bool:
        """Whether so many of the networks have finished that the others should be grouped anew."""
        return any(trainer.finished for trainer in self.trainers)

    @property
    def is_outdated(self) -> bool:
        """Whether a callback has changed a network or its optimizer in a way that these steps would not follow."""
        return False

    def close(self) -> None:  # noqa: B027
        """Free whatever must not wait for the garbage collector."""


def _in_turn(groups: list[Steps]) -> list[Epochs]:
    return [steps.epoch() for steps in groups]


def run_epochs(
    trainers: Sequence[Trainer],
    group: Callable[[list[Trainer]], Iterable[Steps]],
    store: Store | None,
    epoch_of_each: Callable[[list[Steps]], Iterable[Epochs]] = _in_turn,
) -> None:
    """Train some networks until each has finished.

    Parameters
    ----------
    trainers : sequence of Trainer
    group : callable
        From the trainers that have not finished to the `Steps` of those that go on now.
    store : Store or None
        Where checkpoints are resumed from, and written to.
    epoch_of_each : callable
        Runs an epoch of each of some `Steps`. By default they take turns on this thread.
    """
    checkpoints = Checkpoints(store)
    own_callbacks = [EarlyStopping(), Curves()]

    for trainer in trainers:
        trainer.notify("on_train_begin")
        checkpoints.on_train_begin(trainer)  # which restores the state of the user's callbacks too
        processes.take_first(trainer.network)  # before its logits are used
        trainer.update_baseline()
        trainer.notify("on_train_begin", own_callbacks)

    groups: list[Steps] = []
    begun: set[Trainer] = set()  # whose next epoch has been announced; it may have to wait for another group's
    n_epochs = sum(trainer.recipe.epochs for trainer in trainers)
    with monitor.progress("epochs", n_epochs) as advance, ExitStack() as alive:
        advance(sum(len(trainer.history) for trainer in trainers))
        while True:
            for trainer in trainers:
                if not trainer.finished and trainer not in begun:
                    begun.add(trainer)
                    trainer.notify("on_epoch_begin")
            unfinished = [trainer for trainer in trainers if not trainer.finished]
            if not unfinished:
                break
            if not groups or any(steps.is_wasteful or steps.is_outdated for steps in groups):
                alive.close()
                groups.clear()  # before the new ones take their memory
                groups += [alive.enter_context(closing(steps)) for steps in group(unfinished)]
            ended = {trainer: values for of_group in epoch_of_each(groups) for trainer, values in of_group.items()}
            for trainer, values in ended.items():
                trainer.record(values)
                trainer.notify("on_epoch_end")
                trainer.notify("on_epoch_end", own_callbacks)
            for trainer in ended:  # only now are all the networks of a stack ready to be saved
                checkpoints.on_epoch_end(trainer)
            begun -= ended.keys()
            advance(len(ended))

    for trainer in trainers:
        trainer.notify("on_train_end", own_callbacks)
        trainer.notify("on_train_end")
