"""The linear SVM with an L1 penalty, as a linear program that takes its columns as it needs them."""

import numpy as np
from scipy.optimize import linprog

from milgpu.runtime.errors import InputError

NEW_COLUMNS = 50  # the fewest that a round adds, if so many are wanted


def solve_sparse_svm(
    x: np.ndarray, signs: np.ndarray, margins: np.ndarray, costs: np.ndarray, tol: float
) -> tuple[np.ndarray, float]:
    """Minimise `|w|_1 + sum_i costs_i max(0, margins_i - signs_i (w.x_i + b))`.

    The dual maximises `margins.a`, for `0 <= a <= costs`, `signs.a = 0` and `|x_k.(signs a)| <= 1` in each column k.
    Few of those last constraints bind, so each round adds the most violated ones. w and b are their multipliers.

    Parameters
    ----------
    x : ndarray of shape (rows, columns)
    signs, margins, costs : ndarray of shape (rows,)
    tol : float
        By how much a constraint may be violated.

    Returns
    -------
    w : ndarray of shape (columns,)
    b : float
    """
    columns = np.zeros(0, np.intp)
    directions = np.zeros(0)  # the sign that each chosen column's weight may take
    is_chosen = np.zeros((2, x.shape[1]), bool)
    while True:
        dual = linprog(
            -margins,
            A_ub=directions[:, None] * x[:, columns].T * signs,
            b_ub=np.ones(len(columns)),
            A_eq=signs[None],
            b_eq=[0.0],
            bounds=np.column_stack([np.zeros_like(costs), costs]),
            options={"presolve": False},
        )
        if not dual.success:
            raise InputError(f"the linear program failed ({dual.message}); lower C, or use penalty='l2'")
        correlations = (signs * dual.x) @ x
        violations = np.where(is_chosen, 0.0, np.stack([correlations, -correlations]) - 1).ravel()
        worst = np.argsort(-violations, kind="stable")[: max(NEW_COLUMNS, len(columns) // 2)]
        worst = worst[violations[worst] > tol]
        if not len(worst):
            break
        is_chosen.flat[worst] = True
        columns = np.append(columns, worst % x.shape[1])
        directions = np.append(directions, np.where(worst < x.shape[1], 1.0, -1.0))
    w = np.bincount(columns, -directions * dual.ineqlin.marginals, x.shape[1]).astype(np.float64)
    return w, -float(dual.eqlin.marginals[0])
