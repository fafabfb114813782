"""The one loop over epochs, for a lone network and for stacks, and the callbacks that every fit has."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from typing import TypeAlias

import torch
from torch import Tensor

from milgpu.runtime import monitor, processes
from milgpu.storage.checkpoints import Store
from milgpu.training.trainer import TRAINING_LOSS, VALIDATION_LOSS, Callback, Trainer

log = logging.getLogger(__name__)

Losses: TypeAlias = dict[Trainer, tuple[float, float]]  # an epoch's training loss, and its validation loss or NaN


class Steps(ABC):
    """How the arithmetic of an epoch is done: for a lone torch module, or for a stack on the host or on a device."""

    def __init__(self, trainers: Sequence[Trainer]) -> None:
        self.trainers = trainers

    def epoch(self, check: Callable[[], None] = lambda: None) -> Losses:
        """Run the next epoch of each network that has not finished. `check` may raise, to cancel the work."""
        going = [trainer for trainer in self.trainers if not trainer.finished]
        if not going:
            return {}
        training = self.train(check)
        for trainer in going:
            trainer.update_baseline()
        losses = dict(zip(self.trainers, zip(training, self.validate(), strict=True), strict=True))
        return {trainer: losses[trainer] for trainer in going}

    @abstractmethod
    def train(self, check: Callable[[], None]) -> list[float]:
        """Make a pass over the training bags, and give each network's mean loss. The host waits for the device once."""

    @abstractmethod
    def validate(self) -> list[float]:
        """Each network's mean loss on its validation bags, or NaN. The host waits for the device at most once."""

    @property
    def is_wasteful(self) -> bool:
        """Whether so many of the networks have finished that the others should be grouped anew."""
        return any(trainer.finished for trainer in self.trainers)

    def close(self) -> None:  # noqa: B027
        """Free whatever must not wait for the garbage collector."""


def _in_turn(groups: list[Steps]) -> list[Losses]:
    return [steps.epoch() for steps in groups]


def run_epochs(
    trainers: Sequence[Trainer],
    group: Callable[[list[Trainer]], Iterable[Steps]],
    store: Store | None,
    epoch_of_each: Callable[[list[Steps]], Iterable[Losses]] = _in_turn,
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

    def notify(hook: str, concerned: Sequence[Trainer]) -> None:
        for trainer in concerned:
            for callback in (EarlyStopping(), *trainer.callbacks, Curves()):
                getattr(callback, hook)(trainer)
        for trainer in concerned:  # only now are all the networks of a stack ready to be saved
            getattr(checkpoints, hook)(trainer)

    for trainer in trainers:
        checkpoints.resume(trainer)
        processes.take_first(trainer.network)  # before its logits are used
        trainer.update_baseline()
    notify("on_train_begin", trainers)

    groups: list[Steps] = []
    n_epochs = sum(trainer.recipe.epochs for trainer in trainers)
    with monitor.progress("epochs", n_epochs) as advance, ExitStack() as alive:
        advance(sum(len(trainer.history) for trainer in trainers))
        while unfinished := [trainer for trainer in trainers if not trainer.finished]:
            if not groups or any(steps.is_wasteful for steps in groups):
                alive.close()
                groups.clear()  # before the new ones take their memory
                groups += [alive.enter_context(closing(steps)) for steps in group(unfinished)]
            going = [trainer for steps in groups for trainer in steps.trainers if not trainer.finished]
            notify("on_epoch_begin", going)
            losses = {trainer: pair for of_group in epoch_of_each(groups) for trainer, pair in of_group.items()}
            for trainer, (training_loss, validation_loss) in losses.items():
                trainer.record(training_loss, validation_loss)
            notify("on_epoch_end", list(losses))
            advance(len(losses))
    notify("on_train_end", trainers)


class EarlyStopping(Callback):
    """Stops a network whose validation loss has not fallen for `patience` epochs, and restores its best weights."""

    def on_train_begin(self, trainer: Trainer) -> None:
        trainer.best_epoch = -1
        for epoch in range(len(trainer.history)):
            self._judge(trainer, epoch)

    def on_epoch_end(self, trainer: Trainer) -> None:
        epoch = len(trainer.history) - 1
        self._judge(trainer, epoch)
        if len(trainer.validation) and trainer.best_epoch == epoch:
            trainer.best_weights = {key: value.clone() for key, value in trainer.network.state_dict().items()}

    def on_train_end(self, trainer: Trainer) -> None:
        if trainer.best_weights:
            trainer.network.load_state_dict(trainer.best_weights)

    def _judge(self, trainer: Trainer, epoch: int) -> None:
        loss, lowest = (trainer.history[own][VALIDATION_LOSS] for own in (epoch, trainer.best_epoch))
        if epoch == 0 or not len(trainer.validation) or loss < lowest:
            trainer.best_epoch = epoch
        elif epoch - trainer.best_epoch >= trainer.recipe.patience:
            trainer.stop()


class Curves(Callback):
    """Reports each epoch's values to the monitor."""

    def on_epoch_end(self, trainer: Trainer) -> None:
        with monitor.section(trainer.section):
            for name, value in trainer.history[-1].items():
                monitor.scalar(name, value, len(trainer.history) - 1)


class Checkpoints(Callback):
    """Whenever a store is due, saves the networks that have changed. Without a store it does nothing."""

    def __init__(self, store: Store | None) -> None:
        self.store = store
        self._unsaved: set[Trainer] = set()

    def on_epoch_end(self, trainer: Trainer) -> None:
        self._unsaved.add(trainer)
        if self.store and self.store.due():
            while self._unsaved:
                self.save(self._unsaved.pop())

    def save(self, trainer: Trainer) -> None:
        """Write a trainer's checkpoint, if it has a name for one."""
        if not (self.store and trainer.checkpoint):
            return
        groups = {"network": trainer.network.state_dict(), "best": trainer.best_weights}
        for parameter_index, state in trainer.optimizer.state_dict()["state"].items():
            groups[f"optimizer.{parameter_index}"] = state
        arrays = {"history": trainer.loss_history()}
        for group, state in groups.items():
            for key, values in state.items():
                arrays[f"{group}/{key}"] = values.cpu().numpy()
        named = [{name: float(value) for name, value in values.items()} for values in trainer.history]
        self.store.save(trainer.checkpoint, {"epochs": len(named), "values": named, "stopped": trainer.stopped}, arrays)

    def resume(self, trainer: Trainer) -> None:
        """Restore the state that `save` wrote, if the store has it."""
        checkpoint = self.store.load(trainer.checkpoint) if self.store and trainer.checkpoint else None
        if checkpoint is None:
            return
        facts, arrays = checkpoint
        losses = [dict(zip((TRAINING_LOSS, VALIDATION_LOSS), row, strict=True)) for row in arrays.pop("history")]
        trainer.history = facts.get("values", losses)  # release 0.1.0 kept only the losses
        trainer.stopped = facts.get("stopped", False)
        groups: dict[str, dict[str, Tensor]] = {}
        for path, values in arrays.items():
            group, _, key = path.partition("/")
            groups.setdefault(group, {})[key] = torch.tensor(values)
        trainer.network.load_state_dict(groups.pop("network"))
        trainer.best_weights = groups.pop("best", {})
        optimizer_state = {int(group.removeprefix("optimizer.")): state for group, state in groups.items()}
        trainer.optimizer.load_state_dict(trainer.optimizer.state_dict() | {"state": optimizer_state})
        log.info("resuming a fit after epoch %d", len(trainer.history))
