"""`save` and `load`. They lie among the learners so that importing them registers every learner."""

import os
from typing import Any

import torch

from milgpu.core.schema import Schema
from milgpu.core.targets import Hazards, MultiLabel, Regression, Survival, target_entries
from milgpu.learners.base.classifier import BagClassifier, check_classifier
from milgpu.learners.reductions.predictor import Division, Layer, Neighbours, Predictor, SupportVectors
from milgpu.learners.trees.forest import Forest
from milgpu.nn.aggregators import AGGREGATORS
from milgpu.preprocessing.covariates import CovariateScaler
from milgpu.preprocessing.drift import TrainingBags
from milgpu.preprocessing.outliers import Ranges
from milgpu.preprocessing.scaling import AutoScaler, RobustScaler, Scaler
from milgpu.solvers.kernels import Kernel, KernelExpansion
from milgpu.storage.modelfile import read_model, write_model
from milgpu.storage.registry import register

for _record in (
    Kernel,
    KernelExpansion,
    AutoScaler,
    Ranges,
    RobustScaler,
    Scaler,
    Schema,
    CovariateScaler,
    TrainingBags,
    Hazards,
    MultiLabel,
    Regression,
    Survival,
    Forest,
    Division,
    Layer,
    Neighbours,
    Predictor,
    SupportVectors,
):
    register(_record)
for _name, _aggregator in AGGREGATORS.items():
    register(_aggregator, name=_name)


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
