"""The deep learners that weigh a bag's instances by attention. Their networks are in `milgpu.nn`."""

from collections.abc import Sequence

from torch import nn

from milgpu.core.rules import BOOLEAN, FRACTION, at_least
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.deep.learner import DeepLearner
from milgpu.nn import ABMILNetwork, CLAMNetwork, ConjunctiveNetwork, DSMILNetwork, MILNetwork, TransMILNetwork
from milgpu.nn.scorers import CovariateEncoder

WITH_ATTENTION = DeepLearner.capabilities.extended(attention=True)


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
