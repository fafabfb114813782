"""The two papers' formulas and statistics."""

import math
from itertools import permutations

import numpy as np
import pytest
from scipy import stats

from milgpu import InputError
from milgpu.evaluation import agreement, bounds, levels, ranking
from milgpu.learners import MDD, SIL
from tests.helpers import planted


def test_the_transforms_and_properness():
    def f(x):
        return x[:, 0] > 1

    def by_mean(bags):
        return np.array([bag.mean() > 1 for bag in bags])

    bags = [np.array([[0.0], [3]]), np.array([[0.0], [0], [2]]), np.array([[1.0]])]
    assert levels.bag_classifier(f)(bags).tolist() == [True, True, False]
    assert levels.instance_classifier(levels.bag_classifier(f))(bags[1]).tolist() == f(bags[1]).tolist()
    assert levels.improper_bags(levels.bag_classifier(f), bags).tolist() == []
    assert levels.improper_bags(by_mean, bags).tolist() == [1]
    data = planted()
    assert not len(levels.improper_bags(SIL(threshold=None).fit(data.bags, data.labels), data.bags))
    model = MDD(threshold=None).fit(data.bags, data.labels)
    outvoted = levels.improper_bags(model, data.bags)
    assert len(outvoted)
    np.testing.assert_array_equal(outvoted, levels.improper_bags(model.decision_function, data.bags))


@pytest.mark.parametrize(("tpr", "tnr"), [(0.6, 0.8), (0.3, 0.95), (0.9, 0.5)])
def test_monte_carlo_confirms_the_exact_formula_and_not_the_printed_one(tpr, tnr):
    rng, positives, negatives = np.random.default_rng(0), np.array([1, 2, 1, 0, 0, 0]), np.array([4, 3, 9, 5, 1, 3])
    hits, alarms = rng.binomial(positives, tpr, (50_000, 6)), rng.binomial(negatives, 1 - tnr, (50_000, 6))
    seen = np.mean((hits + alarms > 0) == (positives > 0))
    assert levels.expected_bag_accuracy(tpr, tnr, positives, negatives) == pytest.approx(seen, abs=0.003)
    assert levels.expected_bag_accuracy(tpr, tnr, positives, negatives, exact=False) < seen - 0.02
    right = np.mean((hits + negatives - alarms).sum(1) / 29)
    assert levels.expected_instance_accuracy(tpr, tnr, positives, negatives) == pytest.approx(right, abs=0.002)


@pytest.mark.parametrize("seed", range(10))
def test_statistics_with_ties_agree_with_scipy_and_with_counting(seed):
    scores = np.random.default_rng(seed).integers(5, size=(9, 6)) / 4
    a, b = scores[:2]
    assert agreement.spearman([*a, np.nan], [*b, 1]) == pytest.approx(stats.spearmanr(a, b).statistic)
    pairs = [a[i] > a[j] for i, j in permutations(range(6), 2) if b[i] > b[j]]
    assert agreement.higher_given(a, b) == pytest.approx(np.mean(pairs))
    ranks = np.array([[1 + np.sum(row > v) + (np.sum(row == v) - 1) / 2 for v in row] for row in scores])
    np.testing.assert_allclose(ranking.average_ranks(scores), ranks.mean(0))
    np.testing.assert_array_equal(agreement.global_ranking(scores), stats.rankdata(ranks.sum(0)))
    assert ranking.friedman(scores) == pytest.approx(tuple(stats.friedmanchisquare(*scores.T)))


@pytest.mark.parametrize(
    ("alpha", "critical_values"),
    [
        (0.05, [1.960, 2.343, 2.569, 2.728, 2.850, 2.949, 3.031, 3.102, 3.164]),
        (0.1, [1.645, 2.052, 2.291, 2.459, 2.589, 2.693, 2.780, 2.855, 2.920]),
    ],
)
def test_demsars_table_5a(alpha, critical_values):
    for k, q in enumerate(critical_values, 2):
        assert ranking.critical_difference(k, 12, alpha) / math.sqrt(k * (k + 1) / 72) == pytest.approx(q, abs=1e-3)


def test_groups_and_undefined_cases():
    ordered = ranking.compare_ranks(np.tile([1, 4, 3, 2], (6, 1)))
    assert ordered.alpha == 0.1
    assert [group.tolist() for group in ordered.groups()] == [[1, 2], [2, 3], [3, 0]]
    assert [group.tolist() for group in ranking.compare_ranks(np.ones((5, 3))).groups()] == [[0, 1, 2]]
    assert math.isnan(agreement.spearman([1, 1], [1, 2]))
    assert agreement.global_ranking([[1, 2, np.nan], [1, 3, 2]]).tolist() == [3, 1, 2]
    with pytest.raises(InputError, match="data set 0 has no score for learner 1"):
        ranking.compare_ranks([[1, np.nan]])


def test_the_bounds():
    assert bounds.accuracy_sample_order(0.1, 1 / math.e, 0.1, 3) == pytest.approx(100 * (3 * math.log(100) + 1))
    assert bounds.auc_sample_order(0.5, 1, 0.5, 2, 0.75) == pytest.approx(16**4 * 2 * math.log(16))
    with pytest.raises(InputError, match="gamma must be"):
        bounds.accuracy_sample_order(0.1, 0.1, 0, 3)
