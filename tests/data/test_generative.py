import numpy as np
import pytest
from scipy import stats

from milgpu import InputError
from milgpu.data import FiniteProcess, GaussianMixture, IIDTuples

CONDITIONALS = [[0.5, 0.5, 0.0], [0.2, 0.3, 0.5], [0.0, 0.6, 0.4]]


def finite(conditionals=CONDITIONALS):
    return FiniteProcess([[2.0], [0.0], [1.0]], [0, 0, 1], [0.5, 0.25, 0.25], [0, 1, 1], conditionals)


TUPLES = IIDTuples(lambda count, rng: rng.random((count, 1)), lambda x: x[:, 0] > 0.8, 3, 0.2)


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("process", [GaussianMixture(0.1), GaussianMixture(0.04, "varying"), finite(), TUPLES])
def test_the_empirical_concept_is_the_formula(process, size):
    data = process.sample(60_000, size)
    x, inherited = data.bags.x.numpy(), np.repeat(data.labels, size)
    assert not data.instance_labels[inherited == 0].any()
    c = process.concept(x)
    for rows in np.array_split(np.argsort(x.sum(1), kind="stable"), 10):
        assert inherited[rows].mean() == pytest.approx(c[rows].mean(), abs=0.02)
    assert (c[data.instance_labels == 0] <= 1 - process.gamma + 1e-12).all()


def test_the_gaussian_mixture_is_the_papers():
    x = GaussianMixture(0.04, "varying").sample(20_000).bags.x.numpy()
    assert stats.kstest(x.sum(1), lambda s: (stats.norm.cdf(s) + stats.norm.cdf(s - 2)) / 2).pvalue > 0.01
    assert stats.kstest(x[:, 0] - x[:, 1], "norm").pvalue > 0.01
    points = np.array([[1, 0.01], [1, 0], [0, -0.5], [-9, 0]])
    np.testing.assert_allclose(GaussianMixture(0.04, "varying").concept(points), [1, 0.96, 0.88, 0.8])
    np.testing.assert_allclose(GaussianMixture(0.04).concept(points), [1, 0.96, 0.96, 0.96])


def test_definition_1():
    process = finite()
    assert process.gamma == pytest.approx(0.25 / 0.475)
    assert process.violations(0.5, [0.3, 0.475, 0.225]) == []
    assert [text[:11] for text in process.violations(0.6, [0.3, 0.5, 0.2])] == ["condition 1"] * 2 + ["condition 3"]
    leaky = finite([[0.5, 0.4, 0.1], *CONDITIONALS[1:]])
    assert leaky.violations(0.1) == ["condition 2: the negative bag 0 can give the positive instance 2"]
    with pytest.raises(InputError, match="is negative and gave a positive instance"):
        leaky.sample(100, 5)
    assert finite([[1, 0, 0], *CONDITIONALS[1:]]).gamma == 0  # a fork that is only ever seen with a spoon


def test_tuples_are_labelled_by_their_instances():
    data = TUPLES.sample(200, 3)
    np.testing.assert_array_equal(data.labels, data.instance_labels.reshape(200, 3).max(1))
