"""Which learners `Auto` tries, by its goal and effort, and by the size and the kind of the data."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from milgpu.core.bags import Bags
from milgpu.core.targets import Target
from milgpu.learners.base import BagClassifier, Learner
from milgpu.learners.deep.networks import ABMIL, CLAM, DSMIL, Net
from milgpu.learners.linear.logistic import MILR
from milgpu.learners.svm.embedding import MILES, MInD
from milgpu.learners.svm.mi_svm import MISVMBag
from milgpu.learners.svm.on_bags import SummarySVM
from milgpu.learners.svm.set_kernels import MISMO, MIGraph
from milgpu.learners.svm.sil import SIL
from milgpu.learners.trees.extra_trees import SILForest, SummaryForest

EFFORTS = ("quick", "normal", "thorough")
TREES = {"quick": 60, "normal": 150, "thorough": 400}
MOST_VALUES = 2**26  # of all instances. With more, only networks are tried, which stream their bags.
MOST_INSTANCES = 15_000  # for the learners that compare all pairs of instances
MOST_BAGS = 5_000  # for those that hold a matrix of all pairs of bags
MOST_SUMMARIES = 20_000  # for the exact SVM on them
LANDMARKS = 500
PROTOTYPES = 2_000
TREE_ROWS = 10_000

NAMES: dict[type[Learner], str] = {
    ABMIL: "abmil",
    CLAM: "clam",
    DSMIL: "dsmil",
    MIGraph: "mi_graph",
    MILES: "miles",
    MILR: "milr",
    MInD: "mind",
    MISMO: "mi_smo",
    MISVMBag: "mi_svm_bag",
    Net: "net",
    SIL: "sil",
    SILForest: "sil_forest",
    SummaryForest: "summary_forest",
    SummarySVM: "summary_svm",
}
_BY_DISTANCES = (MIGraph, MILES, MInD, MISMO, MISVMBag, SIL)  # between instances


@dataclass(frozen=True)
class Entry:
    """A learner, the least effort at which it is tried, and its settings. Those of one class stand together."""

    kind: type[Learner]
    effort: str
    settings: dict[str, Any] = field(default_factory=dict)


FOR_BAGS = (
    Entry(SummaryForest, "quick"),
    Entry(SummarySVM, "quick"),
    Entry(SummarySVM, "normal", {"sharpness": 0.25}),
    Entry(SummarySVM, "thorough", {"C": 1.0}),
    Entry(MISMO, "quick", {"C": 10.0}),
    Entry(MIGraph, "quick"),
    Entry(MIGraph, "thorough", {"sharpness": 4.0}),
    Entry(MILES, "quick", {"penalty": "l2"}),
    Entry(MILES, "thorough", {"penalty": "l2", "sharpness": 4.0}),
    Entry(MInD, "normal"),
    Entry(SILForest, "normal"),
    Entry(SILForest, "normal", {"pooling": "max"}),
    Entry(MISVMBag, "normal"),
    Entry(MISVMBag, "normal", {"C": 10.0}),
    Entry(MILR, "quick", {"C": 0.1}),
    Entry(MILR, "normal"),
    Entry(MILR, "thorough", {"C": 0.01}),
    Entry(ABMIL, "normal"),
    Entry(Net, "thorough", {"aggregator": "noisy_or"}),
)
FOR_INSTANCES = (
    Entry(SILForest, "quick", {"pooling": "max"}),
    Entry(SILForest, "quick"),
    Entry(MILR, "quick", {"C": 0.1}),
    Entry(MIGraph, "quick"),
    Entry(MInD, "thorough"),
    Entry(SummaryForest, "normal"),
    Entry(MISVMBag, "normal"),
    Entry(Net, "normal", {"aggregator": "noisy_or"}),
    Entry(ABMIL, "normal"),
)
# For numbers and for times, which few learners take, and in which a line needs a stronger penalty.
FOR_VALUES = (
    Entry(SIL, "normal"),
    Entry(MILR, "quick", {"C": 0.01}),
    Entry(MILR, "quick", {"C": 0.01, "link": "mean"}),
    Entry(MILR, "normal", {"C": 0.001, "link": "mean"}),
)
FOR_STREAMS = (
    Entry(ABMIL, "quick"),
    Entry(Net, "normal", {"aggregator": "max"}),
    Entry(CLAM, "thorough"),
    Entry(DSMIL, "thorough"),
)


def is_streamed(bags: Bags) -> bool:
    """Whether some bags are too large for the learners that hold several copies of them in memory."""
    return bags.n_instances * bags.n_features > MOST_VALUES


def choose_portfolio(bags: Bags, target: Target, goal: str, effort: str) -> dict[str, BagClassifier]:
    """The unfitted learners that suit some training bags, by names such as "mi_smo C=10.0"."""
    portfolio: dict[str, BagClassifier] = {}
    for entry in _entries(bags, target, goal, effort):
        limits = _limits(entry.kind, bags, target)
        if limits is None:
            continue
        settings = entry.settings | limits
        name = " ".join([NAMES[entry.kind], *(f"{key}={value}" for key, value in settings.items())])
        if entry.kind in (SILForest, SummaryForest):
            settings |= {"trees": TREES[effort], "max_rows": TREE_ROWS}
        portfolio[name] = entry.kind(**settings)
    return portfolio


def _entries(bags: Bags, target: Target, goal: str, effort: str) -> Iterator[Entry]:
    """Those that take the target and the covariates."""
    entries: tuple[Entry, ...] = FOR_BAGS if goal == "bags" else FOR_INSTANCES
    if is_streamed(bags):
        entries = FOR_STREAMS
    elif not target.has_probabilities and goal == "bags":
        entries += FOR_VALUES
    for entry in entries:
        can = entry.kind.capabilities
        takes_data = can.takes(target) and (bags.covariates is None or can.covariates)
        if takes_data and EFFORTS.index(entry.effort) <= EFFORTS.index(effort):
            if entry.settings.get("aggregator") == "noisy_or" and not target.has_probabilities:
                yield Entry(entry.kind, entry.effort)  # its default aggregator suits numbers
            else:
                yield entry


def _limits(kind: type[Learner], bags: Bags, target: Target) -> dict[str, Any] | None:
    """The settings that keep a learner's time linear in many instances; None if it has none."""
    if len(bags) > (MOST_SUMMARIES if kind is SummarySVM else MOST_BAGS) and kind in (SummarySVM, MILES, MIGraph, MInD):
        return None
    if kind not in _BY_DISTANCES:
        return {}
    if bags.n_instances <= MOST_INSTANCES and len(bags) <= MOST_BAGS:
        return {}
    if kind is MILES:
        return {"max_prototypes": PROTOTYPES}
    return {"landmarks": LANDMARKS} if kind in (MISMO, MISVMBag) and target.has_probabilities else None
