"""Networks that score each instance by itself: under an aggregator, or on inherited labels."""

import copy
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from milgpu.core.bags import Bags
from milgpu.core.rules import Rule, one_of
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.deep.learner import DeepLearner
from milgpu.learners.deep.parts import MODULE, made, probe
from milgpu.nn import BagNetwork, LinearScorer, MaxAggregator, MILNetwork, NoisyOrAggregator, SILNetwork, TopKAggregator
from milgpu.nn.aggregators import AGGREGATORS
from milgpu.runtime.errors import InputError

LARGE_BAG = 100  # instances


@with_parameters
class InstanceLearner(DeepLearner):
    """The base of `Net` and `SILNet`: a deep learner with a scorer of single instances."""

    scorer: str | nn.Module | Callable[[int, int], nn.Module] = parameter(
        default="mlp",
        allowed=one_of("mlp", "linear") | MODULE,
        help='"mlp" is the encoder and a linear head, and "linear" that head alone. A module maps instances to logits, '
        "one for two classes and else one for each; a function takes the numbers of features and of logits. An "
        "`encoder` that is given comes before any of these.",
    )

    def _set_arguments(self, part: str, changes: dict[str, Any]) -> None:
        if part == "scorer" and self.scorer == "mlp" and set(changes) <= {"hidden", "dropout"}:
            self.set_params(**changes)  # that scorer's layers are the learner's own
        else:
            super()._set_arguments(part, changes)

    def _shift(self, network: MILNetwork, logits: torch.Tensor) -> None:
        if isinstance(self.scorer, str) and isinstance(network, BagNetwork):  # a user's scorer starts as it was given
            with torch.no_grad():
                network.get_parameter("scorer.1.bias").add_(logits)

    def _scorer(self, outputs: int) -> nn.Module:
        if self.scorer == "mlp" or self.encoder is not None:
            encoder, width = self._encoder()
        else:
            encoder, width = self._passing_covariates(nn.Identity(), self.n_features_in_)
        if isinstance(self.scorer, str):
            return nn.Sequential(encoder, LinearScorer(width, outputs))
        head = made(self.scorer, width, outputs)
        shape = probe(head, width, "scorer") or (1,)
        if shape != (outputs,):
            raise InputError(f"for these labels the scorer must give {outputs} logits, not {shape}")
        return nn.Sequential(encoder, head)


@with_parameters
class Net(InstanceLearner):
    """Any instance scorer under any aggregator, trained on the bags' log loss: mi-Net.

    The arguments of either can be set and searched, as in `aggregator__r` and `scorer__hidden`.

    References
    ----------
    Wang, Yan, Tang, Bai and Liu, "Revisiting multiple instance neural networks", Pattern Recognition 74, 2018.
    """

    aggregator: str | nn.Module = parameter(
        default="logsumexp",
        allowed=one_of(*AGGREGATORS) | Rule("an Aggregator", lambda value: isinstance(value, nn.Module)),
        help="Turns the logits of a bag's instances into the bag's.",
    )

    def _set_arguments(self, part: str, changes: dict[str, Any]) -> None:
        if part == "aggregator":
            self.aggregator = self._new_aggregator()
        super()._set_arguments(part, changes)

    def _new_aggregator(self) -> nn.Module:
        self._rules["aggregator"].check("aggregator", self.aggregator)
        return AGGREGATORS[self.aggregator]() if isinstance(self.aggregator, str) else copy.deepcopy(self.aggregator)

    def _build(self, outputs: int) -> MILNetwork:
        return BagNetwork(self._scorer(outputs), self._new_aggregator())

    def _start(self, network: MILNetwork, sizes: np.ndarray) -> None:
        with torch.no_grad():
            if isinstance(network.aggregator, NoisyOrAggregator) and isinstance(self.scorer, str):
                # From any higher bias, noisy-OR is certain that every large bag is positive.
                network.get_parameter("scorer.1.bias").sub_(math.log(sizes.mean()))
            selects = isinstance(network.aggregator, MaxAggregator | TopKAggregator)
            if selects and self.scorer == "mlp" and self.encoder is None and sizes.mean() >= LARGE_BAG:
                # Only the best instances get a gradient, so a positive one that starts low is never found. Positive
                # weights on ReLU units put the unusual instances first.
                network.get_parameter("scorer.1.weight").abs_()


@with_parameters
class SILNet(InstanceLearner):
    """Single-instance learning for networks: every instance takes its bag's label, and counts the same.

    A bag scores as its best instance; for regression and survival, as the mean of their values or hazards.

    References
    ----------
    Doran and Ray, "Learning instance concepts from multiple-instance data with bags as distributions", AAAI 2014.
    """

    def _build(self, outputs: int) -> MILNetwork:
        return SILNetwork(self._scorer(outputs), AGGREGATORS[self.target_.pooling]())

    def _examples(self, bags: Bags) -> np.ndarray:
        return bags.sizes.astype(np.float64)
