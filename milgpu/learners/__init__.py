"""The estimators. Every class in `LEARNERS` passes the contract suite, and can be named in a model file."""

from milgpu.learners.base import BagClassifier, Learner
from milgpu.learners.milr import MILR
from milgpu.learners.sil import SIL, SILLogistic
from milgpu.learners.sil_wrapper import SILWrapper

__all__ = ["MILR", "SIL", "BagClassifier", "Learner", "SILLogistic", "SILWrapper"]

LEARNERS: dict[str, type[BagClassifier]] = {
    name: globals()[name] for name in __all__ if name not in ("BagClassifier", "Learner")
}
