"""The estimators. A class that is exported here can be saved, and is picked up by the contract suite."""

from milgpu.core.registry import storable
from milgpu.learners.base import BagClassifier, Learner
from milgpu.learners.deep.learner import DeepLearner
from milgpu.learners.deep.networks import ABMIL, CLAM, DSMIL, Conjunctive, Net, SILNet, SmMIL, TransMIL
from milgpu.learners.density.dd_svm import DDSVM
from milgpu.learners.density.diverse_density import DD, EMDD, MDD
from milgpu.learners.density.tld import TLD, TLDSimple
from milgpu.learners.linear.logistic import MILR, SILLogistic
from milgpu.learners.linear.one_sided import BlumKalai, OneSided
from milgpu.learners.meta.auto import Auto, one_threshold_to_cuts
from milgpu.learners.meta.bagging import MIEnsemble
from milgpu.learners.meta.calibration import Calibrated
from milgpu.learners.meta.smoothing import Smoothed
from milgpu.learners.meta.threshold import Thresholded
from milgpu.learners.neighbours.citation_knn import CitationKNN
from milgpu.learners.neighbours.minnd import MINND
from milgpu.learners.neighbours.optimal_ball import OptimalBall
from milgpu.learners.reductions.reduction import MIBoost, MIWrapper, SILWrapper, SimpleMI
from milgpu.learners.rules.apr import APR
from milgpu.learners.rules.ripper import RIPPERMI
from milgpu.learners.rules.rule_set import MIRI
from milgpu.learners.svm.embedding import MILES, MInD
from milgpu.learners.svm.ki_svm import KISVM
from milgpu.learners.svm.mi_svm import MICA, MISVMBag, MISVMInstance
from milgpu.learners.svm.on_bags import SummarySVM
from milgpu.learners.svm.set_kernels import MISMO, MIGraph
from milgpu.learners.svm.sil import SIL
from milgpu.learners.svm.sparse_bags import SMIL, MissSVM, SbMIL, StMIL
from milgpu.learners.trees.boosted import BoostedTrees
from milgpu.learners.trees.extra_trees import SILForest, SummaryForest
from milgpu.learners.trees.mi_trees import ID3MI, MITI
from milgpu.learners.trees.tree import C45, Stump

__all__ = [
    "ABMIL",
    "APR",
    "C45",
    "CLAM",
    "DD",
    "DDSVM",
    "DSMIL",
    "EMDD",
    "ID3MI",
    "KISVM",
    "MDD",
    "MICA",
    "MILES",
    "MILR",
    "MINND",
    "MIRI",
    "MISMO",
    "MITI",
    "RIPPERMI",
    "SIL",
    "SMIL",
    "TLD",
    "Auto",
    "BagClassifier",
    "BlumKalai",
    "BoostedTrees",
    "Calibrated",
    "CitationKNN",
    "Conjunctive",
    "DeepLearner",
    "Learner",
    "MIBoost",
    "MIEnsemble",
    "MIGraph",
    "MISVMBag",
    "MISVMInstance",
    "MIWrapper",
    "MInD",
    "MissSVM",
    "Net",
    "OneSided",
    "OptimalBall",
    "SILForest",
    "SILLogistic",
    "SILNet",
    "SILWrapper",
    "SbMIL",
    "SimpleMI",
    "SmMIL",
    "Smoothed",
    "StMIL",
    "Stump",
    "SummaryForest",
    "SummarySVM",
    "TLDSimple",
    "Thresholded",
    "TransMIL",
]

_MIGRATIONS = {Auto: [one_threshold_to_cuts]}
LEARNERS: dict[str, type[BagClassifier]] = {}  # the exported classifiers of bags, without the base classes

for _name in __all__:
    _kind = globals()[_name]
    if _kind not in (BagClassifier, DeepLearner, Learner):
        storable(_name, _MIGRATIONS.get(_kind, ()))(_kind)
        if issubclass(_kind, BagClassifier):
            LEARNERS[_name] = _kind
