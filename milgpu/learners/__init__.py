"""The estimators. Every class in `LEARNERS` passes the contract suite, and can be named in a model file."""

from milgpu.learners.attentive import ABMIL, CLAM, DSMIL, Conjunctive, TransMIL
from milgpu.learners.base import BagClassifier, Learner
from milgpu.learners.citation_knn import CitationKNN
from milgpu.learners.deep import DeepLearner
from milgpu.learners.diverse_density import DD, EMDD, MDD
from milgpu.learners.ki_svm import KISVM
from milgpu.learners.mi_boost import MIBoost
from milgpu.learners.mi_smo import MISMO
from milgpu.learners.mi_svm import MISVMBag, MISVMInstance
from milgpu.learners.mi_wrapper import MIWrapper
from milgpu.learners.mica import MICA
from milgpu.learners.milr import MILR
from milgpu.learners.minnd import MINND
from milgpu.learners.net import Net, SILNet
from milgpu.learners.one_sided import OneSided
from milgpu.learners.optimal_ball import OptimalBall
from milgpu.learners.sil import SIL, SILLogistic
from milgpu.learners.sil_wrapper import SILWrapper
from milgpu.learners.simple_mi import SimpleMI
from milgpu.learners.threshold import Thresholded
from milgpu.learners.tld import TLD, TLDSimple
from milgpu.learners.trees import C45, Stump

__all__ = [
    "ABMIL",
    "C45",
    "CLAM",
    "DD",
    "DSMIL",
    "EMDD",
    "KISVM",
    "MDD",
    "MICA",
    "MILR",
    "MINND",
    "MISMO",
    "SIL",
    "TLD",
    "BagClassifier",
    "CitationKNN",
    "Conjunctive",
    "DeepLearner",
    "Learner",
    "MIBoost",
    "MISVMBag",
    "MISVMInstance",
    "MIWrapper",
    "Net",
    "OneSided",
    "OptimalBall",
    "SILLogistic",
    "SILNet",
    "SILWrapper",
    "SimpleMI",
    "Stump",
    "TLDSimple",
    "Thresholded",
    "TransMIL",
]

LEARNERS: dict[str, type[BagClassifier]] = {
    name: kind
    for name in __all__
    if issubclass(kind := globals()[name], BagClassifier) and kind not in (BagClassifier, DeepLearner, Learner)
}
