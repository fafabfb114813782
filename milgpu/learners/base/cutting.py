"""The parameter `threshold`, and the cuts that it gives a model."""

from milgpu.core.parameters import parameter, with_parameters
from milgpu.core.rules import one_of
from milgpu.learners.base.classifier import BagClassifier


@with_parameters
class CutClassifier(BagClassifier):
    """A classifier that can move the zero of its scores to where the classes part, at each level."""

    threshold: str | None = parameter(
        default="auto",
        allowed=one_of("auto", None),
        help='"auto" fits a cut for bags and one for instances, from held-out scores and bag labels, so that a score '
        "above zero means positive at both levels. None leaves the scores as the method's paper has them. Regression "
        "and survival have no cuts.",
    )
