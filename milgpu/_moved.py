"""The one table that keeps the import paths of earlier releases alive. New code imports from the new paths."""

import importlib
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Paths are below `milgpu`. An old module has the modules that now hold its names.
# A `module:name` is a name that was changed, or that left a module which is still there.
MOVED: dict[str, list[str]] = {
    "bags": ["core.bags", "core.dataset"],
    "bags:pieces": ["core.bags:micro_batches"],
    "checkpoints": ["storage.checkpoints"],
    "command": ["cli.command", "cli.jobs"],
    "data.assembly:without_label_copies": ["data.leaks:without_label_copies"],
    "data.catalogue": ["data.public.catalogue"],
    "data.download": ["data.public.download"],
    "data.gaussian": ["data.synthetic.gaussian"],
    "data.generative": ["data.synthetic.generative"],
    "data.generators": ["data.synthetic.generators"],
    "data.sival": ["data.public.sival"],
    "data.slides.files:SUFFIXES": ["data.slides.folders:SUFFIXES"],
    "data.slides.files:find_files": ["data.slides.folders:find_files"],
    "data.slides.tables": ["data.cohorts.ids", "data.cohorts.splits"],
    "data.tables.columns:log": ["data.tables.features:log"],
    "data.uci": ["data.public.uci"],
    "device": ["runtime.device"],
    "errors": ["runtime.errors"],
    "evaluation.metrics": ["core.metrics", "core.targets"],
    "evaluation.search": ["learners.meta.search"],
    "evaluation.spaces": ["core.spaces"],
    "files": ["runtime.files"],
    "fingerprint": ["storage.fingerprint"],
    "jit": ["runtime.compiling"],
    "labels": ["core.labels", "core.targets"],
    "lazy": ["core.lazy"],
    "learners.alternation": ["learners.svm.alternation", "learners.svm.examples"],
    "learners.attentive": [
        "learners.deep.abmil",
        "learners.deep.conjunctive",
        "learners.deep.dsmil",
        "learners.deep.clam",
        "learners.deep.transmil",
    ],
    "learners.base": ["core.splits", "core.parameters", "storage.encoding"],
    "learners.citation_knn": ["learners.neighbours.citation_knn"],
    "learners.deep": ["learners.deep.learner", "learners.deep.parameters"],
    "learners.deep:AUTO_FEWEST": ["learners.deep.learner:EARLIER_FEWEST"],
    "learners.diverse_density": ["learners.density.diverse_density", "learners.density.dd", "learners.density.emdd"],
    "learners.diverse_density:HEAT": ["learners.density.diverse_density:STAGE_ITERATIONS"],
    "learners.kernel": ["learners.svm.kernel"],
    "learners.ki_svm": ["learners.svm.ki_svm"],
    "learners.logistic": ["learners.linear.logistic"],
    "learners.logistic:MOST_LOGITS": ["solvers.logistic:MOST_LOGITS"],
    "learners.mi_boost": ["learners.reductions.mi_boost"],
    "learners.mi_smo": ["learners.svm.mi_smo"],
    "learners.mi_svm": ["learners.svm.mi_svm"],
    "learners.mi_wrapper": ["learners.reductions.mi_wrapper"],
    "learners.mica": ["learners.svm.mica"],
    "learners.milr": ["learners.linear.milr"],
    "learners.milr:MOST_FEATURES": ["solvers.logistic:MOST_FEATURES"],
    "learners.milr:WEAK_C": ["solvers.logistic:WEAK_C"],
    "learners.minnd": ["learners.neighbours.minnd"],
    "learners.moments": ["learners.base.moments"],
    "learners.net": ["learners.deep.net"],
    "learners.one_sided": ["learners.linear.one_sided"],
    "learners.optimal_ball": ["learners.neighbours.optimal_ball"],
    "learners.reduction": ["learners.reductions.reduction"],
    "learners.rules": ["core.rules"],
    "learners.scaling": ["preprocessing.scaling"],
    "learners.sil": ["learners.svm.sil", "learners.linear.sil_logistic"],
    "learners.sil_wrapper": ["learners.reductions.sil_wrapper"],
    "learners.simple_mi": ["learners.reductions.simple_mi"],
    "learners.splits": ["core.splits"],
    "learners.threshold": ["learners.meta.threshold"],
    "learners.ties": ["training.inference"],
    "learners.tld": ["learners.density.tld"],
    "learners.trees": ["learners.trees.tree"],
    "learners.wrapper": ["learners.meta.wrapper"],
    "limits": ["runtime.limits"],
    "mistakes": ["cli.mistakes"],
    "report.run_files:score_columns": ["evaluation.frames:score_columns"],
    "modelfile": ["learners.base.saving", "storage.modelfile", "storage.encoding", "storage.registry"],
    "monitor": ["runtime.monitor"],
    "nn.segments": ["core.segments"],
    "ranks": ["runtime.processes"],
    "schema": ["core.schema"],
    "solvers.noisy_or:LEAST_DAMPING": ["solvers.logistic.hessians:LEAST_DAMPING"],
}


def find(module: str, name: str) -> Any:
    """What an earlier release had under `name` in `module`, a full path. If nothing, raise `AttributeError`."""
    path = module.removeprefix("milgpu").lstrip(".")
    submodule = f"{path}.{name}".lstrip(".")
    if f"{path}:{name}" in MOVED:
        home, _, new_name = MOVED[f"{path}:{name}"][0].partition(":")
        return getattr(importlib.import_module(f"milgpu.{home}"), new_name)
    if submodule in MOVED:
        return importlib.import_module(f"milgpu.{submodule}")
    for holder in _holders(module):
        if name in vars(holder) and not name.startswith("__"):
            return vars(holder)[name]
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


def _holders(module: str) -> list[ModuleType]:
    return [importlib.import_module(f"milgpu.{home}") for home in MOVED.get(module.removeprefix("milgpu."), [])]


def _add_fallback(module: ModuleType) -> None:
    """A module's own `__getattr__` keeps the names in its `__all__`."""
    own = vars(module).get("__getattr__")
    exported = vars(module).get("__all__", ())
    vars(module)["__getattr__"] = lambda name: own(name) if own and name in exported else find(module.__name__, name)


class _OldPathLoader:
    """Loads a module that is gone: as the very module that it became, or as a view of those that it was split into."""

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        holders = _holders(module.__name__)
        prefix = f"{module.__name__.removeprefix('milgpu.')}:"
        renamed = {key.removeprefix(prefix) for key in MOVED if key.startswith(prefix)}
        if len(holders) == 1 and not renamed:
            sys.modules[module.__name__] = holders[0]
            return
        names = renamed.union(*map(vars, holders))
        vars(module)["__all__"] = sorted(name for name in names if not name.startswith("_"))
        _add_fallback(module)


class _FallbackLoader:
    """Loads a module that is still there with its own loader, and lets it fall back on the table."""

    def __init__(self, loader: Any) -> None:
        self.loader = loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.loader.exec_module(module)
        _add_fallback(module)


class _Finder:
    """Answers `import` for the modules in the table, and for the packages that held them."""

    def __init__(self) -> None:
        modules = {f"milgpu.{key.partition(':')[0]}" for key in MOVED}
        self.modules = modules | {module.rpartition(".")[0] for module in modules}

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if name not in self.modules:
            return None
        spec: Any = PathFinder.find_spec(name, path)
        if spec is None:
            return ModuleSpec(name, _OldPathLoader())  # type: ignore[arg-type]
        spec.loader = _FallbackLoader(spec.loader)
        return spec


def install() -> None:
    """Make the old paths importable."""
    sys.meta_path.insert(0, _Finder())
