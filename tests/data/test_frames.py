"""Data frames in and out. The oracle is the same table as a file, or pandas' own joins."""

import builtins
import io
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.compose import ColumnTransformer
from sklearn.decomposition import PCA
from sklearn.feature_selection import SelectKBest
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import KFold, cross_val_predict, cross_val_score, train_test_split
from sklearn.pipeline import make_pipeline

import milgpu
from milgpu import Bags, Dataset, InputError
from milgpu.learners import MILR, SILLogistic, Thresholded
from milgpu.runtime.errors import DataWarning
from tests.helpers import make, needles, with_target

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
FEATURES = ["a", "b", "c"]


def to_polars(frame):
    return pytest.importorskip("polars").from_pandas(frame)


LIBRARIES = {"pandas": lambda frame: frame, "polars": to_polars, "arrow": pa.Table.from_pandas}


def table(ids=None):
    """Forty bags of four rows, shuffled, under an index of their own."""
    rng = np.random.default_rng(0)
    bag = np.arange(160) // 4
    witness = (bag % 3 == 0) & (np.arange(160) % 4 == 0)
    frame = pd.DataFrame(rng.normal(size=(160, 3)) + 4 * witness[:, None], columns=FEATURES)
    frame = frame.assign(id=bag if ids is None else ids[bag], label=(bag % 3 == 0) * 1, instance_label=witness * 1)
    frame = frame.assign(ring=rng.choice(["five", "six"], 160), pose=[f"{n:03}" for n in range(160)])
    return frame.sample(frac=1, random_state=0).set_axis(np.arange(160)[::-1] * 7)


def assert_same(found, expected):
    assert found.feature_names == expected.feature_names
    assert found.bags.x.tolist() == expected.bags.x.tolist()
    for name in ("bag_ids", "labels", "instance_labels", "instance_ids", "groups", "weights", "parts", "coords"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), name)


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_frame_reads_as_its_file_does_with_every_option(library, tmp_path):
    frame = table().reset_index(drop=True)
    frame = frame.assign(site=frame.id // 2, w=frame.id / 8, code=np.arange(160) % 3, px=frame.a.round(), py=1.0)
    frame = frame.assign(part=np.where(frame.id < 30, "train", "test"), seen=frame.b > 0, c=frame.c.mask(frame.a > 1))
    frame = frame.assign(ring=frame.ring.astype("category"), day=pd.to_datetime("2024-02-03"), note="x")
    options = {"instance_id": "pose", "group": "site", "weight": "w", "categorical": "code", "coords": ["px", "py"]}
    options |= {"split": "part", "ignore": "note", "impute": "mean", "dtype": "float64"}
    frame.to_csv(tmp_path / "a.csv", index=False)
    before = frame.copy()
    found = milgpu.read(LIBRARIES[library](frame), **options)
    expected = milgpu.read(tmp_path / "a.csv", **options)
    for data in (found, expected):
        data.bags.x.nan_to_num_(-99)
    assert_same(found, expected)
    assert found.feature_names == [
        *FEATURES,
        "ring=five",
        "ring=six",
        "code=0",
        "code=1",
        "code=2",
        "seen",
        "day.hour",
        "day.weekday",
        "day.age",
    ]
    pd.testing.assert_frame_equal(frame, before)


def test_pandas_own_types_and_an_index_of_ids():
    frame = table().drop(columns="pose")
    expected = milgpu.read(frame)
    assert_same(milgpu.read(frame.convert_dtypes()), expected)
    assert_same(milgpu.read(frame.convert_dtypes(dtype_backend="pyarrow")), expected)
    assert_same(milgpu.read(frame.astype(object)), expected)
    assert_same(milgpu.read(frame.astype({"id": float}).rename_axis("row").set_index("id", append=True)), expected)


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        (lambda f: f.assign(a=f.a.mask(f.index == 21, np.inf)), {}, "^row 21, column 'a': the value is inf"),
        (lambda f: f.assign(a=[[1]] * 160), {}, "column 'a' holds lists"),
        (lambda f: f.drop(columns="id"), {}, "no column names the bags"),
        (lambda f: f.head(0), {}, "no rows"),
        (lambda f: f, {"sheet": "x"}, "sheet= does not apply to a data frame"),
        (lambda f: f.to_numpy(), {}, "expected a path, or a pandas, Polars or Arrow table; got ndarray"),
    ],
)
def test_a_mistake_in_a_frame_is_named(change, options, message):
    with pytest.raises(InputError, match=message):
        milgpu.read(change(table().drop(columns="pose")), **options)


def test_scores_come_back_on_the_users_rows():
    frame = table()
    data = milgpu.read(frame, instance_id="pose")
    result = milgpu.cross_validate(SILLogistic(threshold=None), data, 4)
    instances = result.to_frame("instance")
    assert list(instances) == ["bag_id", "instance", "instance_id", "fold", "label", "score", "prediction"]
    assert instances.index.equals(frame.index)
    for ours, theirs in (("bag_id", frame.id), ("instance_id", frame.pose), ("label", frame.instance_label)):
        assert instances[ours].tolist() == theirs.tolist()
    assert instances.instance.tolist() == frame.groupby("id").cumcount().tolist()
    assert roc_auc_score(frame.instance_label, instances.score) == result.metrics["instance_auc"]
    bags = result.to_frame("bag").set_index("bag_id")
    pd.testing.assert_series_equal(bags.score.sort_index(), instances.groupby("bag_id").score.max())
    assert len(milgpu.cross_validate(SILLogistic(), data, 2, repeats=2).to_frame("instance")) == 320


def test_a_part_of_the_data_and_attention_come_back_too():
    frame = table().drop(columns="pose")
    data = milgpu.read(frame)
    model = make("ABMIL").fit(data.bags, data.labels)
    new = milgpu.read(frame.drop(columns=["label", "instance_label"]), like=model)
    found = milgpu.evaluate(model, new[[7, 2]]).to_frame("instance")
    assert list(found) == ["bag_id", "instance", "score", "prediction", "attention"]
    assert found.index.equals(frame.index[frame.id.astype(str).isin(new.bag_ids[[7, 2]])])


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_loaded_model_scores_one_bag_with_text_without_the_disk(library, tmp_path, monkeypatch):
    frame = table()
    data = milgpu.read(frame, instance_id="pose")
    milgpu.save(Thresholded(MILR(), cv=2).fit(data.bags, data.labels), tmp_path / "model.safetensors")
    model = milgpu.load(tmp_path / "model.safetensors")
    rows = frame[(frame.id == 3) & (frame.ring == "six")].reset_index(drop=True)
    expected = model.instance_scores([np.column_stack([rows[FEATURES].astype("float32"), [[0, 1]] * len(rows)])])
    whole, bare = (LIBRARIES[library](one) for one in (rows, rows[["ring", "c", "b", "a"]]))
    for module in (builtins, io):
        monkeypatch.setattr(module, "open", None)
    for bags in (milgpu.read(whole, like=model).bags, milgpu.read(bare, like=model).bags, [whole], [bare]):
        np.testing.assert_allclose(model.instance_scores(bags), expected, rtol=1e-6)


@pytest.mark.parametrize("ids", [np.arange(40), np.array([f"m{n}" for n in range(40)])], ids=["numbers", "text"])
def test_a_series_goes_to_the_bags_by_id(ids):
    frame = table(ids)
    bags = Bags.from_rows(frame[FEATURES], frame.id)
    by_id = frame.groupby("id").label.max()
    expected = by_id[bags.ids].to_numpy()
    data = Dataset(bags, by_id, groups=by_id, weights=by_id + 1, instance_labels=frame.instance_label)
    assert data.labels.tolist() == data.groups.tolist() == (data.weights - 1).tolist() == expected.tolist()
    assert (data.instance_labels == (bags.x.sum(1) > 6).numpy()).all()
    assert Dataset(bags[:9], by_id).labels.tolist() == expected[:9].tolist()
    model = MILR().fit(bags, by_id, sample_weight=by_id + 1)
    np.testing.assert_array_equal(model.coef_, MILR().fit(bags, expected, sample_weight=expected + 1).coef_)
    assert model.score(bags, by_id) == milgpu.scorer("bag_auc")(model, bags, by_id) == 1
    with pytest.raises(InputError, match=r"lacks bag .*Dataset\(bags, series\).labels"):
        cross_val_score(MILR(), bags, by_id, cv=KFold(2), error_score="raise")


def test_positions_stay_where_the_index_is_not_the_ids():
    frame = table()
    labels = pd.Series(np.arange(40) % 2)
    unnamed = Bags.from_list([np.ones((1, 1))] * 40)
    assert Dataset(unnamed, labels[::-1].rename_axis("id")).labels.tolist() == labels[::-1].tolist()
    frame = frame.sort_values("id")
    bags, _, some, _ = train_test_split(Bags.from_rows(frame[FEATURES], frame.id + 1), labels, random_state=0)
    assert Dataset(bags, some).labels.tolist() == some.tolist()
    chosen = Bags.from_list([rows[FEATURES] for _, rows in frame.groupby("id")], ids=np.arange(140, 100, -1))
    assert Dataset(chosen, labels).labels.tolist() == labels.tolist()
    with pytest.raises(InputError, match="lacks the bags' ids"):
        Dataset(chosen, labels.add_prefix("patient "))
    with pytest.raises(InputError, match="could be positions or the bags' ids"):
        Dataset(Bags.from_list([np.ones((1, 1))] * 40, ids=np.arange(40)[::-1]), labels)


@pytest.mark.parametrize(
    "frame",
    [table(), table(np.arange(40) * 3 + 100), table().sort_values("id").assign(id=lambda f: "m" + f.id.astype(str))],
    ids=["ids from 0", "other numbers", "m9 before m10"],
)
def test_sorted_values_without_ids_are_refused_and_each_way_out_works(frame):
    bags = Bags.from_rows(frame[FEATURES], frame.id)
    by_bag = frame.groupby("id", as_index=False).label.max()
    expected = [frame.label[frame.id == bag].max() for bag in bags.ids]
    model = MILR(threshold=None).fit(bags, expected)
    for use in (
        lambda: MILR().fit(bags, by_bag.label),
        lambda: MILR().fit(bags, expected, sample_weight=by_bag.label + 1),
        lambda: Dataset(bags, expected, groups=by_bag.id),
        lambda: Dataset(milgpu.read(frame[["id", *FEATURES]]).bags, by_bag.label),
        lambda: bags.with_covariates(by_bag[["label"]]),
        lambda: model.score(bags, by_bag.label),
        lambda: milgpu.scorer()(model, bags, by_bag.label),
        lambda: cross_val_score(MILR(), bags, by_bag.label, cv=KFold(2), error_score="raise"),
    ):
        with pytest.raises(InputError, match=r"would go by position.*without as_index=False"):
            use()
    in_order = frame.groupby("id", sort=False, as_index=False).label.max().label.to_numpy()
    for labels in (by_bag.set_index("id").label, frame.label, in_order, frame.drop_duplicates("id").label):
        assert Dataset(bags, labels).labels.tolist() == expected
    data = Dataset(bags, expected, weights=pd.Series(np.ones(40)))
    assert model.score(data.bags, pd.Series(data.y)) == 1


@pytest.mark.parametrize(
    "column",
    [
        lambda frame, name: frame[name],
        lambda frame, name: frame[name].to_numpy(),
        lambda frame, name: frame[name].tolist(),
        lambda frame, name: to_polars(frame)[name],
        lambda frame, name: frame[name].sort_index(),
        lambda frame, name: frame.set_index("id")[name].sort_index(),
        lambda frame, name: frame[name].mask(frame.duplicated("id")),
    ],
    ids=["series", "array", "list", "polars", "reordered", "by id", "on the first row"],
)
def test_labels_groups_and_weights_may_have_a_value_for_each_row(column):
    frame = table().assign(patient=lambda f: f.id // 2, weight=lambda f: 1 + f.id % 4)
    bags = Bags.from_rows(frame[FEATURES], frame.id)
    labels, groups, weights = (column(frame, name) for name in ("label", "patient", "weight"))
    expected = frame.groupby("id").first().loc[bags.ids]
    data = Dataset(bags, labels, groups=groups, weights=weights)
    for found, name in ((data.labels, "label"), (data.groups, "patient"), (data.weights, "weight")):
        assert found.tolist() == expected[name].tolist()
    model = MILR(threshold=None).fit(bags, labels, sample_weight=weights)
    by_bag = MILR(threshold=None).fit(bags, expected.label.to_numpy(), sample_weight=expected.weight.to_numpy())
    np.testing.assert_array_equal(model.coef_, by_bag.coef_)
    assert model.score(bags, labels, weights) == milgpu.scorer()(model, bags, labels) == 1


def test_ids_of_digits_that_are_text_are_sorted_as_text():
    frame = table().sort_values("id").astype({"id": str})
    with pytest.raises(InputError, match="would go by position"):
        Dataset(Bags.from_rows(frame[FEATURES], frame.id), frame.groupby("id", as_index=False).label.max().label)


def test_rows_that_disagree_are_no_bag_labels():
    frame = table()
    bags = Bags.from_rows(frame[FEATURES], frame.id)
    with pytest.raises(InputError, match=r"the rows of bag \d+ disagree; .*groupby"):
        MILR().fit(bags, frame.instance_label)
    assert Dataset(bags[:7], frame.label).labels.tolist() == (bags.ids[:7] % 3 == 0).tolist()


def test_an_array_in_another_order_is_refused_where_its_values_show_it():
    source = needles(120, 60, 4, features=6)
    frame = pd.DataFrame(source.bags.x.numpy()).assign(id=np.arange(480) // 4, truth=source.instance_labels)
    frame = frame.sample(frac=1, random_state=0)
    bags = Bags.from_rows(frame[list(range(6))], frame.id)
    by_id = frame.groupby("id").truth.max()
    with pytest.raises(InputError, match="seem to follow the sorted ids"):
        MILR().fit(bags, by_id.to_numpy())
    rng = np.random.default_rng(0)
    for labels in (by_id[bags.ids].to_numpy(), *(rng.permutation(by_id) for _ in range(50))):
        assert Dataset(bags, labels).labels.tolist() == labels.tolist()
    with pytest.raises(InputError, match=r"pass instance_labels\[bags.source_rows\]"):
        Dataset(bags, by_id, instance_labels=frame.truth.to_numpy())
    data = Dataset(bags, by_id, instance_labels=frame.truth.to_numpy()[bags.source_rows])
    assert roc_auc_score(data.instance_labels, bags.x.sum(1)) > 0.99


def test_several_labels_are_scored_by_their_names():
    source = with_target("multilabel")
    labels = pd.DataFrame(np.nan_to_num(source.labels), columns=["p", "q", "r"])
    model = MILR(threshold=None).fit(source.bags, labels)
    expected = roc_auc_score(labels, model.decision_function(source.bags))
    other = Dataset(source.bags, labels[["r", "p", "q"]])
    for bags, y in ((source.bags, labels[["r", "p", "q"]]), (other.bags, other.y)):
        assert milgpu.scorer()(model, bags, y) == pytest.approx(expected)
        assert model.score(bags, y) == pytest.approx(expected)
    with pytest.raises(InputError, match="but these data have 'p', 'q', 's'"):
        milgpu.scorer()(model, source.bags, labels.rename(columns={"r": "s"}))
    by_instance = labels.loc[labels.index.repeat(source.bags.sizes)]
    data = Dataset(source.bags, labels, instance_labels=by_instance[["q", "r", "p"]])
    np.testing.assert_array_equal(data.instance_labels, by_instance)


@pytest.mark.parametrize("library", LIBRARIES)
@pytest.mark.parametrize("name", ["MILR", "SIL", "Net", "CitationKNN"])
def test_bags_as_frames_are_matched_by_their_columns(library, name):
    groups = [rows.reset_index(drop=True) for _, rows in table().assign(a=lambda f: -9 * f.a).groupby("id")]
    labels = [rows.label.max() for rows in groups]

    def bags(*orders):
        return [LIBRARIES[library](rows[list(orders[n % len(orders)])]) for n, rows in enumerate(groups)]

    model = make(name).fit(bags("abc", "cba"), labels)
    assert model.feature_names_in_.tolist() == FEATURES
    expected = model.decision_function([rows[FEATURES].to_numpy() for rows in groups])
    np.testing.assert_allclose(model.decision_function(bags("bca", "cab")), expected)
    with pytest.raises(InputError, match="lack the column 'c'"):
        model.predict(bags("ab"))
    with pytest.raises(InputError, match="must have the same columns, but one has 'c'"):
        model.predict(bags("abc", "ab"))
    assert not hasattr(make(name).fit([rows[FEATURES].to_numpy() for rows in groups], labels), "feature_names_in_")


def test_a_transformer_of_instances_stands_before_a_learner():
    data = milgpu.read(table().drop(columns="pose"))
    pipeline = make_pipeline(milgpu.InstanceTransformer(PCA(2)), MILR()).fit(data.bags, data.y)
    reduced = Bags(PCA(2).fit(data.bags.x.numpy()).transform(data.bags.x.numpy()), data.bags.sizes)
    expected = MILR().fit(reduced, data.y).decision_function(reduced)
    np.testing.assert_allclose(pipeline.decision_function(data.bags), expected, rtol=1e-5)
    reordered = milgpu.read(table().drop(columns="pose").iloc[:, ::-1])
    np.testing.assert_allclose(pipeline.decision_function(reordered.bags), expected, rtol=1e-5)
    selecting = make_pipeline(milgpu.InstanceTransformer(SelectKBest(k=2)), MILR())
    assert cross_val_score(selecting, data.bags, data.y, cv=3, scoring="roc_auc").min() > 0.95


def test_y_keeps_the_positive_class_in_scikit_learns_tools():
    frame = table().drop(columns=["pose", "instance_label"])
    data = milgpu.read(frame.assign(label=np.where(frame.label, "active", "inactive")))
    assert data.y.tolist() == milgpu.read(frame).labels.tolist()
    assert "'active' is positive but sorts first, so give scikit-learn's tools .y" in repr(data)
    assert ".y" not in repr(milgpu.read(frame))
    scores = cross_val_predict(MILR(), data.bags, data.y, cv=3, method="decision_function")
    assert roc_auc_score(data.labels == "active", scores) > 0.95
    assert set(data[data.y == 1].y) == {1}
    assert set(data[data.y == 0].y) == {0}


def test_folds_of_ones_own_that_part_a_group_are_warned_of():
    data = milgpu.read(table().drop(columns="pose").assign(patient=lambda frame: frame.id // 2))
    with pytest.warns(DataWarning, match="these folds ignore the groups"):
        milgpu.cross_validate(SILLogistic(), data, KFold(3))
    with warnings.catch_warnings(action="error"):
        milgpu.cross_validate(SILLogistic(), data, 3)


def test_an_index_of_several_levels_or_with_a_slip_is_never_silently_positional():
    frame = table().assign(id=lambda rows: rows.id + 100, patient=lambda rows: rows.id % 7)
    bags = Bags.from_rows(frame[FEATURES], frame.id)
    by_id = frame.groupby("id").label.max()
    assert Dataset(bags, frame.groupby(["patient", "id"]).label.max()).labels.tolist() == by_id[bags.ids].tolist()
    with pytest.raises(InputError, match="lacks bag '100'"):
        Dataset(bags, by_id.rename({100: 101}))
    with pytest.raises(InputError, match="would go by position"):
        Dataset(bags, by_id.rename({100: 1000}).rename_axis(None))
    frame = frame.reset_index(drop=True).sample(frac=1, random_state=1)
    with pytest.raises(InputError, match="could be positions or the table's rows"):
        Dataset(Bags.from_rows(frame[FEATURES], frame.id), instance_labels=frame.instance_label.sort_index())


def test_a_frame_that_may_hold_several_new_bags_is_not_taken_for_one():
    frame = table().drop(columns="pose")
    schema = milgpu.read(frame).bags.schema
    renamed = frame.rename(columns={"id": "cmpd"})
    for new in (renamed, renamed.set_index("cmpd"), renamed.set_index("cmpd").rename_axis(None)):
        with pytest.raises(InputError, match="no column names the bags"):
            milgpu.read(new, like=schema)
    with pytest.raises(InputError, match="like= takes a fitted learner"):
        milgpu.read(frame, like=MILR())


def test_numbered_columns_are_matched_too_and_arrows_stored_index_is_no_feature():
    frame = table().drop(columns=["pose", "ring"]).rename(columns={"a": 0, "b": 1})
    data = milgpu.read(frame)
    model = MILR().fit(data.bags, data.labels)
    bags = (rows[["c", 1, 0]] for _, rows in frame.groupby("id", sort=False))
    np.testing.assert_allclose(model.decision_function(bags), model.decision_function(data.bags))
    frame = table().drop(columns="pose").sample(frac=1, random_state=1)
    stored = milgpu.read(pa.Table.from_pandas(frame))
    assert_same(stored, milgpu.read(frame.astype({"a": ">f8"})))
    assert stored.bags.source_index.equals(frame.index)


def test_a_transformer_may_choose_columns_by_name():
    data = milgpu.read(table().drop(columns="pose"))
    chosen = milgpu.InstanceTransformer(ColumnTransformer([("some", "passthrough", ["c", "a"])]))
    assert chosen.fit_transform(data.bags).x.tolist() == data.bags.x[:, [2, 0]].tolist()
