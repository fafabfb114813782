"""An SVM on a summary of each bag."""

from collections.abc import Sequence
from dataclasses import field
from functools import partial

import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.learners.base import Solution, Task, with_parameters
from milgpu.learners.summaries import SummaryLearner, bag_quantiles
from milgpu.learners.svm.on_bags import GaussianBagSVM
from milgpu.preprocessing.scaling import Scaler
from milgpu.solvers.kernels import Gram, KernelExpansion, Points
from milgpu.solvers.svm import SVMSolution


@with_parameters
class SummarySVM(GaussianBagSVM, SummaryLearner):
    """An SVM with the RBF kernel on some quantiles of each feature in a bag. `scale` applies to those too.

    Its time depends on the number of bags, and hardly on that of instances. Covariates join the summary.

    Attributes
    ----------
    summary_scaler_ : Scaler
    expansion_ : KernelExpansion
        Of the scaled summaries.

    References
    ----------
    Gärtner, Flach, Kowalczyk and Smola, "Multi-instance kernels", ICML 2002. Their statistic kernel takes the least
    and the greatest value.
    """

    summary_scaler_: Scaler = field(init=False)
    expansion_: KernelExpansion = field(init=False)

    capabilities = GaussianBagSVM.capabilities.extended(covariates=True)

    def _score_summaries(self, summaries: Tensor) -> Tensor:
        return self.expansion_(self.summary_scaler_.on(summaries.device, torch.float64)(summaries))

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        summaries = bag_quantiles(bags, self.quantiles)
        scaler = Scaler.fit(summaries, self.scale)
        points = Points(scaler.on(bags.device, torch.float64)(summaries))
        grams = [Gram(points, task.learner._kernel(points)) for task in tasks]
        svms = self._solve(grams, bags, tasks)
        return [
            Solution(svms.scores[p], partial(task.learner._keep, scaler, grams[p], svms, p))
            for p, task in enumerate(tasks)
        ]

    def _keep(self, scaler: Scaler, gram: Gram, svms: SVMSolution, problem: int) -> None:
        self.summary_scaler_ = scaler
        self.expansion_ = gram.expansion(svms.beta[problem], svms.bias[problem])
        self._check_collapse(svms.scores[problem])
