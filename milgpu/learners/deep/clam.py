"""Clustering-constrained attention."""

from milgpu.core.rules import BOOLEAN, FRACTION, at_least
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.deep.learner import AttentiveLearner
from milgpu.nn import CLAMNetwork, MILNetwork


@with_parameters
class CLAM(AttentiveLearner):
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

    def _build(self, outputs: int) -> MILNetwork:
        encoder, width = self._encoder()
        return CLAMNetwork(
            encoder, width, outputs, self.attention_width, self.multi_branch, self.k, self.bag_weight, self.subtyping
        )
