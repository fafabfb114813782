"""The solver on landmarks, against scikit-learn's Nystroem features with solvers that are not ours."""

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_approximation import Nystroem
from sklearn.svm import SVC

from milgpu import InputError
from milgpu.solvers import landmarks
from milgpu.solvers.kernels import Gram, Kernel, Points
from milgpu.solvers.landmarks import LandmarkGram, LandmarkSampler, newton, solve_landmark_svm, working_sets
from milgpu.solvers.mixtures import MixedGram
from tests.solvers.problems import KERNELS, noisy, settings

kernels = pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)


def gram_of(points, kernel, m):
    return LandmarkGram(points, kernel, landmarks=np.arange(m), coverage=m / len(points.x))


def solve(gram, y, costs, **options):
    (svm,) = solve_landmark_svm([gram], [y], [np.broadcast_to(costs, len(y)).copy()], **options)
    return svm


def nystroem(kernel, x, m):
    return Nystroem(n_components=m, **settings(kernel)).fit(x[:m]).transform(x)


def smoothed_svm(features, y, costs, width):
    """The scores and the objective, from SciPy's trust-region method."""
    signed = y[:, None] * np.c_[features - features.mean(0), np.ones(len(y))]
    penalty = np.append(np.ones(features.shape[1]), 0)

    def objective(theta):
        excess = np.maximum(1 + width / 2 - signed @ theta, 0)
        loss = np.where(excess < width, excess**2 / (2 * width), excess - width / 2)
        gradient = penalty * theta - (costs * np.minimum(excess / width, 1)) @ signed
        return penalty @ theta**2 / 2 + np.sum(costs * loss), gradient

    def hessian(theta):
        return np.diag(penalty) + signed.T * (costs * (np.abs(1 - signed @ theta) < width / 2) / width) @ signed

    best = minimize(objective, 0 * penalty, jac=True, hess=hessian, method="trust-exact", tol=1e-9)
    return y * (signed @ best.x), best.fun


@kernels
def test_with_a_small_tol_it_is_svc_on_nystroem_features(kernel):
    x, y, points = noisy(200)
    costs = np.random.default_rng(0).uniform(0.5, 2, 200)
    costs[150:] = 0
    features = nystroem(kernel, x, 20)
    peer = SVC(kernel="linear", tol=1e-8).fit(features[:150], y[:150], costs[:150])
    svm = solve(gram_of(points, kernel, 20), y, costs, tol=1e-10)
    np.testing.assert_allclose(svm.scores, peer.decision_function(features), atol=2e-3)
    np.testing.assert_allclose(svm.expansion(points.x), svm.scores, atol=1e-9)
    np.testing.assert_allclose(svm.beta[peer.support_], peer.dual_coef_[0], atol=0.01)


@pytest.mark.parametrize("gamma", [1e-6, 0.3, 10.0])
@pytest.mark.parametrize("cost", [1e-2, 10.0, 1e5])
def test_it_minimises_the_smoothed_hinge(gamma, cost):
    x, y, points = noisy()
    gram = gram_of(points, Kernel("rbf", gamma), 30)
    scores, objective = smoothed_svm(nystroem(gram.kernel, x, 30), y, cost, 16 * 1e-3**0.5 * 0.9)
    svm = solve(gram, y, cost)
    assert svm.objective == pytest.approx(objective, rel=1e-5)
    np.testing.assert_allclose(svm.scores, scores, atol=1e-3 * np.ptp(scores))


@pytest.mark.parametrize("noise", [0.0, 1.0])  # few examples near the margin, and many
@pytest.mark.parametrize("megabytes", ["0", "1", "2048"])  # no features stored, some, and all
def test_samples_working_sets_blocks_and_float32_change_little(noise, megabytes, monkeypatch):
    x, _, points = noisy(12_000)
    y = np.sign(x[:, 0] + noise * np.random.default_rng(1).normal(size=len(x)) - 1)
    costs = np.where(y > 0, 2.0, 0.5)
    gram = gram_of(points, KERNELS[0], 20)
    monkeypatch.setenv("MILGPU_MEMORY_MB", megabytes)
    monkeypatch.setattr(landmarks, "LEAST_FOR_FLOAT32", 0)
    monkeypatch.setattr(landmarks.nystroem, "block_rows", lambda device, width: 1000)
    monkeypatch.setattr(landmarks.nystroem, "PANEL", 8)
    monkeypatch.setattr(newton, "PANEL", 8)
    cache = {}
    svm = solve(gram, y, costs, cache=cache)
    scores, objective = smoothed_svm(nystroem(gram.kernel, x, 20), y, costs, gram.smoothing(1e-3))
    assert svm.objective == pytest.approx(objective, rel=1e-5)
    assert np.std(svm.scores - scores) < 4e-3
    stored = cache[gram]._stored.matrix
    assert stored.dtype == torch.float32
    assert stored.nbytes <= int(megabytes) * 2**20 / 2
    solve(gram, y, 1e4 * costs, cache=cache)
    assert cache[gram].dtype == torch.float64


@pytest.mark.parametrize("megabytes", ["0", "64"])
def test_mixed_examples_are_mixed_features(megabytes, monkeypatch):
    x, y, points = noisy()
    owner = np.random.default_rng(0).permutation(np.arange(300) % 100)
    mixing = (owner == np.arange(100)[:, None]) / 3
    labels = np.sign(mixing @ y)
    base = gram_of(points, KERNELS[0], 20)
    monkeypatch.setenv("MILGPU_MEMORY_MB", megabytes)
    svm = solve(MixedGram(base, owner, np.full(300, 1 / 3)), labels, 5.0)
    scores, _ = smoothed_svm(mixing @ nystroem(base.kernel, x, 20), labels, 5.0, base.smoothing(1e-3))
    np.testing.assert_allclose(mixing @ svm.scores, scores, atol=1e-3)


def test_a_warm_start_whose_working_set_is_too_small_ends_at_the_same_optimum(monkeypatch):
    x, _, points = noisy(600)
    y = np.sign(x[:, 0] - 0.5)
    gram = gram_of(points, KERNELS[0], 30)
    start = solve(gram, y, 10.0)
    monkeypatch.setattr(working_sets, "REACH", 0.0)
    (warm,) = solve_landmark_svm([gram], [y], [np.full(600, 1.0)], start=[start])
    np.testing.assert_allclose(warm.scores, solve(gram, y, 1.0).scores, atol=1e-3)


@kernels
def test_duplicate_landmarks_add_nothing(kernel):
    _, y, points = noisy()
    once = LandmarkGram(points, kernel, landmarks=np.arange(20), coverage=0.1)
    thrice = LandmarkGram(points, kernel, landmarks=np.arange(60) % 20, coverage=0.1)
    np.testing.assert_allclose(solve(thrice, y, 100.0).scores, solve(once, y, 100.0).scores, atol=1e-5)


def test_landmarks_are_distinct_rows_of_those_on_offer_whatever_their_order():
    x = noisy(50)[2].x
    shuffled = x[np.random.default_rng(0).permutation(np.arange(120) % 40)]
    rows, coverage = LandmarkSampler(x, 3).draw(np.arange(40), 10)
    others, _ = LandmarkSampler(shuffled, 3).draw(np.arange(120), 10)
    assert torch.equal(x[rows], shuffled[others])
    assert len(set(rows)) == 10
    assert rows.max() < 40
    assert coverage == 1 / 4
    assert set(rows) != set(LandmarkSampler(x, 4).draw(np.arange(40), 10)[0])
    assert len(LandmarkSampler(shuffled, 3).draw(np.arange(120), 100)[0]) == 40


def test_bad_problems_are_named(monkeypatch):
    _, y, points = noisy(40)
    gram = gram_of(points, KERNELS[0], 10)
    for arguments, message in [
        ((Gram(points, KERNELS[0]), y, 1.0), "takes a LandmarkGram"),
        ((gram, y[1:], 1.0), "each of the 40 examples"),
        ((gram, y + 1, 1.0), "y must be"),
        ((gram, y, np.inf), "C must be finite"),
        ((gram, y, 1.0 * (y > 0)), "one class only"),
        ((gram_of(points, Kernel("poly", 1e9, 40), 10), y, 1.0), "overflows"),
    ]:
        with pytest.raises(InputError, match=message):
            solve(*arguments)
    far = Points(torch.cat([points.x[:-1], 1e200 * points.x[-1:]]))  # not a landmark
    with pytest.raises(InputError, match="overflows"):
        solve(gram_of(far, KERNELS[2], 10), y, 1.0)
    monkeypatch.setattr(newton, "MOST_STEPS", 1)
    with pytest.warns(ConvergenceWarning, match="1 of 1 SVMs on landmarks"):
        assert not solve(gram, y, 1.0).converged
