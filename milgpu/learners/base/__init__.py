"""The contract of every learner: what it answers, how it is fitted, and how its parameters are declared."""

from milgpu.core.parameters import parameter, with_parameters
from milgpu.fitting.jobs import Fit, Job, fit_jobs
from milgpu.fitting.pool import Task
from milgpu.learners.base.classifier import BagClassifier, LogOddsClassifier
from milgpu.learners.base.dense import Learner, Solution
from milgpu.learners.base.learner import BaseLearner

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
