"""The callbacks that every fit has: early stopping, curves and checkpoints."""

import logging
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError
from milgpu.storage.checkpoints import Store
from milgpu.training.trainer import TRAINING_LOSS, VALIDATION_LOSS, Callback, Trainer

log = logging.getLogger(__name__)


class EarlyStopping(Callback):
    """Stops a network that has had no better epoch for `patience` epochs, and restores its best weights."""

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
        if epoch == 0 or not len(trainer.validation) or _merit(trainer, epoch) > _merit(trainer, trainer.best_epoch):
            trainer.best_epoch = epoch
        elif epoch - trainer.best_epoch >= trainer.recipe.patience:
            trainer.stop()


def _merit(trainer: Trainer, epoch: int) -> tuple[float, float]:
    """The monitored metric, and for ties the loss. Higher is better. On a few bags, an AUC of 1 is often tied."""
    values = trainer.history[epoch]
    return trainer.metrics.merit(values) if trainer.metrics else 0.0, -values[VALIDATION_LOSS]


class Curves(Callback):
    """Reports each epoch to the monitor. It repeats the epochs of a checkpoint, whose curves a kill may have cut."""

    def on_train_begin(self, trainer: Trainer) -> None:
        for epoch in range(len(trainer.history)):
            self._report(trainer, epoch)

    def on_epoch_end(self, trainer: Trainer) -> None:
        self._report(trainer, len(trainer.history) - 1)
        with monitor.section(trainer.section):
            monitor.network(trainer)

    def _report(self, trainer: Trainer, epoch: int) -> None:
        with monitor.section(trainer.section):
            monitor.scalars(trainer.history[epoch], epoch)


class Checkpoints(Callback):
    """Resumes each network from a store, and saves those that have changed whenever the store is due."""

    def __init__(self, store: Store | None) -> None:
        self.store = store
        self._unsaved: set[Trainer] = set()

    def on_train_begin(self, trainer: Trainer) -> None:
        checkpoint = self.store.load(trainer.checkpoint) if self.store and trainer.checkpoint else None
        if checkpoint is not None:
            _restore(trainer, *checkpoint)
            log.info("resuming a fit after epoch %d", len(trainer.history))

    def on_epoch_end(self, trainer: Trainer) -> None:
        self._unsaved.add(trainer)
        if self.store and self.store.due():
            while self._unsaved:
                changed = self._unsaved.pop()
                if changed.checkpoint:
                    self.store.save(changed.checkpoint, *_snapshot(changed))


def _snapshot(trainer: Trainer) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """A checkpoint's facts and arrays."""
    optimizer = trainer.optimizer.state_dict()
    groups = {"network": trainer.network.state_dict(), "best": trainer.best_weights}
    groups |= {f"optimizer.{index}": state for index, state in optimizer["state"].items()}
    arrays = {"history": trainer.loss_history()}
    numbers: dict[str, Any] = {}  # an optimizer's state need not be all tensors
    for group, state in groups.items():
        for key, values in state.items():
            if isinstance(values, Tensor):
                arrays[f"{group}/{key}"] = values.cpu().numpy()
            else:
                numbers[f"{group}/{key}"] = values
    kept = {
        "numbers": numbers,
        "param_groups": optimizer["param_groups"],
        "callbacks": [vars(callback) for callback in trainer.callbacks],
    }
    facts = {
        "epochs": len(trainer.history),
        "values": [{name: float(value) for name, value in values.items()} for values in trainer.history],
        "stopped": trainer.stopped,
        "state": _Packer(arrays, trainer).packed(kept),
    }
    return facts, arrays


def _restore(trainer: Trainer, facts: Mapping[str, Any], arrays: dict[str, np.ndarray]) -> None:
    """Undo `_snapshot`. Release 0.1.0 kept no facts, and of the history only the losses."""
    losses = [dict(zip((TRAINING_LOSS, VALIDATION_LOSS), row, strict=True)) for row in arrays.pop("history")]
    trainer.history = facts.get("values", losses)
    trainer.stopped = facts.get("stopped", False)
    optimizer = trainer.optimizer.state_dict()
    kept = {"numbers": {}, "param_groups": optimizer["param_groups"], "callbacks": list(map(vars, trainer.callbacks))}
    if "state" in facts:
        kept = _Packer(arrays, trainer).unpacked(facts["state"], kept)
        for callback, attributes in zip(trainer.callbacks, kept["callbacks"], strict=True):
            vars(callback).update(attributes)

    groups: dict[str, dict[str, Any]] = {}
    for path, values in ({path: torch.tensor(own) for path, own in arrays.items()} | dict(kept["numbers"])).items():
        group, _, key = path.partition("/")
        groups.setdefault(group, {})[key] = values
    trainer.network.load_state_dict(groups.pop("network"))
    trainer.best_weights = groups.pop("best", {})
    state = {int(group.removeprefix("optimizer.")): own for group, own in groups.items()}
    trainer.optimizer.load_state_dict({"state": state, "param_groups": kept["param_groups"]})


class _Packer:
    """Nested values as JSON and arrays, and back. An object that has a `state_dict` stands for that.

    Any other object is left out, and so are the trainer's own parts. On the way back they stay as the fit has them.
    """

    def __init__(self, arrays: dict[str, np.ndarray], trainer: Trainer) -> None:
        self.arrays = arrays
        self.device = trainer.device
        parts = [*trainer.network.modules(), *trainer.network.parameters(), trainer.optimizer]
        self.of_trainer = set(map(id, parts))

    def packed(self, value: Any) -> Any:
        if value is None or isinstance(value, bool | int | float | str | np.number):
            return value.item() if isinstance(value, np.number) else value
        if id(value) in self.of_trainer:
            return {}
        if isinstance(value, Tensor):
            values = value.detach().cpu()
            name = self._stored((values.float() if values.dtype == torch.bfloat16 else values).numpy())
            return {"tensor": name, "dtype": str(value.dtype).removeprefix("torch."), "on_host": value.is_cpu}
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            return {"array": self._stored(value)}
        if type(value) in (list, tuple):
            return {type(value).__name__: list(map(self.packed, value))}
        if isinstance(value, dict) and all(isinstance(key, int | str) for key in value):
            return {"dict": [[key, self.packed(item)] for key, item in value.items()]}
        return {"state": self.packed(value.state_dict())} if hasattr(value, "load_state_dict") else {}

    def _stored(self, values: np.ndarray) -> str:
        name = f"state/{len(self.arrays)}"
        self.arrays[name] = values
        return name

    def unpacked(self, packed: Any, present: Any) -> Any:
        """The value that was packed. `present` is what the new fit has in its place, or None."""
        match packed:
            case {"tensor": name, "dtype": dtype, "on_host": on_host}:
                return torch.tensor(self.arrays.pop(name)).to("cpu" if on_host else self.device, getattr(torch, dtype))
            case {"array": name}:
                return self.arrays.pop(name).copy()
            case {"list": items} | {"tuple": items}:
                olds = dict(enumerate(present)) if isinstance(present, list | tuple) else {}
                values = [self.unpacked(item, olds.get(place)) for place, item in enumerate(items)]
                return values if "list" in packed else tuple(values)
            case {"dict": pairs}:
                entries = present.copy() if isinstance(present, dict) else {}  # which keeps a subclass
                for key, item in pairs:
                    entries[key] = self.unpacked(item, entries.get(key))
                return entries
            case {"state": state}:
                if not hasattr(present, "load_state_dict"):
                    raise InputError(
                        "this fit cannot be resumed, since a callback made a module or a scheduler only during "
                        "training; make it in on_train_begin, or delete the checkpoints"
                    )
                present.load_state_dict(self.unpacked(state, present.state_dict()))
                return present
            case dict():
                return present
        return packed
