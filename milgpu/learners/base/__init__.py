"""The contract of every learner: what it answers, how it is fitted, and how its parameters are declared."""

from milgpu.core.parameters import parameter, with_parameters
from milgpu.learners.base.classifier import BagClassifier, LogOddsClassifier
from milgpu.learners.base.dense import Learner, Solution
from milgpu.learners.base.jobs import Fit, Job, fit_jobs
from milgpu.learners.base.learner import BaseLearner
from milgpu.learners.base.pool import Task

__all__ = [
    "BagClassifier",
    "BaseLearner",
    "Fit",
    "Job",
    "Learner",
    "LogOddsClassifier",
    "Solution",
    "Task",
    "fit_jobs",
    "parameter",
    "with_parameters",
]
