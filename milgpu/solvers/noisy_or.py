"""Newton's method for logistic regression under noisy-OR, on the host.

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
    """Minimises `weights . loss + penalty . theta^2` from `theta`, and gives the largest gradient entry there too.

    With `L = sum softplus(z . theta)` over a bag's rows, its loss is L if it is negative, and else `-log(1 - exp(-L))`.
    That is not convex, so the Hessian is damped until it is definite and its step goes downhill.
    """
    ends = np.append(0, np.cumsum(sizes))

    def evaluate(theta: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        s = z @ theta
        L = np.maximum(np.add.reduceat(np.logaddexp(0, s), ends[:-1]), 1e-100)
        return weights @ np.where(positive, -np.log(-np.expm1(-L)), L) + penalty @ theta**2, s, L

    (value, s, L), damping, eye = evaluate(theta), 1e-2, np.eye(len(theta))
    for iteration in range(max_iter + 1):
        q, p = expit(s), -np.expm1(-L)
        by_theta = scipy.sparse.csr_array((q, np.arange(len(q)), ends)) @ z  # of each bag's L
        slope = weights * np.where(positive, -np.exp(-L) / p, 1.0)
        gradient = slope @ by_theta + 2 * penalty * theta
        if np.abs(gradient).max() <= tol or iteration == max_iter:
            break
        within = np.repeat(slope, sizes) * q * (1 - q)
        matter = np.abs(within) > 1e-14  # most rows are far from the boundary
        across = (by_theta * (np.sqrt(weights) * np.exp(-L / 2) / p)[:, None])[positive]
        hessian = (z[matter].T * within[matter]) @ z[matter] + across.T @ across + np.diag(2 * penalty)
        while damping < 1e10:
            _, step, indefinite = lapack.dposv(hessian + damping * eye, -gradient)
            if not indefinite and (new := evaluate(theta + step))[0] < value:
                break
            damping *= 3
        else:
            break  # what is left to gain is below rounding
        theta, (value, s, L), damping = theta + step, new, max(damping / 3, LEAST_DAMPING)
    return theta, float(np.abs(gradient).max())
