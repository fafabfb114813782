"""Multiple-instance learning on PyTorch.

The public names load on first use, so that a command can answer `--help` without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from milgpu.runtime import VERSION

if TYPE_CHECKING:
    from milgpu.core.bags import Bags
    from milgpu.core.dataset import Dataset
    from milgpu.core.registry import register
    from milgpu.data.public.catalogue import fetch
    from milgpu.data.reading import read
    from milgpu.evaluation.importance import feature_importance
    from milgpu.evaluation.metrics import scorer
    from milgpu.evaluation.validation import cross_validate, evaluate
    from milgpu.learners.meta.average import Averaged
    from milgpu.learners.meta.search import BagSearchCV
    from milgpu.learners.meta.transformer import InstanceTransformer
    from milgpu.learners.saving import load, save
    from milgpu.runtime.errors import InputError

__version__ = VERSION
__all__ = [
    "Averaged",
    "BagSearchCV",
    "Bags",
    "Dataset",
    "InputError",
    "InstanceTransformer",
    "cross_validate",
    "evaluate",
    "feature_importance",
    "fetch",
    "load",
    "read",
    "register",
    "save",
    "scorer",
]

_HOMES = {
    "Averaged": "learners.meta.average",
    "BagSearchCV": "learners.meta.search",
    "Bags": "core.bags",
    "Dataset": "core.dataset",
    "InputError": "runtime.errors",
    "InstanceTransformer": "learners.meta.transformer",
    "cross_validate": "evaluation.validation",
    "evaluate": "evaluation.validation",
    "feature_importance": "evaluation.importance",
    "fetch": "data.public.catalogue",
    "load": "learners.saving",
    "read": "data.reading",
    "register": "core.registry",
    "save": "learners.saving",
    "scorer": "evaluation.metrics",
}
_PACKAGES = ("core", "data", "evaluation", "learners", "nn", "runtime", "solvers", "storage")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"milgpu.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"milgpu.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_PACKAGES})
