"""What a reader must notice: ids that tie bags, columns that give a label away, and digits that float32 would lose."""

import numpy as np
import pandas as pd
import pytest
import scipy.io
from sklearn.metrics import roc_auc_score

import milgpu
from milgpu import InputError
from milgpu.data.cohorts.group_bags import merge_groups
from milgpu.evaluation.validation import apart_from, given_splits
from milgpu.learners import MILR, SILLogistic
from milgpu.runtime.errors import DataWarning

pytestmark = pytest.mark.filterwarnings("error::milgpu.runtime.errors.DataWarning")
BAG = np.arange(480) // 3
MACHINE = BAG // 4


def machines(**columns):
    """40 machines with four bags each. The features tell the machine, whose label means nothing."""
    rng = np.random.default_rng(0)
    x = rng.normal(size=(40, 30))[MACHINE] + rng.normal(0, 0.1, (480, 30))
    labels = rng.permutation(40)[MACHINE] % 2
    return pd.DataFrame(x).add_prefix("f").assign(**{"bag": BAG, "label": labels} | columns)


def auc(data, cv=5):
    return milgpu.cross_validate(SILLogistic(threshold=None), data, cv).metrics["bag_auc_mean"]


def same_partition(groups, expected):
    return len(set(zip(groups, expected, strict=True))) == len(set(groups)) == len(set(expected))


def test_labels_that_go_by_machine_score_at_chance():
    frame = machines(machine_id=MACHINE)
    assert auc(milgpu.read(frame, ignore="machine_id")) > 0.95
    relabelled = (frame.assign(label=np.random.default_rng(seed).permutation(40)[MACHINE] % 2) for seed in range(5))
    assert np.mean([auc(milgpu.read(own)) for own in relabelled]) == pytest.approx(0.5, abs=0.15)


@pytest.mark.parametrize("name", ["machine_id", "MachineID", "Sensor UUID"])
def test_a_repeated_id_groups_the_folds(name):
    frame = machines(**{name: MACHINE})
    data = milgpu.read(frame)
    assert same_partition(data.groups, MACHINE[::3])
    assert data.bags.n_features == 30
    assert same_partition(milgpu.read(frame, like=data).groups, MACHINE[::3])
    assert milgpu.read(frame.drop(columns=name), like=data).groups is None
    assert milgpu.read(frame, keep=name).feature_names[-1] == name


def test_a_repeated_id_counts_in_either_table_and_for_any_target():
    frame = machines(machine_id=MACHINE)
    bags = frame[["bag", "label", "machine_id"]].drop_duplicates()
    for rows, labels in ((["label"], ["machine_id"]), (["label", "machine_id"], [])):
        data = milgpu.read(frame.drop(columns=rows), labels=bags.drop(columns=labels))
        assert same_partition(data.groups, MACHINE[::3])
        assert "bag_columns" not in data.bags.schema.options
    amounts = milgpu.read(frame.assign(label=np.sin(BAG)), target="regression")
    assert same_partition(amounts.groups, MACHINE[::3])
    few = milgpu.read(frame.assign(machine_id=BAG // 20, label=BAG // 20 + np.sin(BAG) / 3), target="regression")
    assert same_partition(few.groups, BAG[::3] // 20)


def test_a_machine_under_any_name_is_found_by_its_labels():
    for values in (np.char.add("m", MACHINE.astype(str)), 1000 + 7 * MACHINE):
        with pytest.warns(DataWarning, match="'machine' behaves like a patient's id"):
            data = milgpu.read(machines(machine=values))
        assert same_partition(data.groups, MACHINE[::3])
        assert data.bags.n_features == 30


def test_several_ids_join_unless_too_few_groups_would_be_left():
    unrelated = {"site_id": BAG % 3, "sex_id": BAG % 2, "operator_id": BAG % 15}
    assert milgpu.read(machines(site_id=BAG % 6, sex_id=BAG % 2)).groups is None
    assert same_partition(milgpu.read(machines(machine_id=MACHINE, **unrelated)).groups, MACHINE[::3])
    paired = np.where(BAG % 8 == 4, BAG - 1, BAG)  # one bag of every second machine was also on the one before
    assert same_partition(milgpu.read(machines(machine_id=MACHINE, lot_id=paired)).groups, BAG[::3] // 8)
    assert same_partition(milgpu.read(machines(patient=BAG // 2, family_id=MACHINE)).groups, MACHINE[::3])


def test_few_machines_give_fewer_folds_and_no_refusal():
    data = milgpu.read(machines(machine_id=BAG // 20, label=BAG // 20 % 2))
    with pytest.warns(DataWarning, match="allow only 4 folds, not 10"):
        result = milgpu.cross_validate(SILLogistic(threshold=None), data)
    assert [len(set(data.groups[fold.test])) for fold in result.folds] == [2] * 4


def test_an_id_that_the_labels_do_not_go_by_has_no_say_against_a_given_split():
    is_test = BAG % 4 == 3  # each machine's last bag
    frame = machines(machine_id=MACHINE, label=np.random.default_rng(0).integers(2, size=160)[BAG])
    (split,) = given_splits(milgpu.read(frame.assign(split=np.where(is_test, "test", "train"))))
    assert len(split.train) == 120
    data = milgpu.read(frame)
    assert same_partition(data.groups, MACHINE[::3])
    assert len(milgpu.cross_validate(SILLogistic(threshold=None), data, [split[:2]]).folds) == 1
    data = milgpu.read(frame[~is_test])
    assert apart_from(data, milgpu.read(frame[is_test], like=data)) is data


def test_a_machine_that_the_labels_go_by_and_a_patient_within_a_site_stay_out_of_training():
    data = milgpu.read(machines(machine_id=MACHINE)[BAG > 0])
    with pytest.warns(DataWarning, match=r"left out \(3\)"):
        apart_from(data, milgpu.read(machines(machine_id=MACHINE)[BAG == 0], like=data))
    frame = machines(patient=BAG // 2, site_id=BAG // 4, label=BAG // 2 % 2)
    data = milgpu.read(frame[BAG != 3])
    assert len(set(data.groups)) == 40
    with pytest.warns(DataWarning, match=r"left out \(1\)"):
        assert "2" not in apart_from(data, milgpu.read(frame[BAG == 3], like=data)).bag_ids


def test_equal_measurements_tie_no_bags():
    rows = machines().drop(columns="label")
    potency = np.random.default_rng(0).integers(1, 40, 160)
    bags = pd.DataFrame({"bag": range(160), "label": np.log(potency), "nM": potency})
    assert milgpu.read(rows, labels=bags, target="regression").groups is None
    assert milgpu.read(rows, labels=bags.assign(label=potency > 20, nM=potency / 4)).groups is None


def planted(offset=0.0):
    """The first feature, which has the offset, is raised in one instance of each positive bag."""
    x = np.random.default_rng(0).normal(size=(480, 3))
    marks = (np.arange(480) % 6 == 3) * 1
    x[:, 0] += 8 * marks + offset
    return pd.DataFrame(x, columns=list("abc")).assign(bag=BAG, label=BAG % 2, instance_label=marks)


@pytest.mark.parametrize("unknown", [slice(0), slice(0, None, 5)])
def test_a_copy_of_the_instance_labels_is_left_out(unknown):
    frame = planted()
    frame = frame.assign(flag=3 - frame.instance_label, verdict=np.where(frame.instance_label, "ill", "well"))
    frame["instance_label"] = frame.instance_label.mask(frame.index.isin(frame.index[unknown]))
    with pytest.warns(DataWarning, match="column 'flag', 'verdict' equals the instance labels and is left out"):
        data = milgpu.read(frame)
    assert data.feature_names == milgpu.read(frame, like=data).feature_names == list("abc")
    assert "flag" in milgpu.read(frame, keep=["flag", "verdict"]).feature_names


def test_a_covariate_that_gives_the_label_away_is_refused_unless_kept():
    rows = planted().drop(columns=["label", "instance_label"])
    labels = pd.DataFrame({"bag": range(160), "label": np.arange(160) >= 80, "size": np.arange(160) / 7})
    with pytest.raises(InputError, match=r"the covariate 'size' nearly gives the label away.*keep="):
        milgpu.read(rows, labels=labels, covariates="size")
    assert milgpu.read(rows, labels=labels, covariates="size", keep="size").bags.covariates is not None


def test_a_strong_predictor_stays_and_only_a_nearly_perfect_one_is_left_out():
    frame = planted()
    noise = np.random.default_rng(0).normal(size=160)[BAG]
    assert "age" in milgpu.read(frame.assign(age=noise + 1.5 * frame.label)).feature_names
    with pytest.warns(DataWarning, match="'smoker' is constant in every bag and predicts the label very well"):
        assert "smoker" in milgpu.read(frame.assign(smoker=frame.label ^ (BAG % 11 == 0))).feature_names
    with pytest.warns(DataWarning, match="'potency' is constant in every bag and nearly gives the label away"):
        assert "potency" not in milgpu.read(frame.assign(potency=noise + 5 * frame.label)).feature_names


@pytest.mark.parametrize("column", ["patient", "machine_id"])
def test_a_value_of_the_patients_is_judged_once_for_each(column):
    patient = BAG // 10
    noise = np.random.default_rng(0).normal(size=16)[patient]
    frame = planted().drop(columns="instance_label").assign(label=patient % 2, age=noise, **{column: patient})
    assert "age" in milgpu.read(frame).feature_names
    assert milgpu.read(frame, covariates="age").bags.covariates is not None
    leaking = frame.assign(age=noise + 9 * frame.label)
    with pytest.warns(DataWarning, match="'age' is constant in every bag and nearly gives the label away"):
        milgpu.read(leaking)
    with pytest.raises(InputError, match="the covariate 'age' nearly gives"):
        milgpu.read(leaking, covariates="age")


@pytest.mark.parametrize(
    "values",
    [
        np.where(BAG % 5, BAG % 2 + np.sin(BAG) / 3, np.nan),  # with gaps
        np.where(BAG % 2, np.sin(BAG), np.nan),  # known for positive bags alone
        np.array(list("abcdefgh"))[BAG % 8],  # subtypes, whose classes take turns in the alphabet
        np.array(list("abcd"))[BAG % 2 + np.arange(480) % 2 * 2],  # text that varies within bags
    ],
)
def test_gaps_and_text_do_not_hide_a_leak(values):
    with pytest.warns(DataWarning, match="column 'leak' .* is left out"):
        assert milgpu.read(planted().assign(leak=values), impute="median").feature_names == list("abc")


def test_text_that_settles_the_instance_labels_may_be_the_concept_and_other_text_is_fair():
    frame = planted()
    kinds = np.random.default_rng(0).choice(list("xyz"), 480)
    with pytest.warns(DataWarning, match="'kind' has one instance label for each of its values"):
        data = milgpu.read(frame.assign(kind=np.where(frame.instance_label, "t", kinds)))
    assert "kind=t" in data.feature_names
    towns = np.char.add("town ", np.random.default_rng(0).integers(0, 30, 160).astype(str))[BAG]
    assert set(milgpu.read(frame.assign(kind=kinds, town=towns)).bags.schema.levels) == {"kind", "town"}


def test_placeholders_are_not_merged_in_python_or_from_arrays(tmp_path):
    groups = ["a", "a", "unknown", "unknown"]
    with pytest.raises(InputError, match="bag '2', '3' has no patient"):
        merge_groups(milgpu.Dataset(list(np.eye(4)[:, None]), [0, 0, 1, 1], groups=groups))
    np.savez(tmp_path / "a.npz", x=np.eye(4), sizes=[1] * 4, y=[0, 0, 1, 1], groups=groups)
    with pytest.raises(InputError, match="bag '2', '3' has no patient"):
        milgpu.read(tmp_path / "a.npz", merge_groups=True)


def written(frame, kind, folder):
    """A frame of `planted` in some format, as `read` takes it."""
    frame = frame.drop(columns="instance_label")
    path = folder / f"bags.{kind}"
    x = frame[list("abc")].to_numpy()
    arrays = {"x": x, "bag_ids": frame.bag.to_numpy(), "y": frame.label.to_numpy()}
    if kind == "frame":
        return frame
    if kind.startswith("slides"):
        path.mkdir(exist_ok=True)
        for bag, rows in frame.groupby("bag"):
            if kind == "slides_csv":
                rows[list("abc")].to_csv(path / f"{bag:03}.csv", index=False)
            else:
                np.save(path / f"{bag:03}.npy", rows[list("abc")].to_numpy(np.int64))
        return path
    rows = zip(frame.bag, frame.label, x.tolist(), strict=True)
    mill = "".join(f"i,{bag},{label},1:{a},2:{b},3:{c}\n" for bag, label, (a, b, c) in rows)
    {
        "csv": lambda: frame.to_csv(path, index=False),
        "txt": lambda: frame.to_csv(path, index=False, sep=" "),
        "parquet": lambda: frame.to_parquet(path),
        "xlsx": lambda: frame.to_excel(path, index=False),
        "npz": lambda: np.savez(path, **arrays),
        "mat": lambda: scipy.io.savemat(path, arrays | {"x": x.T}),
        "mill": lambda: path.write_text(mill),
    }[kind]()
    return path


@pytest.mark.parametrize(
    "kind", ["frame", "csv", "txt", "parquet", "xlsx", "npz", "mat", "mill", "slides_csv", "slides_integers"]
)
def test_a_feature_with_a_large_offset_keeps_its_digits(kind, tmp_path):
    frame = planted(1.7e9)[:60]
    frame = frame.round() if kind == "slides_integers" else frame
    data = milgpu.read(written(frame, kind, tmp_path))
    np.testing.assert_allclose(data.bags.x[:, 0], frame.a, rtol=0, atol=1e-5)
    new = milgpu.read(written(frame[:1], kind, tmp_path), like=data)
    assert new.bags.x[0, 0].item() == pytest.approx(frame.a[0], abs=1e-5)
    assert milgpu.read(written(planted()[:60], kind, tmp_path)).bags.x.element_size() == 4


@pytest.mark.parametrize(
    ("values", "n_bytes"),
    [
        (48.8566 + 1e-6 * np.arange(480) % 7e-6, 8),  # a latitude
        (np.where(np.arange(480) % 4, 1.7e9 + np.arange(480) % 50, 0), 8),  # with a mark for missing
        (1.7e9 + 1e7 * BAG + np.arange(480) % 3 * 5, 8),  # bags months apart, rows seconds apart
        (1e-60 * np.sin(np.arange(480)), 8),
        (np.exp(np.random.default_rng(0).normal(15, 2, 480)), 4),  # large, and as widely spread
        (np.where(BAG % 2, 0.1 + 0.2, 0.3) * (np.arange(480) % 3), 4),
        (1e6 * (np.arange(480) % 7), 4),
    ],
)
def test_features_are_wide_only_where_values_would_merge(values, n_bytes, tmp_path):
    for kind in ("frame", "csv"):
        data = milgpu.read(written(planted().assign(b=values), kind, tmp_path))
        assert data.bags.x.element_size() == n_bytes
        np.testing.assert_allclose(data.bags.x[:, 1], values, rtol=1e-15 if n_bytes == 8 else 1e-7)


def test_a_model_learns_from_a_time_stamp_and_reads_new_data_with_its_digits():
    frame = planted(1.7e9)
    data = milgpu.read(frame[:240])
    for bags in (data.bags, list(data.bags)):  # the second model knows nothing of the reader
        model = MILR(threshold=None).fit(bags, data.labels)
        new = milgpu.read(frame[240:], like=model)
        assert roc_auc_score(new.labels, model.decision_function(new.bags)) == 1
    assert milgpu.read(frame, dtype="float32").bags.x.element_size() == 4
