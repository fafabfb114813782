"""The estimators. Every class in `LEARNERS` passes the contract suite, and can be named in a model file."""

from milgpu.learners.base import BagClassifier, Learner
from milgpu.learners.ki_svm import KISVM
from milgpu.learners.mi_smo import MISMO
from milgpu.learners.mi_svm import MISVMBag, MISVMInstance
from milgpu.learners.mica import MICA
from milgpu.learners.milr import MILR
from milgpu.learners.sil import SIL, SILLogistic
from milgpu.learners.sil_wrapper import SILWrapper
from milgpu.learners.threshold import Thresholded

__all__ = [
    "KISVM",
    "MICA",
    "MILR",
    "MISMO",
    "SIL",
    "BagClassifier",
    "Learner",
    "MISVMBag",
    "MISVMInstance",
    "SILLogistic",
    "SILWrapper",
    "Thresholded",
]

LEARNERS: dict[str, type[BagClassifier]] = {
    name: globals()[name] for name in __all__ if name not in ("BagClassifier", "Learner")
}
