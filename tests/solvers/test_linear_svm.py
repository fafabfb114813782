import numpy as np
import torch
from sklearn.svm import LinearSVC

from milgpu.solvers.linear_svm import solve_squared_hinge


def test_a_batch_agrees_with_liblinear(accelerator):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6, 80, 2)) + 1
    y = np.sign(x[:, :, 0] + rng.normal(size=(6, 80)))
    for device in ("cpu", accelerator):
        w, b = solve_squared_hinge(torch.tensor(x).to(device), torch.tensor(y).to(device), C=0.5)
        for problem in range(6):
            # liblinear penalises b; a large `intercept_scaling` makes that negligible.
            theirs = LinearSVC(C=0.5, intercept_scaling=300, tol=1e-10).fit(x[problem], y[problem])
            found = [*w[problem].tolist(), b[problem].item()]
            np.testing.assert_allclose(found, [*theirs.coef_[0], *theirs.intercept_], atol=1e-4)
