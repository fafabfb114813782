"""Attention-based deep multiple-instance learning."""

from milgpu.core.rules import BOOLEAN, at_least
from milgpu.learners.base import parameter, with_parameters
from milgpu.learners.deep.learner import AttentiveLearner
from milgpu.nn import ABMILNetwork, MILNetwork


@with_parameters
class ABMIL(AttentiveLearner):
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

    def _build(self, outputs: int) -> MILNetwork:
        encoder, width = self._encoder()
        return ABMILNetwork(encoder, width, outputs, self.attention_width, self.gated)
