"""A transformer over the instances of a bag."""

from collections.abc import Sequence

from torch import nn

from milgpu.core.rules import BOOLEAN, at_least
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.deep.learner import AttentiveLearner
from milgpu.nn import MILNetwork, TransMILNetwork
from milgpu.nn.scorers import CovariateEncoder


@with_parameters
class TransMIL(AttentiveLearner):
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

    def _passing_covariates(self, encoder: nn.Module, width: int) -> tuple[nn.Module, int]:
        """The heads must divide the width. Under layer normalisation, the usual gain would drown the embedding."""
        scaler = self._covariate_scaler()
        if scaler is None:
            return encoder, width
        padding = -scaler.width % self.heads
        return CovariateEncoder(encoder, width, scaler.width, padding, gain=4.0), width + scaler.width + padding

    def _build(self, outputs: int) -> MILNetwork:
        encoder, width = self._encoder()
        return TransMILNetwork(encoder, width, outputs, self.heads, self.landmarks, self.ordered)
