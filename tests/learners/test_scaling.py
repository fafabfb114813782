"""`scale="auto"`: ordinary data, heavy tails, sentinels and strays, sparse weights and large offsets."""

import re
import warnings

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import MinMaxScaler, StandardScaler

import milgpu
from milgpu.core.schema import Schema
from milgpu.learners import LEARNERS, MILR, SIL, SILLogistic
from milgpu.preprocessing.scaling import Scaler
from milgpu.runtime.errors import DataWarning
from tests.helpers import make, planted, with_target

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
NAMED = "has values far from all the others"
DATA = planted(60)
NEW = planted(100, seed=1)


def scaled(x, kind="auto", impute=None, new=None):
    scaler = Scaler.fit(torch.tensor(x), kind, impute)
    return scaler.on(torch.device("cpu"), torch.float64)(torch.tensor(x if new is None else new)).numpy()


def noise(rows=2000, features=3):
    return np.random.default_rng(0).normal(size=(rows, features))


def awkward():
    """An ordinary feature, a heavy tail, a feature with a sentinel, and one with two strays."""
    x = noise(400, 4)
    x[:, 1] = np.exp(2 * x[:, 1])
    x[5, 2] = -9999
    x[[7, 8], 3] = [1e7, -1e9]
    return x


def with_values(bags, rows, value, **schema):
    x = bags.x.clone()
    x[rows, :2] = value
    return milgpu.Bags(x, bags.sizes, schema=Schema(("p", "q", "r"), **schema))


def auc(model):
    return roc_auc_score(NEW.labels, model.decision_function(NEW.bags))


@pytest.mark.parametrize(("kind", "peer"), [("auto", StandardScaler), ("auto_minmax", MinMaxScaler)])
def test_ordinary_features_are_scaled_as_scikit_learn_does(kind, peer):
    rng = np.random.default_rng(0)
    prices = rng.choice([499.0, 999.0, 1499.0], 2000)
    flags = rng.random((2000, 2)) < [0.5, 0.002]
    others = [rng.exponential(size=2000), rng.integers(900, 10_000, 2000), prices, 999 * flags[:, 0], np.ones(2000)]
    x = np.column_stack([noise(), flags, *others])
    np.testing.assert_allclose(scaled(x, kind), peer().fit_transform(x), atol=1e-12)
    np.testing.assert_allclose(scaled(x, kind, new=50.5 * x), peer().fit(x).transform(50.5 * x), atol=1e-9)


def test_a_heavy_tail_is_bent_by_asinh_and_then_standardised():
    x = np.exp(2 * noise(1001, 1))
    lower, median, upper = np.quantile(x, [0.1, 0.5, 0.9])
    bent = np.arcsinh((x - median) / ((upper - lower) / 4))
    np.testing.assert_allclose(scaled(x), StandardScaler().fit_transform(bent), atol=1e-12)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(("code", "share"), [(-9999, 0.001), (999.9, 0.05), (99999, 0.3), (-32768, 0.7)])
def test_a_sentinel_is_scaled_as_a_blank_is(code, share, dtype):
    x = noise().astype(dtype)
    x[:, 1] = np.exp(x[:, 1])
    is_gap = np.random.default_rng(1).random(x.shape) < share
    coded = scaled(np.where(is_gap, dtype(code), x), impute="mean")
    np.testing.assert_allclose(coded, scaled(np.where(is_gap, np.nan, x), impute="mean"), atol=1e-12)


def test_several_sentinels_and_one_below_large_amounts_become_the_median():
    x = np.exp(8 + noise(1004, 1))
    x[:3, 0] = [-999_999, -99_999, 9_999_999]
    filled = x.copy()
    filled[:3] = np.median(x[3:])
    np.testing.assert_allclose(scaled(x)[:3], scaled(x, new=filled)[:3])


@pytest.mark.parametrize("value", [-9999.0, -12345.0])
def test_one_row_among_a_million_is_caught(value):
    x = noise(1_000_000, 2)
    x[123_457] = value
    result = scaled(x)
    np.testing.assert_allclose(np.delete(result, 123_457, 0), np.delete(x, 123_457, 0), atol=0.02)
    assert np.abs(result[123_457]).max() < 9


@pytest.mark.parametrize("value", [1e4, -1e30, 1e300])
def test_a_stray_is_clipped_but_stays_the_most_extreme(value):
    x = noise()
    x[0, 0] = value
    result = np.abs(scaled(x)[:, 0])
    assert result[1:].max() + 2 < result[0] < 8


def test_a_large_offset_costs_no_digits():
    x = awkward()[:, :2]
    scaler = Scaler.fit(torch.tensor(x + 1.7e9), "auto")
    in_float32 = scaler.on(torch.device("cpu"), torch.float32)(torch.tensor(x + 1.7e9))
    np.testing.assert_allclose(in_float32, scaled(x), atol=1e-5)


@pytest.mark.parametrize("name", ["SimpleMI", "MIWrapper"])
def test_an_offset_costs_no_digits_where_trees_take_unscaled_features(name):
    data = with_target("regression", count=20)
    late = data.bags.with_features(data.bags.x + 1.7e9)
    near, far = (LEARNERS[name](target="regression").fit(own, data.labels).predict(own) for own in (data.bags, late))
    np.testing.assert_allclose(far, near, atol=0.5)


def words():
    rng = np.random.default_rng(0)
    return rng.exponential(0.1, (600, 60)) * (rng.random((600, 60)) < 0.03)


def test_sparse_weights_are_left_alone_but_other_columns_beside_them_are_not():
    weights = words()
    np.testing.assert_array_equal(scaled(weights), weights)
    ages = 50 + 10 * noise(600, 1)
    result = scaled(np.hstack([weights, ages, 1e6 * weights[:, :1]]))
    np.testing.assert_array_equal(result[:, :60], weights)
    np.testing.assert_allclose(result[:, 60:61], StandardScaler().fit_transform(ages))
    assert result[:, 61].max() < weights.max()
    assert 0.1 < scaled(1e-6 * weights).max() < 10
    np.testing.assert_allclose(scaled(weights * np.logspace(0, 6, 60)), weights / weights.max(0))


def test_a_sentinel_among_sparse_weights_is_zero():
    weights = words()
    weights[3] = 0
    coded = weights.copy()
    coded[3] = -9999
    np.testing.assert_array_equal(scaled(coded), weights)


def test_the_logistic_penalty_on_sparse_weights_is_that_of_standardised_features():
    weights = words()
    bags = milgpu.Bags(weights, [1] * 600)
    y = (weights[:, :10].sum(1) > 0.02).astype(int)
    standard = StandardScaler().fit_transform(weights)
    expected = LogisticRegression(tol=1e-10, max_iter=1000).fit(standard, y).decision_function(standard)
    model = SILLogistic(threshold=None, tol=1e-9).fit(bags, y)
    np.testing.assert_allclose(model.decision_function(bags), expected, atol=1e-3)
    auto, usual = (MILR(target="regression", scale=scale).fit(bags, expected) for scale in ("auto", "standard"))
    np.testing.assert_allclose(auto.predict(bags), usual.predict(bags), atol=1e-3)


@pytest.mark.parametrize("kind", ["auto", "auto_minmax", "standard", "robust", None])
def test_an_unscaled_threshold_parts_the_rows_as_the_scaled_one_does(kind):
    x = awkward()[6:]
    scaler = Scaler.fit(torch.tensor(x), kind)
    for feature, column in enumerate(scaled(x, kind).T):
        values = np.unique(column)
        thresholds = np.concatenate([[values[0] - 1], (values[1:] + values[:-1]) / 2, [values[-1] + 1]])
        own_units = scaler.unscaled(feature, thresholds)
        np.testing.assert_array_equal(x[:, feature, None] <= own_units, column[:, None] <= thresholds)


def test_a_tree_gives_its_threshold_on_a_heavy_tail_in_the_features_own_units():
    amounts = np.exp(2 * noise(400, 1))
    is_large = amounts[:, 0] > 40
    text = make("MITI", scale="auto").fit(milgpu.Bags(amounts, [1] * 400), is_large).as_text()
    (threshold,) = set(re.findall(r"feature 0 (?:>|<=) ([\d.]+)", text))
    np.testing.assert_array_equal(amounts[:, 0] > float(threshold), is_large)


@pytest.mark.parametrize("impute", [None, "mean"])
def test_a_device_scales_as_the_host_does_and_never_waits(accelerator, counting, impute):
    x = awkward()
    if impute:
        x[20::7] = np.nan
    on_device = torch.tensor(x).to(accelerator)
    scale = Scaler.fit(on_device, "auto", impute).on(accelerator, torch.float64)
    with counting() as tally:
        result = scale(on_device)
    assert tally.waits == 0
    np.testing.assert_allclose(result.cpu(), scaled(x, impute=impute), atol=1e-12)


@pytest.mark.parametrize("name", ["MILR", "Net"])
def test_a_model_file_holds_the_scaler(name, tmp_path):
    bags = milgpu.Bags(awkward(), [10] * 40)
    with pytest.warns(DataWarning, match=NAMED):
        model = make(name, threshold=None).fit(bags, np.arange(40) % 2)
    milgpu.save(model, tmp_path / "model")
    loaded = milgpu.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.scaler_(bags).x, scaled(awkward()))
    np.testing.assert_array_equal(loaded.instance_scores(bags), model.instance_scores(bags))


def test_slides_on_disk_are_scaled_as_bags_in_memory_are(tmp_path):
    bags = milgpu.Bags(awkward(), [10] * 40)
    for index, bag in enumerate(bags):
        np.save(tmp_path / f"{index:02}.npy", bag.numpy())
    scores = []
    for own in (milgpu.read(tmp_path, cache_mb=0).bags, bags):
        with pytest.warns(DataWarning, match=f"bag '0+' {NAMED} in feature '2', '3'"):
            scores.append(make("ABMIL", threshold=None).fit(own, np.arange(40) % 2).instance_scores(own))
    np.testing.assert_allclose(*scores, atol=1e-6)


@pytest.mark.parametrize("name", ["SIL", "MILR", "SILForest", "SILWrapper", "Net", "CitationKNN", "MINND"])
@pytest.mark.parametrize(("rows", "value"), [([9], -9999.0), (slice(0, None, 12), 9999.0), ([9], -1e12)])
def test_extreme_rows_leave_the_fit_sound_and_are_named(name, rows, value):
    clean = make(name, threshold=None).fit(DATA.bags, DATA.labels)
    with pytest.warns(DataWarning, match=f"{NAMED} in feature 'p', 'q'"):
        model = make(name, threshold=None).fit(with_values(DATA.bags, rows, value), DATA.labels)
    assert auc(model) > auc(clean) - 0.05


def test_the_papers_forms_keep_an_extreme_row_and_say_how_not_to():
    bags = with_values(DATA.bags, [9], -9999.0)
    with pytest.warns(DataWarning, match="can spoil a fit; .* use scale='auto'"):
        model = make("CitationKNN", threshold=None, scale="minmax").fit(bags, DATA.labels)
    np.testing.assert_allclose(model.scaler_(bags).x, MinMaxScaler().fit_transform(bags.x))


def test_witnesses_that_are_strays_are_still_found():
    data, new = (planted(60, seed=seed, shift=1e5, largest=30) for seed in (0, 1))
    with warnings.catch_warnings(action="ignore", category=DataWarning):
        model = MILR(threshold=None).fit(data.bags, data.labels)
    assert roc_auc_score(new.instance_labels, model.instance_scores(new.bags)) == 1


@pytest.mark.parametrize("name", ["SIL", "Net"])
def test_a_sentinel_in_new_bags_counts_as_missing(name):
    model = make(name, threshold=None).fit(with_values(DATA.bags, [], 0.0, impute="median"), DATA.labels)
    with pytest.warns(DataWarning, match="feature 'p', 'q' has a code such as -9999, which counts as missing"):
        scores = model.instance_scores(with_values(NEW.bags, [3], 9999.0))
    np.testing.assert_allclose(scores, model.instance_scores(with_values(NEW.bags, [3], np.nan, impute="median")))


@pytest.mark.parametrize("name", ["MILR", "Net"])
def test_a_sentinel_in_a_covariate_counts_as_missing(name):
    def with_ages(gap):
        ages = 50 + 10 * noise(60, 1)
        ages[4] = gap
        return DATA.bags.with_covariates(ages)

    blank = make(name, threshold=None).fit(with_ages(np.nan), DATA.labels)
    with pytest.warns(DataWarning, match=f"bag '4' {NAMED} in covariate '0'"):
        model = make(name, threshold=None).fit(with_ages(-999.0), DATA.labels)
    np.testing.assert_allclose(model.decision_function(with_ages(-999.0)), blank.decision_function(with_ages(np.nan)))


def test_a_sentinel_spoils_no_regression():
    data, new = with_target("regression"), with_target("regression", seed=1)
    clean = SIL(target="regression").fit(data.bags, data.labels)
    with pytest.warns(DataWarning, match=NAMED):
        model = SIL(target="regression").fit(with_values(data.bags, [9], -9999.0), data.labels)
    assert model.score(new.bags, new.labels) > clean.score(new.bags, new.labels) - 0.05


def test_many_varied_values_beside_rounding_noise_are_no_strays():
    rng = np.random.default_rng(0)
    values = np.where(rng.random(2000) < 0.16, rng.choice([-1, 1], 2000) * rng.uniform(0.4, 1, 2000), 0.0)
    x = torch.from_numpy(values + 1e-5 * rng.normal(size=2000))[:, None]
    scaler = Scaler.fit(x, "auto")
    assert not scaler.ranges.has_strays.any()
    scaled = scaler.on(x.device, torch.float64)(x)
    np.testing.assert_array_equal(scaled[:, 0].argsort(), x[:, 0].argsort())
