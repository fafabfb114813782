"""What made a run: its identity, which is its settings, its data and its code; and where it ran."""

import hashlib
import json
import platform
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import numpy as np
import torch

from milgpu.core.dataset import Dataset
from milgpu.learners.base import BagClassifier
from milgpu.learners.base.classifier import learners_in
from milgpu.learners.meta.wrapper import Adjusted
from milgpu.report.run_files import flattened
from milgpu.report.run_folder import model_files
from milgpu.runtime import VERSION
from milgpu.runtime.device import describe_device
from milgpu.storage.fingerprint import NO_EFFECT, fingerprint
from milgpu.storage.sources import milgpu_checksum, users_code

LIBRARIES = ("torch", "numpy", "scipy", "scikit-learn", "pandas", "numba", "lightgbm", "hydra-core", "triton")
# Settings that leave a run's held-out scores as they are, but for rounding.
BESIDE_THE_SCORES = (
    *("resamples", "importance", "embeddings", "heatmaps", "top_tiles", "geojson", "slide_mpp", "best_conformers"),
    *("checkpoint_seconds", "cv.keep_models", "dataset.cache_mb", "dataset.copy_to", "imports", "review", "suggest"),
)
# Settings that name files, whose content counts in their place.
LOCATIONS = (
    *("dataset.path", "dataset.test_path", "dataset.labels", "dataset.test_labels", "dataset.annotation"),
    *("learner.init_from", "model"),
)
OF_THE_SEED = ("random_state", "candidates")  # parameters in which the runs of one method differ


def provenance(
    settings: Mapping[str, Any], learner: BagClassifier, data: Sequence[Dataset], device: torch.device
) -> dict[str, Any]:
    """The entry `provenance` of `run.json`, which `docs/runs.md` describes.

    Parameters
    ----------
    settings : dict
        The run's resolved config.
    learner : BagClassifier
        The one that it trains, or the model with which it predicts.
    data : sequence of Dataset
        All that it has read.
    device : torch.device

    Returns
    -------
    dict
    """
    parts = list(learners_in(learner))
    code = users_code(learner)
    starts = [] if learner.__sklearn_is_fitted__() else [own for part in parts if (own := part._resolved_parameters())]
    made_of = {
        "settings": fingerprint(_deciding(settings)),
        "init_from": fingerprint(starts) if starts else None,
        "data": fingerprint(*map(_content, data)),
        "code": code,
        "milgpu": {"version": VERSION, "commit": _commit(), "source": milgpu_checksum()},
    }
    trained_on = [part.training_bags_.digests for part in parts if hasattr(part, "training_bags_")]
    models = [hashlib.sha256(path.read_bytes()).hexdigest() for path in model_files(settings.get("model", []))]
    return {
        "identity": fingerprint(made_of | {"milgpu": milgpu_checksum()}, models),
        **made_of,
        "method": fingerprint(list(map(_method, parts)), code, trained_on),
        "is_random": any(map(_is_random, parts)),
        "python": platform.python_version(),
        "libraries": dict(_versions()),
        "device": describe_device(device),
        "threads": torch.get_num_threads(),
        "directory": str(Path.cwd()),
    }


def _deciding(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that decide the scores, by dotted key. The metric and the space matter only in a search."""
    idle = () if settings.get("search") else ("metric.", "learner.space.")
    return {
        key: value
        for key, value in flattened(settings)
        if key not in (*BESIDE_THE_SCORES, *LOCATIONS)
        and key.rpartition(".")[2] not in NO_EFFECT
        and not key.startswith(idle)
    }


def _content(data: Dataset) -> list[Any]:
    """All of a data set that can change a run's figures."""
    arrays = [data.bag_ids, data.labels, data.instance_labels, data.groups, data.weights, data.parts, data.coords]
    return [data.bags, *(None if own is None else _digest(own) for own in arrays)]


def _digest(values: np.ndarray) -> str:
    plain = values.astype(str) if values.dtype == object else values
    return hashlib.sha256(plain.tobytes()).hexdigest()


def _method(learner: BagClassifier) -> list[Any]:
    """A learner's class and its own parameters, but for those that follow the seed."""
    parameters = learner.get_params(deep=False)
    own = {name: value for name, value in parameters.items() if name not in (*OF_THE_SEED, *NO_EFFECT)}
    return [type(learner).__name__, {name: repr(value) for name, value in own.items() if not any(learners_in(value))}]


def _is_random(learner: BagClassifier) -> bool:
    """The folds of a calibration or a threshold only move a curve that keeps the order of the scores."""
    if isinstance(learner, Adjusted):
        return False
    return hasattr(learner, "random_state") and "random_state" not in learner._unused_parameters()


def _commit() -> str | None:
    """That of the checkout which milgpu runs from, or from which pip has installed it; None for a release."""
    root = Path(__file__).parents[2]
    if (root / ".git").exists() and shutil.which("git"):
        answer = subprocess.run(["git", "-C", root, "rev-parse", "HEAD"], capture_output=True, text=True, check=False)
        return answer.stdout.strip() if answer.returncode == 0 else None
    origins = (own.read_text("direct_url.json") for own in metadata.distributions(name="milgpu"))
    return json.loads(next(origins, None) or "{}").get("vcs_info", {}).get("commit_id")


def _versions() -> Iterator[tuple[str, str]]:
    for name in LIBRARIES:
        if installed := next(iter(metadata.distributions(name=name)), None):
            yield name, installed.version


def changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    """In what a run differs from an earlier one, as phrases. Each is given by its `settings` and its `provenance`."""
    found = list(_differences(*(dict(flattened(own.get("settings", {}))) for own in (before, now))))
    old, new = before.get("provenance"), now["provenance"]
    if old is None:
        return [
            *found,
            f"it was made by milgpu {before['milgpu_version']}, which kept no record of its data or its code",
        ]
    if old["data"] != new["data"]:
        found.append("the content of the data")
    if old["init_from"] != new["init_from"]:
        found.append("the model of init_from")
    found += [
        f"the code of {name}" for name in old["code"] | new["code"] if old["code"].get(name) != new["code"].get(name)
    ]
    return [*found, *_differences(_surroundings(old), _surroundings(new))]


def _surroundings(record: Mapping[str, Any]) -> dict[str, Any]:
    of_milgpu = {f"milgpu's {key}": value for key, value in record["milgpu"].items()}
    return of_milgpu | record["libraries"] | {key: record[key] for key in ("python", "device", "threads")}


def _differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> Iterator[str]:
    for key in {**old, **new}:
        if old.get(key) != new.get(key) and key not in LOCATIONS:
            yield f"{key} from {old.get(key)} to {new.get(key)}"
