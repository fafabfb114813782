"""Time stamps, text of many levels and gaps, from the reader to a stored model."""

import hashlib

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import milgpu
from milgpu.core.schema import level_hashes
from milgpu.learners import MILR, BoostedTrees
from milgpu.learners.meta.average import Averaged
from milgpu.preprocessing import columns
from milgpu.runtime.errors import DataWarning, InputError
from tests.helpers import NAMES, each, make

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")


def payments(count=300, seed=0, evidence=("shop", "time", "amount")):
    """Six payments to an account. In every third account one is fraud: in one of five shops, at night, and large."""
    rng = np.random.default_rng(seed)
    n_rows = 6 * count
    fraud = np.arange(n_rows) % 18 == 2

    def telling(column, values, ordinary):
        return np.where(fraud & (column in evidence), values, ordinary)

    hours = telling("time", rng.uniform(1, 4, n_rows), rng.uniform(6, 23, n_rows))
    seconds = 86400 * rng.integers(0, 60, n_rows) + (3600 * hours).astype(int)
    amounts = rng.normal(telling("amount", 6, 3), 1).round(2)
    return pd.DataFrame(
        {
            "bag": np.arange(n_rows) // 6,
            "label": (np.arange(n_rows) // 6 % 3 == 0).astype(int),
            "instance_label": fraud.astype(int),
            "time": pd.Timestamp("2025-03-01") + pd.to_timedelta(seconds, "s"),
            "shop": [f"s{own}" for own in telling("shop", rng.integers(0, 5, n_rows), rng.integers(4, 150, n_rows))],
            "amount": np.where(rng.random(n_rows) < 0.05, np.nan, amounts),
            "card": rng.choice(["debit", "credit", None], n_rows),
        }
    )


TABLE = payments()
DATA = milgpu.read(TABLE)


def test_a_time_gives_its_hour_its_weekday_and_its_age():
    assert DATA.bags.schema.names[:5] == ("time.hour", "time.weekday", "time.age", "shop.count", "shop.effect")
    time = TABLE["time"].dt
    np.testing.assert_allclose(DATA.bags.x[:, 0], time.hour + time.minute / 60 + time.second / 3600, atol=1e-5)
    np.testing.assert_array_equal(DATA.bags.x[:, 1], time.weekday)
    model = MILR().fit(DATA.bags[:10], DATA.labels[:10])
    first, last = TABLE["time"][:60].agg(["min", "max"])
    ages = (last - TABLE["time"].clip(first, last)) / pd.Timedelta(days=1)
    np.testing.assert_allclose(columns.encoded(DATA.bags, model.schema_).x[:, 2], ages, atol=0.01)


@pytest.mark.parametrize(
    "spelling",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%SZ",
        "%Y-%m-%dT%H:%M:%S.%f+05:30",
        "%Y/%m/%d %H:%M:%S",
        "%d/%m/%Y %H:%M:%S",
        "%m/%d/%Y %I:%M:%S %p",
        "%d.%m.%Y %H:%M:%S",
        "%d %b %Y %H:%M:%S",
        "%B %d, %Y %H:%M:%S",
    ],
)
def test_a_file_gives_the_frames_features_however_it_spells_a_time(spelling, tmp_path):
    table = TABLE.assign(time=TABLE["time"].mask(TABLE.index % 50 == 1))
    table.assign(time=table["time"].dt.strftime(spelling)).to_csv(tmp_path / "t.csv", index=False)
    np.testing.assert_allclose(milgpu.read(tmp_path / "t.csv").bags.x, milgpu.read(table).bags.x, atol=1e-5)


def test_a_zone_keeps_its_local_clock_in_every_format(tmp_path):
    local = TABLE.assign(time=TABLE["time"].dt.tz_localize("Asia/Tokyo"))
    local.to_parquet(tmp_path / "t.parquet")
    local.to_csv(tmp_path / "t.csv", index=False)
    TABLE.to_excel(tmp_path / "t.xlsx", index=False)
    arrow = local.convert_dtypes(dtype_backend="pyarrow")
    for source in (local, arrow, *(tmp_path / f"t.{suffix}" for suffix in ("parquet", "csv", "xlsx"))):
        np.testing.assert_allclose(milgpu.read(source).bags.x, DATA.bags.x, atol=1e-5)


def test_a_cell_that_is_no_date_is_named_and_a_declared_column_stays_text():
    days = TABLE["time"].dt.strftime("%Y-%m-%d")
    with pytest.raises(InputError, match="row 7, column 'time': 'soon' is not a date"):
        milgpu.read(TABLE.assign(time=days.mask(TABLE.index == 7, "soon")))
    as_text = milgpu.read(TABLE.assign(time=days), categorical=["time", "shop"])
    assert set(as_text.bags.schema.levels) == {"time", "shop", "card"}
    assert milgpu.read(TABLE.assign(time=days), like=as_text).bags.schema.names == as_text.bags.schema.names


def test_a_date_that_gives_the_label_away_is_left_out():
    opened = pd.Timestamp("2020-01-01") + pd.to_timedelta(TABLE["bag"] + 1000 * TABLE["label"], "D")
    with pytest.warns(DataWarning, match="'opened' is constant in every bag and nearly gives the label away"):
        assert milgpu.read(TABLE.assign(opened=opened)).bags.schema.names == DATA.bags.schema.names


def test_the_hashes_never_change():

    digest = hashlib.blake2b(b"acme", digest_size=8).digest()
    halves = [int.from_bytes(digest[start : start + 3], "little") for start in (0, 4)]
    hashes = level_hashes(["acme", "ACME", "Acme", "aCme"])
    assert hashes[:3].tolist() == [halves] * 3
    assert hashes[3].tolist() != halves


def test_the_levels_features_are_a_group_bys():
    train = TABLE[TABLE["bag"] < 200].drop_duplicates(["bag", "shop"])
    centred = (train["label"] - train["label"].mean()).groupby(train["shop"])
    expected = pd.DataFrame({"count": np.log1p(centred.size()), "effect": centred.sum() / (centred.size() + 5)})
    new = TABLE.assign(shop=TABLE["shop"].mask(TABLE.index % 7 == 0, "unheard of"))
    model = MILR().fit(DATA.bags[:200], DATA.labels[:200])
    found = columns.encoded(milgpu.read(new, like=model).bags, model.schema_).x[:, 3:5]
    np.testing.assert_allclose(found, expected.reindex(new["shop"], fill_value=0), atol=1e-6)


@pytest.mark.parametrize("learner", [MILR(), BoostedTrees()], ids=str)
@pytest.mark.parametrize("evidence", ["shop", "time"])
def test_either_column_alone_finds_the_instances(learner, evidence):
    data = milgpu.read(payments(evidence=[evidence]))
    assert milgpu.cross_validate(learner, data, 3).metrics["instance_auc"] > 0.97


def test_levels_that_say_nothing_are_not_trusted():
    """Each level is in two bags. Encoded with its own label, a training bag would be told by its levels alone."""
    rng = np.random.default_rng(0)
    table = payments(evidence=["amount"]).assign(shop=[f"s{own}" for own in rng.permutation(1800) % 880])
    model = BoostedTrees().fit(milgpu.read(table).bags, DATA.labels)
    assert model.feature_importances_[3:5].sum() < 0.2 < model.feature_importances_[5]


def test_nothing_of_the_test_bags_reaches_the_model():
    is_test = TABLE["bag"] >= 200
    other = TABLE.assign(
        time=TABLE["time"].mask(is_test, TABLE["time"] + pd.Timedelta(days=400)),
        shop=TABLE["shop"].mask(is_test, "s7"),
        amount=TABLE["amount"].mask(is_test, -TABLE["amount"]),
        label=TABLE["label"].mask(is_test, 1 - TABLE["label"]),
    ).drop(columns="instance_label")
    split = [(np.arange(200), np.arange(200, 300))]
    results = (milgpu.cross_validate(MILR(), data, split, keep_models=True) for data in (DATA, milgpu.read(other)))
    first, second = (result.folds[0].model.instance_scores(DATA.bags) for result in results)
    np.testing.assert_allclose(first, second, atol=1e-9)


@pytest.mark.filterwarnings("ignore::milgpu.runtime.errors.ConstantScoresWarning")
@pytest.mark.parametrize("name", each(NAMES))
def test_every_learner_takes_the_table_and_later_ones(name, tmp_path):
    model = make(name, "auto").fit(DATA.bags[:45], DATA.labels[:45])
    milgpu.save(model, tmp_path / "model")
    loaded = milgpu.load(tmp_path / "model")
    np.testing.assert_allclose(loaded.instance_scores(DATA.bags[45:]), model.instance_scores(DATA.bags[45:]))
    later = payments(60, seed=1)
    later["time"] += pd.Timedelta(days=700)
    later["shop"] = "new " + later["shop"]
    later.loc[3, ["time", "shop"]] = None
    assert np.isfinite(loaded.decision_function(milgpu.read(later, like=loaded).bags)).all()


def test_new_rows_score_alike_by_every_route():
    model = milgpu.BagSearchCV(MILR(), 2, cv=2).fit(DATA.bags[:200], DATA.labels[:200])
    few = TABLE[TABLE["bag"] >= 290]
    expected = model.decision_function(DATA.bags[290:])
    by_itself = milgpu.read(few, keep="shop").bags
    assert "shop" in by_itself.schema.levels
    frames = [frame for _, frame in few.groupby("bag")]
    for bags in (milgpu.read(few.iloc[:, ::-1], like=model).bags, by_itself, frames):
        np.testing.assert_allclose(model.decision_function(bags), expected, atol=1e-3)
    np.testing.assert_allclose(model.best_estimator_.decision_function(DATA.bags[290:]), expected)
    with pytest.warns(DataWarning, match="has seen 20 of these 30"):
        milgpu.evaluate(model, DATA[180:210])


def test_a_one_hot_model_takes_a_table_of_many_levels():
    few = TABLE.assign(shop=TABLE["shop"].str[:2])
    model = MILR().fit(milgpu.read(few).bags, DATA.labels)
    new = pd.concat([few] * 2, ignore_index=True).assign(bag=np.arange(3600) // 6)
    new.loc[2400:, "shop"] = [f"other {number}" for number in range(1200)]
    with pytest.warns(DataWarning, match="unseen in training"):
        expected = model.decision_function(milgpu.read(new, like=model).bags)
    np.testing.assert_allclose(model.decision_function(milgpu.read(new).bags), expected, atol=1e-3)


def test_each_averaged_model_encodes_for_itself():
    models = [fold.model for fold in milgpu.cross_validate(MILR(), DATA, 3, keep_models=True).folds]
    expected = np.mean([model.instance_scores(DATA.bags) for model in models], 0)
    np.testing.assert_allclose(Averaged(models).instance_scores(DATA.bags), expected)


@pytest.mark.parametrize("name", ["MILR", "ABMIL", "BoostedTrees"])
def test_a_gap_that_training_never_had_gets_the_median(name):
    whole = TABLE.dropna().drop(columns=["time", "shop", "card", "instance_label"])
    data = milgpu.read(whole)
    model = make(name).fit(data.bags, data.labels)
    is_gap = np.arange(len(whole)) % 9 == 0
    with_gaps, filled = (
        whole.assign(amount=whole["amount"].mask(is_gap, own)) for own in (None, whole.amount.median())
    )
    scores = [model.instance_scores(milgpu.read(table, like=model).bags) for table in (with_gaps, filled)]
    np.testing.assert_allclose(*scores, atol=0.02)


@pytest.mark.parametrize("target", ["regression", "three"])
def test_levels_are_learned_for_other_targets(target):
    table = payments(450, evidence=["shop"]).drop(columns="instance_label")
    is_second = table["bag"] % 3 == 1
    table.loc[is_second & (table.index % 6 == 0), "shop"] = "rival"
    table["label"] = table["label"] * 2 + ~is_second * (1 - table["label"])
    data = milgpu.read(table, target="regression" if target == "regression" else None)
    scores = BoostedTrees().fit(data.bags[:300], data.labels[:300]).decision_function(data.bags[300:])
    assert roc_auc_score(data.labels[300:] == 2, scores if scores.ndim == 1 else scores[:, 2]) > 0.95


def hours_of(*cells, **options):
    return milgpu.read(pd.DataFrame({"bag": range(len(cells)), "when": cells}), **options).bags.x[:, 0].tolist()


def test_odd_spellings_placeholders_and_times_of_day():
    zoned = ["2024-03-05 05:30 PM +02:00", "2024-03-05 17:30:00 GMT+2", "5 Mar 2024 17:30 CET", "05MAR2024 17:30"]
    assert hours_of(*zoned) == [17.5] * 4
    np.testing.assert_array_equal(
        hours_of("2024-03-05 06:00", "0000-00-00", "soon", missing="soon"), [6, np.nan, np.nan]
    )
    np.testing.assert_array_equal(hours_of("13:30", "06:00:00", None), [13.5, 6, np.nan])
    with pytest.raises(InputError, match="'pending' is not a date"):
        hours_of(*["pending"] * 50, *pd.date_range("2024", periods=99).astype(str))


def test_the_order_of_day_and_month_is_each_columns_own_and_is_never_mixed():
    with pytest.raises(InputError, match="both '25/12/2024' and '12/26/2024'"):
        hours_of("25/12/2024", "03/05/2024", "12/26/2024")
    with pytest.raises(InputError, match="'25/12/2024' is not month_first"):
        hours_of("25/12/2024", "03/05/2024", dates="month_first")
    table = pd.DataFrame({"bag": [0, 1], "uk": ["03/05/2024", "25/12/55"], "us": ["03/05/2024", "12/25/1955"]})
    data = milgpu.read(table)
    assert data.bags.x[1, 2] == data.bags.x[1, 5] < 0
    np.testing.assert_array_equal(milgpu.read(table[:1], like=data).bags.x, data.bags.x[:1])


@pytest.mark.parametrize("label", ["label", "instance_label"])
def test_a_column_that_is_blank_by_the_label_is_left_out(label):
    with pytest.warns(DataWarning, match="'refund' gives a label away by where it is blank"):
        data = milgpu.read(TABLE.assign(refund=TABLE["time"].where(TABLE[label] == 1)))
    assert data.bags.schema.names == DATA.bags.schema.names


def test_an_inner_fold_learns_its_levels_without_its_held_out_labels():
    train, test = np.arange(200), np.arange(200, 300)
    flipped = np.append(DATA.labels[train], 1 - DATA.labels[test])
    scores = [MILR().held_out_scores(DATA.bags, y, [{}, {"C": 3}], [(train, test)]) for y in (DATA.labels, flipped)]
    np.testing.assert_array_equal(*scores)


def test_a_transformer_gets_the_learned_features():
    data = milgpu.read(payments(evidence=["shop"]).drop(columns=["amount", "card"]))
    pipeline = make_pipeline(milgpu.InstanceTransformer(StandardScaler()), MILR()).fit(
        data.bags[:200], data.labels[:200]
    )
    assert roc_auc_score(data.labels[200:], pipeline.decision_function(data.bags[200:])) > 0.9
