"""The deep learners, each of which is a network of `milgpu.nn` and its parameters."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import nn

from milgpu.core.bags import Bags
from milgpu.core.rules import BOOLEAN, FRACTION, Rule, at_least, one_of
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.deep.learner import DeepLearner
from milgpu.learners.deep.parts import MODULE, made
from milgpu.nn import (
    ABMILNetwork,
    BagNetwork,
    CLAMNetwork,
    ConjunctiveNetwork,
    DSMILNetwork,
    LinearScorer,
    MaxAggregator,
    MILNetwork,
    NoisyOrAggregator,
    SILNetwork,
    SmMILNetwork,
    TopKAggregator,
    TransMILNetwork,
)
from milgpu.nn.aggregators import AGGREGATORS
from milgpu.nn.scorers import CovariateEncoder
from milgpu.runtime.errors import InputError

LARGE_BAG = 100  # instances
WITH_ATTENTION = DeepLearner.capabilities.extended(attention=True)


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
        shape = self._probe(head, width, "scorer") or (1,)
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


@with_parameters
class ABMIL(DeepLearner):
    """Attention pooling: a bag's logit is `head(sum_j a_j h_j)`, where h embeds the instances.

    The weights a are a softmax over the bag of `w.(tanh(V h) * sigmoid(U h))`. An instance's score is `head(h_j)`,
    its evidence for a class; `attention` gives the weights.

    References
    ----------
    Ilse, Tomczak and Welling, "Attention-based deep multiple instance learning", ICML 2018.

    Examples
    --------
    >>> import milgpu
    >>> data = milgpu.fetch("digits")
    >>> model = ABMIL(epochs=1).fit(data.bags, data.labels)
    >>> model.predict_proba(data.bags[:3]).shape, model.attention(data.bags[:3]).shape
    ((3, 2), (30,))
    """

    attention_width: int = parameter(default=128, allowed=at_least(1), help="The number of rows of V and U.")
    gated: bool = parameter(default=True, allowed=BOOLEAN, help="Whether attention has the gate `sigmoid(U h)`.")

    capabilities = WITH_ATTENTION

    def build_network(self, encoder: nn.Module, width: int, outputs: int) -> MILNetwork:
        return ABMILNetwork(encoder, width, outputs, self.attention_width, self.gated)


@with_parameters
class Conjunctive(ABMIL):
    """A bag's logit is `mean_j a_j head(h_j)`, so that each instance's score is its own term of the bag's.

    h embeds the instances, and each weight is `a_j = sigmoid(w.(tanh(V h_j) * sigmoid(U h_j)))`.

    References
    ----------
    Early et al., "Inherently interpretable time series classification via multiple instance learning", ICLR 2024.
    """

    def build_network(self, encoder: nn.Module, width: int, outputs: int) -> MILNetwork:
        return ConjunctiveNetwork(encoder, width, outputs, self.attention_width, self.gated)


@with_parameters
class SmMIL(ABMIL):
    """Attention pooling after each embedding has been smoothed with its neighbours', by the bags' `coords`.

    It suits instances whose labels come in runs or regions, such as the slices of a scan or the tiles of a slide. An
    instance is scored in its place, so its score depends on its neighbours, though never on another bag.

    References
    ----------
    Castro-Macías, Morales-Álvarez, Wu, Molina and Katsaggelos, "Sm: enhanced localization in multiple instance learning
    for medical imaging classification", NeurIPS 2024.
    """

    steps: int = parameter(
        default=10, allowed=at_least(1), help="Of the smoothing. Each reaches one neighbour farther."
    )

    capabilities = WITH_ATTENTION.extended(coords=True)

    def build_network(self, encoder: nn.Module, width: int, outputs: int) -> MILNetwork:
        return SmMILNetwork(encoder, width, outputs, self.attention_width, self.gated, self.steps)


@with_parameters
class CLAM(DeepLearner):
    """Gated attention, with a second loss that tells a bag's most attended instances from its least attended.

    References
    ----------
    Lu, Williamson, Chen, Chen, Barbieri and Mahmood, "Data-efficient and weakly supervised computational pathology on
    whole-slide images", Nature Biomedical Engineering 5, 2021.
    """

    attention_width: int = parameter(
        default=128, allowed=at_least(1), help="The width of the attention's hidden layer."
    )
    multi_branch: bool = parameter(
        default=False, allowed=BOOLEAN, help="Whether each class has its own attention (CLAM-MB), or not (CLAM-SB)."
    )
    k: int = parameter(
        default=8,
        allowed=at_least(1),
        help="How many instances the clustering loss takes from either end. It shrinks to half of a small bag.",
    )
    bag_weight: float = parameter(
        default=0.7, allowed=FRACTION, help="The share of the bag's log loss in the total; clustering has the rest."
    )
    subtyping: bool = parameter(
        default=False,
        allowed=BOOLEAN,
        help="Whether the classes exclude one another, so that the others must reject a bag's attended instances.",
    )

    capabilities = WITH_ATTENTION

    def build_network(self, encoder: nn.Module, width: int, outputs: int) -> MILNetwork:
        return CLAMNetwork(
            encoder, width, outputs, self.attention_width, self.multi_branch, self.k, self.bag_weight, self.subtyping
        )


@with_parameters
class DSMIL(DeepLearner):
    """The mean of two streams: the bag's highest-scoring instance, and attention by similarity to that instance.

    References
    ----------
    Li, Li and Eliceiri, "Dual-stream multiple instance learning network for whole slide image classification with
    self-supervised contrastive learning", CVPR 2021.
    """

    attention_width: int = parameter(
        default=128, allowed=at_least(1), help="The length of the query vectors whose similarity gives the attention."
    )

    capabilities = WITH_ATTENTION

    def build_network(self, encoder: nn.Module, width: int, outputs: int) -> MILNetwork:
        return DSMILNetwork(encoder, width, outputs, self.attention_width)


@with_parameters
class TransMIL(DeepLearner):
    """Two layers of Nyström self-attention over a bag, with a positional convolution between; a class token answers.

    References
    ----------
    Shao et al., "TransMIL: transformer based correlated multiple instance learning for whole slide image
    classification", NeurIPS 2021.
    """

    hidden: Sequence[int] = parameter(default=(256,))
    dropout: float = parameter(default=0.1)
    lr: float = parameter(default=2e-4)
    heads: int = parameter(default=8, allowed=at_least(1), help="The number of attention heads.")
    landmarks: int = parameter(
        default=128,
        allowed=at_least(1),
        help="Of the Nyström approximation. Attention is exact for bags of up to twice as many tokens.",
    )
    ordered: bool = parameter(
        default=False,
        allowed=BOOLEAN,
        help="Whether the order of a bag's instances matters, as in the paper. If not, they are first sorted by a "
        "fixed function of their features.",
    )

    capabilities = WITH_ATTENTION

    def _passing_covariates(self, encoder: nn.Module, width: int) -> tuple[nn.Module, int]:
        """The heads must divide the width. Under layer normalisation, the usual gain would drown the embedding."""
        scaler = self._covariate_scaler()
        if scaler is None:
            return encoder, width
        padding = -scaler.width % self.heads
        return CovariateEncoder(encoder, width, scaler.width, padding, gain=4.0), width + scaler.width + padding

    def build_network(self, encoder: nn.Module, width: int, outputs: int) -> MILNetwork:
        return TransMILNetwork(encoder, width, outputs, self.heads, self.landmarks, self.ordered)
