"""`save` and `load`. They lie among the learners so that importing them registers every class that a file names."""

import os
from typing import Any

import torch

from milgpu.core.targets import target_entries
from milgpu.learners.base.classifier import BagClassifier, check_classifier
from milgpu.storage.modelfile import read_model, write_model


def save(model: BagClassifier, path: str | os.PathLike[str]) -> None:
    """Write a fitted learner to a model file, whole or not at all.

    Parameters
    ----------
    model : BagClassifier
        One of milgpu's learners, or one that was given to `milgpu.register`. Of a search, its best learner is written.
    path : path
    """
    check_classifier(model)._check_fitted()
    write_model(path, model, target_entries(model.target_) | {"feature_names": model.schema_.names})


def load(path: str | os.PathLike[str], device: str | torch.device = "auto", **modules: Any) -> BagClassifier:
    """Read a learner from a model file. Only milgpu's own classes and registered ones are built.

    Parameters
    ----------
    path : path
    device : str or torch.device
        Where the model predicts.
    **modules
        Of a user's own `encoder`, `scorer` or `aggregator` the file has the weights and not the code, so it must be
        given again under that name.

    Returns
    -------
    BagClassifier
    """
    return read_model(path, {"device": device} | modules)
