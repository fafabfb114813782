"""A fold's model inside its checkpoint, so that a run which keeps its models can resume."""

import logging
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from milgpu.learners.base import BagClassifier
from milgpu.learners.saving import load, save
from milgpu.runtime.errors import InputError
from milgpu.storage.encoding import NotStorableError

log = logging.getLogger(__name__)


def packed(model: BagClassifier) -> dict[str, np.ndarray]:
    """The bytes of a model's file, under "model"; nothing if it cannot be saved."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "model")
        try:
            save(model, path)
        except NotStorableError as error:
            log.info("a fold's checkpoint lacks its model: %s", error)
            return {}
        return {"model": np.fromfile(path, np.uint8)}


def unpacked(content: np.ndarray | None, learner: BagClassifier) -> BagClassifier | None:
    """The model of `packed` bytes, on the device of the learner that gave it; None if it must be fitted again."""
    if content is None:
        return None
    devices = [value for key, value in learner.get_params().items() if key.rpartition("__")[2] == "device"]
    with TemporaryDirectory() as folder:
        path = Path(folder, "model")
        content.tofile(path)
        try:
            return load(path, *devices[:1])
        except InputError as error:
            log.info("a fold is fitted again, since its stored model does not open: %s", error)
            return None
