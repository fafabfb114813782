"""L-BFGS from a cold start, for problems with too many features for a dense Hessian."""

import torch
from torch import Tensor

from milgpu.solvers.lbfgs import minimize
from milgpu.solvers.logistic.problems import LogisticResult, Problems, penalised


def solve_by_lbfgs(problems: Problems, tol: float, max_iter: int) -> LogisticResult:
    """Solve problems as one batch. The arguments are those of `solve_logistic`."""
    device = problems.x.device
    fold = torch.tensor(problems.fold).to(device)
    penalties = torch.tensor(problems.strength).to(device)[:, None] * problems.ridge

    def objective(theta: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        loss, gradient = problems.loss_and_gradient(theta, problems.weights[fold[active]])
        return penalised(loss, gradient, theta, penalties[active])

    found = minimize(objective, problems.start[fold], tol=tol, max_iter=max_iter, with_gradient=True)
    return LogisticResult(
        found.x, found.gradient_norm.cpu().numpy(), found.iterations.cpu().numpy(), found.converged.cpu().numpy()
    )
