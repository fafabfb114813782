"""The contract of every learner: what it answers, how it is fitted, and how its parameters are declared."""

from milgpu.core.parameters import parameter, with_parameters
from milgpu.fitting.jobs import Fit, Job, fit_jobs
from milgpu.fitting.protocol import Capabilities, Solution, Task
from milgpu.learners.base.classifier import BagClassifier
from milgpu.learners.base.learner import Learner

__all__ = [
    "BagClassifier",
    "Capabilities",
    "Fit",
    "Job",
    "Learner",
    "Solution",
    "Task",
    "fit_jobs",
    "parameter",
    "with_parameters",
]
