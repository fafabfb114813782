"""The logistic solver against autograd, SciPy and scikit-learn."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from torch.nn.functional import logsigmoid

import milgpu
from benchmarks import logistic as benchmark
from milgpu.core.splits import make_splits
from milgpu.learners import MILR, SILLogistic
from milgpu.learners.base import Job, fit_jobs
from milgpu.nn import MeanAggregator, NoisyOrAggregator, SoftmaxAggregator
from milgpu.solvers import logistic
from milgpu.solvers.logistic import Problems, solve_logistic
from milgpu.solvers.logistic.bfgs import inverse_hessians
from milgpu.solvers.logistic.losses import InstanceLoss, MeanLoss, NoisyOrLoss, SoftmaxLoss
from milgpu.solvers.logistic.problems import Design
from tests.helpers import planted

DATA = planted(24, features=4, shift=1.5)
BAGS = DATA.bags
POSITIVE = DATA.labels == 1
WEIGHTS = torch.tensor(np.random.default_rng(0).uniform(0.5, 2, 24) * (np.arange(24) > 3))[None] / 24
LOSSES = {
    "instances": (InstanceLoss(BAGS, POSITIVE), None),
    "noisy_or": (NoisyOrLoss(BAGS, POSITIVE), NoisyOrAggregator()),
    "mean": (MeanLoss(BAGS, POSITIVE), MeanAggregator(probabilities=True)),
    "softmax": (SoftmaxLoss(BAGS, POSITIVE, 3.5), SoftmaxAggregator(3.5, probabilities=True)),
    "sharp softmax": (SoftmaxLoss(BAGS, POSITIVE, 500.0), SoftmaxAggregator(500.0, probabilities=True)),
}
PLAIN = {"scale": "standard", "threshold": None}  # so that the solver alone is tested
LEARNERS = [SILLogistic(**PLAIN), MILR(**PLAIN), MILR(link="softmax", **PLAIN), MILR(link="mean", **PLAIN)]
COSTS = [{"C": C} for C in np.logspace(-3, 2, 6)]


@pytest.fixture(params=["path", "lbfgs"])
def method(request, monkeypatch):
    if request.param == "lbfgs":
        monkeypatch.setattr(logistic, "MOST_FEATURES", 0)


def plain_loss(name, s):
    """By the aggregators that score bags."""
    signs = torch.tensor(2.0 * POSITIVE - 1)
    aggregator = LOSSES[name][1]
    if aggregator is None:
        return -WEIGHTS[0, BAGS.index] @ logsigmoid(signs[BAGS.index] * s)
    return -WEIGHTS[0] @ logsigmoid(signs * aggregator(s[:, None], BAGS)[:, 0])


def problems_of(name, strengths):
    standard = Design(BAGS.x)
    fold = np.zeros(len(strengths), int)
    start = torch.zeros(1, 5).double()
    return Problems(standard.x, LOSSES[name][0], standard.ridge, WEIGHTS, start, fold, np.array(strengths))


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("centre", "spread"), [(0, 2), (0, 100), (-100, 3), (100, 3), (-2000, 3), (2000, 3)])
def test_a_loss_and_its_slope_hold_at_any_logit(name, centre, spread):
    s = torch.tensor(np.random.default_rng(1).normal(centre, spread, BAGS.n_instances), requires_grad=True)
    expected = plain_loss(name, s)
    found = LOSSES[name][0].expand(s.detach().clone()[None], WEIGHTS)
    np.testing.assert_allclose(found.value[0], expected.detach(), rtol=1e-11)
    np.testing.assert_allclose(found.slope[0], torch.autograd.grad(expected, s)[0], atol=1e-10)
    assert all(part is None or part.isfinite().all() for part in found.curvature())


@pytest.mark.parametrize("name", ["instances", "noisy_or", "mean", "softmax"])
def test_the_curvature_is_autograds(name):
    s = torch.tensor(np.random.default_rng(1).normal(0, 2, BAGS.n_instances))
    diagonal, factor = LOSSES[name][0].expand(s.clone()[None], WEIGHTS).curvature()
    same_bag = BAGS.index[:, None] == BAGS.index
    found = diagonal[0].diag()
    if factor is not None:
        found += same_bag * (factor.T @ factor)
    if name == "softmax":  # the term that is left out
        q = s.sigmoid()
        shares = torch.cat([(3.5 * bag).softmax(0) for bag in q.split(BAGS.sizes.tolist())])
        left_out = WEIGHTS[0, BAGS.index].sqrt() * shares * 3.5 * q * (1 - q)
        found -= same_bag * left_out.outer(left_out)
    expected = torch.autograd.functional.hessian(lambda s: plain_loss(name, s), s)
    np.testing.assert_allclose(found, expected, atol=1e-12)


def test_the_inverse_hessian_of_a_convex_loss_is_exact_across_blocks(monkeypatch):
    monkeypatch.setattr("milgpu.core.blocks.HOST_BLOCK", 1000)
    x = torch.tensor(np.random.default_rng(0).normal(size=(BAGS.n_instances, 110)))
    theta = torch.full((1, 110), 0.05).double()
    found = inverse_hessians(replace(problems_of("instances", [1.0]), x=x), theta, WEIGHTS, torch.ones_like(theta))
    q = (x @ theta[0]).sigmoid()
    expected = x.T * (WEIGHTS[0, BAGS.index] * q * (1 - q)) @ x + torch.eye(110)
    np.testing.assert_allclose(found[0] @ expected, np.eye(110), atol=1e-8)


@pytest.mark.parametrize("name", ["instances", "noisy_or", "mean", "softmax"])
def test_every_problem_ends_within_tol_by_autograd(name, method):
    problems = problems_of(name, np.logspace(2, -6, 9))
    result = solve_logistic(problems, 1e-7, 2000)
    assert result.converged.all()
    for theta, strength, reported in zip(result.theta, problems.strength, result.gradient_norm, strict=True):
        theta = theta.clone().requires_grad_()
        objective = plain_loss(name, problems.x @ theta) + strength * problems.ridge @ theta**2 / 2
        gradient = torch.autograd.grad(objective, theta)[0].abs().max()
        assert gradient == pytest.approx(reported, abs=1e-12)
        assert gradient < 2e-7  # a strong penalty stops at rounding, a little above tol


def test_max_iter_counts_the_path_and_a_batch_does_not_change_the_count():
    problems = problems_of("noisy_or", np.logspace(0, -3, 4))
    free = solve_logistic(problems, 1e-6, 2000)
    alone = [solve_logistic(problems.take(np.array([p])), 1e-6, 2000).iterations[0] for p in range(4)]
    assert free.iterations.tolist() == alone
    limit = free.iterations[0]
    limited = solve_logistic(problems, 1e-6, limit)
    assert limited.iterations.max() == limit < free.iterations[-1]
    assert limited.converged.tolist() == (free.iterations <= limit).tolist()
    assert (limited.gradient_norm[~limited.converged] > 1e-6).all()


@pytest.mark.parametrize("features", [30, 450])
def test_a_path_is_scikit_learns_with_collinear_constant_and_unscaled_features(features):
    data = planted(40, features=features, shift=1.0)
    x = data.bags.x.numpy() * np.logspace(-2, 0.5, features) + 5
    x = np.column_stack([x, x[:, 0] - x[:, 1], np.full(len(x), 0.1)])
    y = np.repeat(data.labels, data.bags.sizes)
    bags = data.bags.with_features(torch.tensor(x))
    weights = np.random.default_rng(0).uniform(0.5, 2, 40)
    every = np.arange(40)
    settings = [{"C": 0.01}, {"C": 1.0, "class_weight": {1: 3.0}}, {"C": 30.0, "class_weight": "balanced"}]
    jobs = [
        Job(SILLogistic(tol=1e-9, scale=None, threshold=None, **own), every, data.labels, weights, pool=every)
        for own in settings
    ]
    jobs = [job.subset(every[part]) for job in jobs for part in (slice(30), slice(10, 40))]
    for job, fit in zip(jobs, list(fit_jobs(bags, jobs)), strict=True):
        rows = bags.rows_of(job.train)
        row_weights = np.repeat(weights, bags.sizes)[rows]
        class_weight = job.learner.class_weight
        if class_weight == "balanced":  # spelled out, since scikit-learn 1.6 balances counts and not weights
            class_weight = dict(enumerate(row_weights.sum() / (2 * np.bincount(y[rows], row_weights))))
        peer = LogisticRegression(C=job.learner.C, class_weight=class_weight, solver="newton-cg", tol=1e-10)
        peer.fit(x[rows], y[rows], row_weights)
        np.testing.assert_allclose(fit.model.instance_scores(bags), peer.decision_function(x), atol=1e-3)
        assert fit.model.coef_[-1] == 0


@pytest.mark.parametrize("learner", LEARNERS, ids=repr)
def test_a_search_gives_the_models_of_lone_fits_among_many_local_optima(learner):
    """The lone fits never see the held-out bags, whose features are far from the others'."""
    data = planted(60, features=25, shift=0.7)
    x = data.bags.x.clone()
    x[data.bags.rows_of(slice(50, 60))] += 3
    bags = data.bags.with_features(x)
    splits = [(np.arange(40), np.arange(40, 60)), (np.arange(10, 50), np.arange(50, 60))]
    learner = learner.with_params({"scale": None, "tol": 1e-8})
    candidates = [{"C": C} for C in (0.001, 0.5, 8.0, 60.0)]
    for candidate, row in zip(candidates, learner.held_out_scores(bags, data.labels, candidates, splits), strict=True):
        for (train, test), scores in zip(splits, row, strict=True):
            alone = learner.with_params(candidate).fit(bags[train], data.labels[train])
            np.testing.assert_allclose(scores, alone.decision_function(bags[test]), atol=1e-3)


@pytest.mark.parametrize("learner", LEARNERS[:2], ids=repr)
def test_a_small_memory_budget_changes_nothing(learner, method, monkeypatch):
    splits = make_splits(2, DATA.labels)
    whole = learner.held_out_scores(BAGS, DATA.labels, COSTS, splits)
    monkeypatch.setattr(logistic, "memory_budget", lambda device: 40_000)
    monkeypatch.setattr("milgpu.core.blocks.HOST_BLOCK", 50)
    np.testing.assert_allclose(learner.held_out_scores(BAGS, DATA.labels, COSTS, splits), whole, atol=1e-4)


@pytest.mark.parametrize("learner", LEARNERS, ids=repr)
def test_a_device_gives_the_cpus_search(learner, method, accelerator):
    splits = make_splits(2, DATA.labels)
    here, there = (
        learner.with_params({"device": device}).held_out_scores(BAGS, DATA.labels, COSTS[1:4], splits)
        for device in ("cpu", accelerator)
    )
    np.testing.assert_allclose(there, here, atol=1e-4)


@pytest.mark.filterwarnings("ignore::milgpu.runtime.errors.ConstantScoresWarning")
@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("learner", LEARNERS, ids=repr)
@pytest.mark.parametrize("setting", [{"C": 1e-12}, {"C": 1e30}, {"tol": 1e-300}], ids=str)
def test_extreme_settings_converge(learner, setting):
    data = planted(20, features=12, shift=4.0)
    assert np.isfinite(learner.with_params(setting).fit(data.bags, data.labels).decision_function(data.bags)).all()


def test_the_warning_counts_the_unfinished_fits(method):
    with pytest.warns(ConvergenceWarning, match="12 of 12 logistic fits"):
        SILLogistic(max_iter=1).held_out_scores(BAGS, DATA.labels, COSTS, make_splits(2, DATA.labels))


def test_a_feature_whose_square_overflows_is_named():
    with pytest.raises(milgpu.InputError, match="feature 2 is too large to scale"):
        MILR(scale=None).fit(BAGS.with_features(BAGS.x * torch.tensor(np.array([1, 1, 1e200, 1]))), DATA.labels)


def test_the_solver_takes_any_design_matrix():
    z = np.column_stack([np.ones(BAGS.n_instances), 3 * BAGS.x.numpy() + 1])
    penalty = np.array([0, 0.1, 0.2, 0.1, 0.3])
    start = torch.zeros(1, 5, dtype=torch.float64)
    loss = NoisyOrLoss(BAGS, POSITIVE)
    problems = Problems(torch.tensor(z), loss, torch.tensor(penalty), WEIGHTS, start, np.array([0]), np.array([2.0]))
    result = solve_logistic(problems, 1e-7, 200)
    expected = minimize(lambda t: float(plain_loss("noisy_or", torch.tensor(z @ t))) + penalty @ t**2, np.zeros(5))
    np.testing.assert_allclose(result.theta[0], expected.x, atol=1e-3)
    assert result.gradient_norm[0] <= 1e-7


def test_the_benchmarks_peer_does_the_same_search():
    data = planted(40, shift=1.0)
    splits = make_splits(3, data.labels)
    _, ours = benchmark.ours(SILLogistic(tol=benchmark.TOL), data, splits, 1)
    _, theirs = benchmark.peer(data, splits, "newton-cholesky", 1, 1)
    np.testing.assert_allclose(theirs, ours, atol=0.01)
