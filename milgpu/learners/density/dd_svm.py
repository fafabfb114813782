"""DD-SVM: an SVM on each bag's distances to the local maxima of Diverse Density."""

from collections.abc import Sequence
from dataclasses import field, replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.rules import NOT_NEGATIVE, SEED, at_least
from milgpu.core.segments import bag_max
from milgpu.core.spaces import Range
from milgpu.learners.base import Learner, Solution, Task, parameter, with_parameters
from milgpu.learners.density.diverse_density import DD, Likelihood
from milgpu.learners.svm.kernel import check_collapse
from milgpu.learners.svm.on_bags import GaussianBagSVM
from milgpu.runtime import monitor
from milgpu.solvers.distances import metric, powers
from milgpu.solvers.kernels import Gram, Kernel, KernelExpansion, Points
from milgpu.solvers.svm import SVMSolution

LEAST_DEVIATION = 1e-6  # distances that vary less are constant but for rounding


@with_parameters
class DDSVM(GaussianBagSVM):
    """An SVM with the RBF kernel on a bag's least weighted distance to each of some prototypes.

    Diverse Density climbs from many instances of positive bags, and again with the labels swapped. The prototypes are
    the distinct ends whose log likelihood is above the middle of its range. The paper starts from every instance;
    here `max_starts` bounds that, and each distance is standardised. An instance scores as a bag of one.

    Attributes
    ----------
    centres_, scales_ : ndarray of shape (prototypes, features)
        For the scaled features. Each one's `scales_` give its distances a standard deviation of 1 in the training bags.
    expansion_ : KernelExpansion
        Of the distances.

    References
    ----------
    Chen and Wang, "Image categorization by learning and reasoning with regions", JMLR 5, 2004.
    """

    sharpness: float = parameter(default=0.0625, search=Range(1 / 64, 4.0, log=True))
    max_starts: int = parameter(default=32, allowed=at_least(1), help="For each class, as in `DD`.")
    max_iter: int = parameter(default=15, allowed=at_least(1), help="The most iterations of L-BFGS from each start.")
    distinct: float = parameter(
        default=0.05,
        allowed=NOT_NEGATIVE,
        help="Two ends are one if their weighted centres differ by less than this share of the better one's norm.",
    )
    random_state: int | None = parameter(default=0, allowed=SEED, help="Draws the bags that give the starts.")
    centres_: np.ndarray = field(init=False)
    scales_: np.ndarray = field(init=False)
    expansion_: KernelExpansion = field(init=False)

    capabilities = replace(GaussianBagSVM.capabilities, targets=Learner.capabilities.targets)

    def _score_bags(self, bags: Bags) -> Tensor:
        centres = torch.tensor(self.centres_).to(bags.device)
        return self.expansion_(_distances(bags, centres, torch.tensor(self.scales_).to(bags.device)))

    def fit_batch(self, bags: Bags, tasks: Sequence[Task]) -> list[Solution]:
        """Tasks that differ only in their SVM share their prototypes."""
        found: dict[bytes, tuple[Tensor, Tensor, Points]] = {}
        embeddings = []
        for task in monitor.counted("prototypes", tasks):
            key = task.train.tobytes() + task.codes(bags).tobytes() + task.counts(bags).tobytes()
            if key not in found:
                found[key] = self._embedding(bags, task)
            embeddings.append(found[key])
        grams = [
            Gram(own[2], task.learner._kernel_for(len(own[0]))) for own, task in zip(embeddings, tasks, strict=True)
        ]
        svms = self._solve(grams, bags, tasks)
        return [
            Solution(svms.scores[p], partial(task.learner._keep, *embeddings[p][:2], grams[p], svms, p))
            for p, task in enumerate(tasks)
        ]

    def _kernel_for(self, n_prototypes: int) -> Kernel:
        """The distances are standardised, so their variances sum to their number."""
        return Kernel("rbf", self.sharpness / n_prototypes if isinstance(self.gamma, str) else float(self.gamma))

    def _embedding(self, bags: Bags, task: Task) -> tuple[Tensor, Tensor, Points]:
        """A task's centres and scales, and the distances to them of all the pool's bags."""
        training = bags.take(task.train)
        y = task.codes(bags)[task.train]
        thetas = torch.cat([self._prototypes(training, labels, task.weights) for labels in (y, 1 - y)])
        centres, scales = thetas.chunk(2, 1)
        distances = _distances(bags, centres, scales)
        shares = torch.tensor(task.counts(bags) / task.counts(bags).sum()).to(bags.device)
        deviations = (shares @ (distances - shares @ distances).square()).sqrt()
        deviations = torch.where(deviations > LEAST_DEVIATION, deviations, 1.0)
        return centres, scales.abs() / deviations[:, None], Points(distances / deviations)

    def _prototypes(self, bags: Bags, y: np.ndarray, weights: np.ndarray | None) -> Tensor:
        """A row of the centre and the scales for each, the likeliest first."""
        climber = DD(max_starts=self.max_starts, random_state=self.random_state)
        data = Likelihood.of(bags, y, weights)
        ends = data.descend(partial(climber._loss, data), climber._starts(bags, y), self.max_iter)
        losses = ends.value.cpu().numpy()
        centres, scales = np.split(ends.x.cpu().numpy(), 2, axis=1)
        weighted = centres * np.abs(scales)
        left = np.argsort(losses, kind="stable")
        left = left[losses[left] <= (losses.min() + losses.max()) / 2]
        kept = []
        while len(left):
            kept.append(left[0])
            apart = np.linalg.norm(weighted[left] - weighted[left[0]], axis=1)
            left = left[apart > self.distinct * np.linalg.norm(weighted[left[0]])]
        return ends.x[torch.tensor(kept).to(bags.device)]

    def _keep(self, centres: Tensor, scales: Tensor, gram: Gram, svms: SVMSolution, problem: int) -> None:
        self.centres_ = centres.cpu().numpy().copy()
        self.scales_ = scales.cpu().numpy()
        self.expansion_ = gram.expansion(svms.beta[problem], svms.bias[problem])
        check_collapse(self, svms.scores[problem])


def _distances(bags: Bags, centres: Tensor, scales: Tensor) -> Tensor:
    """Each bag's least weighted distance to each prototype, of shape (bags, prototypes)."""
    squares = powers(bags.x) @ metric(centres, scales.square()).T
    return bag_max(-squares, bags).neg().clamp_min(0).sqrt()
