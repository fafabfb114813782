"""The parameters of the learners that take survival times."""

import numpy as np

from milgpu.core.bags import Bags
from milgpu.core.parameters import parameter, with_parameters
from milgpu.core.rules import at_least, one_of
from milgpu.core.targets import Hazards, Survival, Target
from milgpu.learners.base.learner import BaseLearner

INTERVALS = 4


@with_parameters
class SurvivalLearner(BaseLearner):
    """A learner that takes `target="survival"`."""

    survival_loss: str = parameter(
        default="cox",
        allowed=one_of("cox", "hazards"),
        help='For survival: Cox\'s partial likelihood, or the log loss of discrete-time "hazards".',
    )
    intervals: int = parameter(
        default=INTERVALS, allowed=at_least(1), help="Of those hazards. Each has a like share of the training events."
    )

    def _idle_parameters(self) -> tuple[str, ...]:
        return (*super()._idle_parameters(), *self._at_default(survival_loss="cox", intervals=INTERVALS))

    def target_of(self, bags: Bags, labels: np.ndarray) -> Target:
        target = super().target_of(bags, labels)
        if target.name == Survival.name and self.survival_loss == "hazards":
            self._rules["intervals"].check("intervals", self.intervals)
            return Hazards.of(target.encode(labels), self.intervals)
        return target
