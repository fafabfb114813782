"""Finishing logistic problems on bags that are gone through in blocks, from their solutions on a sample.

Each pass over the bags gives all the problems their exact loss and gradient. In the coordinates where the sample's
Hessian is the identity, L-BFGS needs about ten passes.
"""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.deferred import blocks_of_bags
from milgpu.solvers.lbfgs import minimize
from milgpu.solvers.logistic import MOST_FEATURES, batch_size
from milgpu.solvers.logistic.bfgs import inverse_hessians
from milgpu.solvers.logistic.losses import Loss
from milgpu.solvers.logistic.problems import Design, LogisticResult, Problems, penalised


@torch.no_grad()
def finish_in_blocks(
    bags: Bags,
    loss_of: Callable[[Bags, slice], Loss],
    weights: Tensor,
    design: Design,
    sample: Problems,
    start: Tensor,
    tol: float,
    max_iter: int,
) -> LogisticResult:
    """Minimise some problems on all the bags.

    Parameters
    ----------
    bags : Bags
    loss_of : callable
        From a block of bags and its place among all, to its loss.
    weights : tensor of shape (folds, bags)
    design : Design
        Of the sample, with the moments of all the bags.
    sample : Problems
        The same problems on a sample of the bags, with the penalties that they have on all.
    start : tensor of shape (problems, size)
    tol, max_iter
        As in `solve_logistic`.

    Returns
    -------
    LogisticResult
    """
    fold = torch.tensor(sample.fold).to(start.device)
    penalties = torch.tensor(sample.strength).to(start.device)[:, None] * sample.ridge
    roots = _roots_of_inverses(sample, start, penalties)

    def theta_of(z: Tensor, active: Tensor) -> Tensor:
        return start[active] + (z if roots is None else (roots[active] @ z[..., None])[..., 0])

    def objective(z: Tensor, active: Tensor) -> tuple[Tensor, Tensor]:
        theta = theta_of(z, active)
        w, b = design.coefficients(theta)
        value, grad_w, grad_b = torch.zeros_like(b), torch.zeros_like(w), torch.zeros_like(b)
        for place, block in blocks_of_bags(bags):
            logits = torch.addmm(b[:, None], w, block.x.T)
            expansion = loss_of(block, place).expand(logits, weights[fold[active], place])
            value += expansion.value
            grad_w.addmm_(expansion.slope, block.x)
            grad_b += expansion.slope.sum(1)
        value, gradient = penalised(value, design.gradient(grad_w, grad_b), theta, penalties[active])
        return value, gradient if roots is None else (gradient[:, None] @ roots[active])[:, 0]

    # No entry of the gradient in theta is more than this many times the largest in z.
    growth = 1.0 if roots is None else float(torch.linalg.inv(roots).abs().sum(1).max())
    found = minimize(objective, torch.zeros_like(start), tol=tol / growth, max_iter=max_iter, with_gradient=True)
    theta = theta_of(found.x, torch.arange(len(start), device=start.device))
    norms, iterations, converged = (
        own.cpu().numpy() for own in (found.gradient_norm, found.iterations, found.converged)
    )
    return LogisticResult(theta, growth * norms, iterations, converged)


def _roots_of_inverses(sample: Problems, theta: Tensor, penalties: Tensor) -> Tensor | None:
    """For each problem, an R such that `R R'` is the inverse of its Hessian. None if there are too many features."""
    if theta.shape[1] - 1 > MOST_FEATURES:
        return None
    batches = np.array_split(np.arange(len(sample)), -(-len(sample) // batch_size(sample.x)))
    inverses = [
        inverse_hessians(sample, theta[own], sample.weights[sample.fold[own]], penalties[own]) for own in batches
    ]
    values, vectors = torch.linalg.eigh(torch.cat(inverses))
    return vectors * values.clamp_min(1e-12 * values.amax(1, keepdim=True)).sqrt()[:, None] @ vectors.mT
