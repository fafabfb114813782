"""Damped Newton's method for logistic regression under noisy-OR. CPU only.

Under a weak penalty the problem is so ill-conditioned that L-BFGS takes thousands of iterations, and this dozens.
"""

import numpy as np
import scipy.sparse
from scipy.linalg import lapack
from scipy.special import expit

LEAST_DAMPING = 1e-10


def fit_noisy_or(
    z: np.ndarray,
    sizes: np.ndarray,
    positive: np.ndarray,
    weights: np.ndarray,
    penalty: np.ndarray,
    theta: np.ndarray,
    tol: float,
    max_iter: int,
) -> tuple[np.ndarray, float]:
    """Minimise `weights . loss + penalty . theta^2`, where `loss` is each bag's negative log-likelihood.

    With `L = sum softplus(z . theta)` over a bag's rows, its loss is L if it is negative, and else `-log(1 - exp(-L))`.
    That is not convex, so the Hessian is damped (Levenberg-Marquardt) until it is positive definite and its step
    goes downhill.

    Parameters
    ----------
    z : ndarray of shape (instances, size)
        The design matrix. The rows of a bag are adjacent.
    sizes : int ndarray of shape (bags,)
    positive : bool ndarray of shape (bags,)
    weights : ndarray of shape (bags,)
    penalty : ndarray of shape (size,)
    theta : ndarray of shape (size,)
        The starting point.
    tol : float
        Stop once no entry of the gradient exceeds this.
    max_iter : int

    Returns
    -------
    theta : ndarray of shape (size,)
    gradient_norm : float
        The largest absolute entry of the gradient at `theta`.
    """
    offsets = np.append(0, np.cumsum(sizes))

    def evaluate(theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """The objective, each row's logit and each bag's L."""
        logits = z @ theta
        L = np.maximum(np.add.reduceat(np.logaddexp(0, logits), offsets[:-1]), 1e-100)
        loss = np.where(positive, -np.log(-np.expm1(-L)), L)
        return weights @ loss + penalty @ theta**2, logits, L

    value, logits, L = evaluate(theta)
    damping = 1e-2
    identity = np.eye(len(theta))
    for iteration in range(max_iter + 1):
        p_instance = expit(logits)
        p_bag = -np.expm1(-L)
        jacobian = scipy.sparse.csr_array((p_instance, np.arange(len(z)), offsets)) @ z  # dL / dtheta, for each bag
        slope = weights * np.where(positive, -np.exp(-L) / p_bag, 1.0)  # d objective / dL
        gradient = slope @ jacobian + 2 * penalty * theta
        if np.abs(gradient).max() <= tol or iteration == max_iter:
            break

        # The Hessian has a term from the curvature of L in theta, and one from that of a positive bag's loss in L.
        row_curvature = np.repeat(slope, sizes) * p_instance * (1 - p_instance)
        near = np.abs(row_curvature) > 1e-14  # most rows are far from the boundary
        root_bag_curvature = np.sqrt(weights) * np.exp(-L / 2) / p_bag
        bag_factor = (jacobian * root_bag_curvature[:, None])[positive]
        hessian = (z[near].T * row_curvature[near]) @ z[near] + bag_factor.T @ bag_factor + np.diag(2 * penalty)

        while damping < 1e10:
            _, step, indefinite = lapack.dposv(hessian + damping * identity, -gradient)  # by Cholesky
            if not indefinite:
                new_value, logits, L = evaluate(theta + step)
                if new_value < value:
                    break
            damping *= 3
        else:
            break  # what is left to gain is below rounding
        theta = theta + step
        value = new_value
        damping = max(damping / 3, LEAST_DAMPING)
    return theta, float(np.abs(gradient).max())
