"""Multiple-instance learning on PyTorch.

The public names load on first use, so that a command can answer `--help` without importing torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from milgpu.runtime import VERSION

if TYPE_CHECKING:
    from milgpu.core.bags import Bags as Bags
    from milgpu.core.batches import collate as collate
    from milgpu.core.dataset import Dataset as Dataset
    from milgpu.core.registry import register as register
    from milgpu.data.public.catalogue import fetch as fetch
    from milgpu.data.reading import read as read
    from milgpu.evaluation.importance import feature_importance as feature_importance
    from milgpu.evaluation.reasons import reasons as reasons
    from milgpu.evaluation.scoring import scorer as scorer
    from milgpu.evaluation.suggestions import suggest as suggest
    from milgpu.evaluation.validation import cross_validate as cross_validate
    from milgpu.evaluation.validation import evaluate as evaluate
    from milgpu.learners.meta.average import Averaged as Averaged
    from milgpu.learners.meta.search import BagSearchCV as BagSearchCV
    from milgpu.learners.meta.transformer import InstanceTransformer as InstanceTransformer
    from milgpu.learners.saving import load as load
    from milgpu.learners.saving import save as save
    from milgpu.runtime.errors import InputError as InputError

__version__ = VERSION

_HOMES = {
    "Averaged": "learners.meta.average",
    "BagSearchCV": "learners.meta.search",
    "Bags": "core.bags",
    "Dataset": "core.dataset",
    "InputError": "runtime.errors",
    "InstanceTransformer": "learners.meta.transformer",
    "collate": "core.batches",
    "cross_validate": "evaluation.validation",
    "evaluate": "evaluation.validation",
    "feature_importance": "evaluation.importance",
    "fetch": "data.public.catalogue",
    "load": "learners.saving",
    "read": "data.reading",
    "reasons": "evaluation.reasons",
    "register": "core.registry",
    "save": "learners.saving",
    "scorer": "evaluation.scoring",
    "suggest": "evaluation.suggestions",
}
__all__ = list(_HOMES)
_PACKAGES = ("core", "data", "evaluation", "learners", "nn", "runtime", "solvers", "storage")


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"milgpu.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"milgpu.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_PACKAGES})
