"""Conjunctive pooling."""

from milgpu.learners.base import with_parameters
from milgpu.learners.deep.abmil import ABMIL
from milgpu.nn import ConjunctiveNetwork, MILNetwork


@with_parameters
class Conjunctive(ABMIL):
    """A bag's logit is `mean_j a_j head(h_j)`, so that each instance's score is its own term of the bag's.

    h embeds the instances, and each weight is `a_j = sigmoid(w.(tanh(V h_j) * sigmoid(U h_j)))`.

    References
    ----------
    Early et al., "Inherently interpretable time series classification via multiple instance learning", ICLR 2024.
    """

    def _build(self, outputs: int) -> MILNetwork:
        encoder, width = self._encoder()
        return ConjunctiveNetwork(encoder, width, outputs, self.attention_width, self.gated)
