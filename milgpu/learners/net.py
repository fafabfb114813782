"""Networks that score each instance by itself: under an aggregator, or on inherited labels."""

import copy
import math
from collections.abc import Callable
from typing import ClassVar

import numpy as np
import torch
from torch import nn

from milgpu.core.bags import Bags
from milgpu.core.rules import Rule, one_of
from milgpu.learners.base import with_parameters
from milgpu.learners.deep import MODULE, DeepLearner, made, probe
from milgpu.nn import BagNetwork, LinearScorer, MILNetwork, NoisyOrAggregator, SILNetwork
from milgpu.nn.aggregators import AGGREGATORS
from milgpu.runtime.errors import InputError


@with_parameters
class InstanceLearner(DeepLearner):
    """
    Parameters
    ----------
    scorer : "mlp" is the encoder and a linear head, and "linear" that head alone. Or a module from instances to
        logits, one for two classes and else one for each, or a function of the numbers of features and of logits
        that makes one. An `encoder` that is given comes before any of these.
    """

    scorer: str | nn.Module | Callable[[int, int], nn.Module] = "mlp"
    _rules: ClassVar[dict[str, Rule]] = DeepLearner._rules | {"scorer": one_of("mlp", "linear") | MODULE}

    def _scorer(self, outputs: int) -> nn.Module:
        encoded = self.scorer == "mlp" or self.encoder is not None
        encoder, width = self._encoder() if encoded else (nn.Identity(), self.n_features_in_)
        if isinstance(self.scorer, str):
            return nn.Sequential(encoder, LinearScorer(width, outputs))
        head = made(self.scorer, width, outputs)
        if (shape := probe(head, width, "scorer") or (1,)) != (outputs,):
            raise InputError(f"for {len(self.classes_)} classes the scorer must give {outputs} logits, not {shape}")
        return nn.Sequential(encoder, head)


@with_parameters
class Net(InstanceLearner):
    """Any instance scorer under any aggregator, trained on the bags' log loss.

    Parameters
    ----------
    aggregator : "max", "noisy_or", "mean", "logsumexp", "softmax" or "topk", or an `Aggregator`.
    """

    aggregator: str | nn.Module = "logsumexp"
    _rules: ClassVar[dict[str, Rule]] = InstanceLearner._rules | {
        "aggregator": one_of(*AGGREGATORS) | Rule("an Aggregator", lambda value: isinstance(value, nn.Module))
    }

    def _build(self, outputs: int) -> MILNetwork:
        given = self.aggregator
        return BagNetwork(
            self._scorer(outputs), AGGREGATORS[given]() if isinstance(given, str) else copy.deepcopy(given)
        )

    def _start(self, network: MILNetwork, sizes: np.ndarray) -> None:
        """From any higher bias, noisy-OR is certain that every large bag is positive."""
        if isinstance(network.aggregator, NoisyOrAggregator) and isinstance(self.scorer, str):
            with torch.no_grad():
                network.get_parameter("scorer.1.bias").sub_(math.log(sizes.mean()))


@with_parameters
class SILNet(InstanceLearner):
    """Single-instance learning for networks: every instance takes its bag's label, and counts the same."""

    def _build(self, outputs: int) -> MILNetwork:
        return SILNetwork(self._scorer(outputs))

    def _examples(self, bags: Bags) -> np.ndarray:
        return bags.sizes.astype(np.float64)
