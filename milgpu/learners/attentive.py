"""The learners round the attention networks of `milgpu.nn`, whose modules give the formulas and the papers."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from milgpu.core.bags import BagsLike
from milgpu.core.rules import BOOLEAN, FRACTION, Rule, at_least
from milgpu.learners.base import with_parameters
from milgpu.learners.deep import DeepLearner
from milgpu.nn import ABMILNetwork, CLAMNetwork, ConjunctiveNetwork, DSMILNetwork, MILNetwork, TransMILNetwork


class AttentiveLearner(DeepLearner):
    def attention(self, bags: BagsLike) -> np.ndarray:
        """How much each instance counts in its bag, in row order. For which class, `instance_scores` says."""
        return self.all_scores(bags)["attention"]


@with_parameters
class ABMIL(AttentiveLearner):
    """Attention pooling, gated or plain."""

    attention_width: int = 128
    gated: bool = True
    _rules: ClassVar[dict[str, Rule]] = DeepLearner._rules | {"attention_width": at_least(1), "gated": BOOLEAN}

    def _build(self, outputs: int) -> MILNetwork:
        return ABMILNetwork(*self._encoder(), outputs, self.attention_width, self.gated)


class Conjunctive(ABMIL):
    """The mean of attention times class score, so that each instance's score is its own share of the bag's."""

    def _build(self, outputs: int) -> MILNetwork:
        return ConjunctiveNetwork(*self._encoder(), outputs, self.attention_width, self.gated)


@with_parameters
class DSMIL(AttentiveLearner):
    """The best instance, and attention by likeness to it."""

    attention_width: int = 128
    _rules: ClassVar[dict[str, Rule]] = DeepLearner._rules | {"attention_width": at_least(1)}

    def _build(self, outputs: int) -> MILNetwork:
        return DSMILNetwork(*self._encoder(), outputs, self.attention_width)


@with_parameters
class CLAM(AttentiveLearner):
    """Gated attention with an instance clustering loss: CLAM-SB, or with `multi_branch` CLAM-MB."""

    attention_width: int = 128
    multi_branch: bool = False
    k: int = 8
    bag_weight: float = 0.7
    subtyping: bool = False
    _rules: ClassVar[dict[str, Rule]] = DeepLearner._rules | {
        "attention_width": at_least(1),
        "multi_branch": BOOLEAN,
        "k": at_least(1),
        "bag_weight": FRACTION,
        "subtyping": BOOLEAN,
    }

    def _build(self, outputs: int) -> MILNetwork:
        encoder, width = self._encoder()
        own = self.attention_width, self.multi_branch, self.k, self.bag_weight, self.subtyping
        return CLAMNetwork(encoder, width, outputs, *own)


@with_parameters
class TransMIL(AttentiveLearner):
    """A transformer over a bag. With `ordered`, the order of its instances matters, as in the paper."""

    hidden: Sequence[int] = (256,)
    dropout: float = 0.1
    lr: float = 2e-4
    heads: int = 8
    landmarks: int = 128
    ordered: bool = False
    _rules: ClassVar[dict[str, Rule]] = DeepLearner._rules | {
        "heads": at_least(1),
        "landmarks": at_least(1),
        "ordered": BOOLEAN,
    }

    def _build(self, outputs: int) -> MILNetwork:
        return TransMILNetwork(*self._encoder(), outputs, self.heads, self.landmarks, self.ordered)
