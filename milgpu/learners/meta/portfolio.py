"""Which learners `Auto` tries, by its goal and effort, and by the size and the kind of the data."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from milgpu.core.bags import Bags, SparseBags
from milgpu.core.lazy import LazyBags
from milgpu.core.targets import Target
from milgpu.learners.base import BagClassifier, Learner
from milgpu.learners.deep.networks import ABMIL, CLAM, DSMIL, Net
from milgpu.learners.linear.logistic import MILR
from milgpu.learners.svm.embedding import MILES, MInD
from milgpu.learners.svm.mi_svm import MISVMBag
from milgpu.learners.svm.on_bags import SummarySVM
from milgpu.learners.svm.set_kernels import MISMO, MIGraph
from milgpu.learners.svm.sil import SIL
from milgpu.learners.trees.boosted import BoostedTrees
from milgpu.learners.trees.extra_trees import SILForest, SummaryForest
from milgpu.preprocessing.preprocessor import DENSE_BYTES
from milgpu.runtime.limits import most_bytes

EFFORTS = ("quick", "normal", "thorough")
TREES = {"quick": 40, "normal": 100, "thorough": 400}  # on bags. A forest on instances has half as many.
TREE_ROWS = 5_000
# Numbers of instances, up to which a costly member is tried. So the time of a fit grows about linearly.
SMALL = 3_000
MEDIUM = 8_000
LARGE = 50_000
THOROUGH_FACTOR = 4  # on those
USUAL_FEATURES = 256  # with more, those shrink so that comparing all pairs costs the same
MOST_BAGS = 5_000  # for the learners that hold a matrix of all pairs of bags
MOST_VALUES = 2**26  # of all instances. With more, slides get only networks, which stream their bags.
LANDMARKS = 300
PROTOTYPES = 1_000

NAMES: dict[type[Learner], str] = {
    ABMIL: "abmil",
    BoostedTrees: "boosted_trees",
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
_OF_BAG_PAIRS = (MIGraph, MILES, MInD, MISMO, SummarySVM)
_SMALL_ABMIL = {"hidden": (64,), "attention_width": 32, "dropout": 0.2, "epochs": 15, "batch_size": 16, "lr": 2e-3}


@dataclass(frozen=True)
class Entry:
    """A learner that `Auto` may try. Those of one class stand together.

    Attributes
    ----------
    kind : class
    effort : str
        The least at which it is tried.
    settings : dict
    most : float
        The most instances on which it is tried.
    trust : float
        For the goal of instances, its weight among members that bag labels do not tell apart.
    """

    kind: type[Learner]
    effort: str
    settings: dict[str, Any] = field(default_factory=dict)
    most: float = math.inf
    trust: float = 1.0


class Choice(NamedTuple):
    """An unfitted member, and its `Entry.trust`."""

    learner: BagClassifier
    trust: float = 1.0


FOR_BAGS = (
    Entry(BoostedTrees, "quick"),
    Entry(SummaryForest, "quick"),
    Entry(SummarySVM, "quick"),
    Entry(SummarySVM, "normal", {"sharpness": 0.25}, MEDIUM),
    Entry(SummarySVM, "thorough", {"C": 1.0}, MEDIUM),
    Entry(MISMO, "quick", {"C": 10.0}, LARGE),
    Entry(MIGraph, "quick", {}, MEDIUM),
    Entry(MIGraph, "thorough", {"sharpness": 4.0}, MEDIUM),
    Entry(MILES, "quick", {"penalty": "l2"}, MEDIUM),
    Entry(MILES, "thorough", {"penalty": "l2", "sharpness": 4.0}, MEDIUM),
    Entry(MInD, "normal", {}, MEDIUM),
    Entry(SILForest, "normal", {}, SMALL),
    Entry(SILForest, "normal", {"pooling": "max"}, SMALL),
    Entry(MISVMBag, "normal", {}, SMALL),
    Entry(MISVMBag, "normal", {"C": 10.0}, SMALL),
    Entry(MILR, "quick"),
    Entry(MILR, "normal", {"C": 0.1}, LARGE),
    Entry(MILR, "thorough", {"C": 0.01}),
    Entry(ABMIL, "normal", {}, SMALL),
    Entry(Net, "thorough", {"aggregator": "noisy_or"}, LARGE),
)
FOR_INSTANCES = (
    Entry(BoostedTrees, "quick", trust=3.0),
    Entry(MILR, "quick"),
    Entry(MILR, "normal", {"C": 0.1}, LARGE),
    Entry(MILR, "thorough", {"C": 0.3, "link": "softmax"}),
    Entry(SILForest, "normal", {"pooling": "max"}, LARGE),
    Entry(MISVMBag, "thorough", {}, MEDIUM),
    Entry(Net, "thorough", {}, LARGE),
)
# For numbers and for times, which few learners take, and in which a line needs a stronger penalty.
FOR_VALUES = (
    Entry(SIL, "normal", {}, MEDIUM),
    Entry(MILR, "quick", {"C": 0.01}),
    Entry(MILR, "quick", {"C": 0.01, "link": "mean"}),
    Entry(MILR, "normal", {"C": 0.001, "link": "mean"}),
)
FOR_SPARSE_ROWS = (
    Entry(BoostedTrees, "quick"),
    Entry(MILR, "quick"),
    Entry(MILR, "quick", {"link": "mean"}),
    Entry(SILForest, "thorough"),
)
FOR_STREAMS = (
    Entry(ABMIL, "quick"),
    Entry(Net, "normal", {"aggregator": "max"}),
    Entry(CLAM, "thorough"),
    Entry(DSMIL, "thorough"),
)


def is_streamed(bags: Bags) -> bool:
    """Whether some bags are for the networks alone: very large, and not a narrow table that fits in memory."""
    n_values = bags.n_instances * bags.n_features
    if isinstance(bags, SparseBags) or n_values <= MOST_VALUES:
        return False
    is_table = not isinstance(bags, LazyBags) and bags.n_features <= USUAL_FEATURES
    return not is_table or DENSE_BYTES * n_values > most_bytes()


def choose_portfolio(bags: Bags, target: Target, goal: str, effort: str) -> dict[str, Choice]:
    """The learners that suit some training bags, by names such as "mi_smo C=10.0"."""
    portfolio = {}
    width = 1 if isinstance(bags, SparseBags) else max(1, bags.n_features / USUAL_FEATURES)
    size = bags.n_instances * width**0.5 / (THOROUGH_FACTOR if effort == "thorough" else 1)
    for entry in _entries(bags, target, goal, effort):
        if size > entry.most or (entry.kind in _OF_BAG_PAIRS and len(bags) > MOST_BAGS):
            continue
        settings = entry.settings.copy()
        if entry.kind is MISMO and size > MEDIUM:
            if not target.has_probabilities:
                continue
            settings["landmarks"] = LANDMARKS
        name = " ".join([NAMES[entry.kind], *(f"{key}={value}" for key, value in settings.items())])
        portfolio[name] = Choice(entry.kind(**settings, **_budget(entry.kind, bags, effort)), entry.trust)
    return portfolio


def _entries(bags: Bags, target: Target, goal: str, effort: str) -> Iterator[Entry]:
    """Those that take the target and the covariates."""
    entries: tuple[Entry, ...] = FOR_BAGS if goal == "bags" else FOR_INSTANCES
    if isinstance(bags, SparseBags):
        entries = FOR_SPARSE_ROWS
    elif is_streamed(bags):
        entries = FOR_STREAMS
    elif not target.has_probabilities and goal == "bags":
        entries += FOR_VALUES
    for entry in entries:
        can = entry.kind.capabilities
        takes_data = can.takes(target) and (bags.covariates is None or can.covariates)
        if takes_data and EFFORTS.index(entry.effort) <= EFFORTS.index(effort):
            if entry.settings.get("aggregator") == "noisy_or" and not target.has_probabilities:
                yield replace(entry, settings={})  # its default aggregator suits numbers
            else:
                yield entry


def _budget(kind: type[Learner], bags: Bags, effort: str) -> dict[str, Any]:
    """The settings that only bound a learner's work, and so are no part of its name."""
    if kind in (SILForest, SummaryForest):
        return {"trees": TREES[effort] // (2 if kind is SILForest else 1), "max_rows": TREE_ROWS}
    if kind is MILES and bags.n_instances > SMALL:
        return {"max_prototypes": PROTOTYPES}
    if kind is ABMIL and effort != "thorough" and not is_streamed(bags):
        return _SMALL_ABMIL
    return {}
