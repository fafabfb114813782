"""The dual-stream network."""

from milgpu.core.rules import at_least
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.deep.learner import AttentiveLearner
from milgpu.nn import DSMILNetwork, MILNetwork


@with_parameters
class DSMIL(AttentiveLearner):
    """The mean of two streams: the bag's highest-scoring instance, and attention by similarity to that instance.

    References
    ----------
    Li, Li and Eliceiri, "Dual-stream multiple instance learning network for whole slide image classification with
    self-supervised contrastive learning", CVPR 2021.
    """

    attention_width: int = parameter(
        default=128, allowed=at_least(1), help="The length of the query vectors whose similarity gives the attention."
    )

    def _build(self, outputs: int) -> MILNetwork:
        encoder, width = self._encoder()
        return DSMILNetwork(encoder, width, outputs, self.attention_width)
