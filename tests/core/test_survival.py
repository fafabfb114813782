"""The statistics of survival and the metrics of the other targets, against scikit-survival, SciPy and scikit-learn."""

import numpy as np
import pytest
import torch
from scipy.stats import spearmanr
from sklearn import metrics

from milgpu.core import survival
from milgpu.core.targets import Hazards, MultiLabel, Regression, Survival
from milgpu.core.targets.survival import survival_labels

pytest.importorskip("sksurv")
from sksurv.compare import compare_survival
from sksurv.linear_model.coxph import BreslowEstimator
from sksurv.metrics import concordance_index_censored
from sksurv.nonparametric import kaplan_meier_estimator


@pytest.fixture(params=range(6))
def cohort(request):
    """Events, times and risks. From the second seed on, times and risks tie."""
    rng = np.random.default_rng(request.param)
    count = rng.integers(20, 200)
    risk = rng.normal(size=count)
    time = rng.exponential(5 * np.exp(-risk))
    return rng.random(count) < 0.6, *((time.round(), risk.round(1)) if request.param else (time, risk))


def test_the_c_index(cohort):
    assert survival.c_index(*cohort) == pytest.approx(concordance_index_censored(*cohort)[0], abs=1e-12)
    event, time, risk = cohort
    assert survival.c_index(event, time, -risk) == pytest.approx(1 - survival.c_index(*cohort))
    counts = np.arange(len(time)) % 3
    repeated = [np.repeat(column, counts) for column in cohort]
    assert survival.c_index(*cohort, 1.0 * counts) == pytest.approx(concordance_index_censored(*repeated)[0])
    assert np.isnan(survival.c_index(np.zeros_like(event), time, risk))


def test_the_log_rank_test_and_the_curve(cohort):
    event, time, risk = cohort
    expected = compare_survival(survival_labels(event, time), risk > 0)
    assert survival.log_rank(event, time, risk > 0) == pytest.approx(expected)
    np.testing.assert_allclose(survival.kaplan_meier(event, time), kaplan_meier_estimator(event, time))


def test_the_loss_of_each_bag_has_the_gradient_of_the_partial_likelihood(cohort):
    event, time, risk = cohort
    ones = np.ones(len(time))
    hazard = BreslowEstimator().fit(risk, event, time).cum_baseline_hazard_
    np.testing.assert_allclose(np.exp(survival.breslow(*cohort, ones)[0]), hazard(time))

    target = Survival()
    codes, _ = target.for_loss(target.encode(survival_labels(event, time)), None, ones)
    logits = torch.tensor(risk, requires_grad=True)
    ours = target.loss(logits, torch.tensor(target.with_baseline(codes, risk, ones))).sum()
    naive = sum(logits[time >= time[row]].logsumexp(0) - logits[row] for row in np.flatnonzero(event))
    torch.testing.assert_close(*(torch.autograd.grad(loss, logits)[0] for loss in (ours, naive)))


def test_the_hazards_loss_and_risk_by_hand():
    target = Hazards(np.array([2.0, 6.0]))
    codes = np.array([[1, 2.0], [1, 3.0], [0, 3.0], [0, 5.0], [0, 0.5], [1, 9.0]])
    h = np.array([0.2, 0.5])
    logits = torch.tensor(h).logit().expand(6, 2)
    likelihoods = [0.2, 0.8 * 0.5, 0.8, 0.8 * 0.5, 1, 0.8 * 0.5]
    losses = target.loss(logits, torch.tensor(target.for_loss(codes, None, np.ones(6))[0]))
    np.testing.assert_allclose(losses, -np.log(likelihoods), atol=1e-12)
    np.testing.assert_allclose(target.scores(logits), 0.2 + 0.6)


def test_the_metrics_of_regression():
    rng = np.random.default_rng(0)
    y, noise, weights = rng.normal(size=50).round(1), rng.normal(size=50), rng.random(50)
    scores = (y + noise).round(1)
    peers = {"r2": metrics.r2_score, "rmse": metrics.root_mean_squared_error, "mae": metrics.mean_absolute_error}
    for name, peer in peers.items():
        for own in (None, weights):
            assert Regression.metrics[name](y, scores, own) == pytest.approx(peer(y, scores, sample_weight=own))
    assert Regression.metrics["spearman"](y, scores) == pytest.approx(spearmanr(y, scores)[0])
    assert np.isnan(Regression.metrics["r2"](np.full(3, 0.1), scores[:3]))


def test_several_labels_are_measured_each_on_its_known_rows():
    rng = np.random.default_rng(0)
    y = rng.choice([0, 1, np.nan], (60, 3))
    y[:, 2] = 0
    scores = rng.normal(size=y.shape)
    by_label = [metrics.roc_auc_score(y[known, k], scores[known, k]) for k, known in enumerate(~np.isnan(y.T[:2]))]
    assert MultiLabel.metrics["auc"](y, scores) == pytest.approx(np.mean(by_label))
