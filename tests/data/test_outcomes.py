"""Reading numbers, survival times, several labels and covariates, and merging a patient's bags."""

import numpy as np
import pandas as pd
import pytest
import torch

import milgpu
from milgpu.core.targets import MultiLabel
from milgpu.evaluation.risk_groups import risk_groups
from milgpu.learners import ABMIL, MILR
from milgpu.runtime.errors import DataWarning, InputError
from tests.helpers import with_target

PATIENTS = pd.DataFrame(
    {
        "slide_id": ["s1", "s2", "s3", "s4", "s5"],
        "case_id": ["p1", "p2", "p1", "p3", "p4"],
        "months": [12.5, 3.0, 12.5, 1040.0, 0.0],
        "censorship": [0, 1, 0, 0, 1],
        "age": [61.0, np.nan, np.nan, 45.5, 70.0],
        "sex": ["F", "m", "F", "M", None],
        "a": [1, 0, 1, None, 0],
        "b": ["yes", "no", "yes", "yes", None],
    }
)
SIZES = [2, 3, 1, 2, 2]
X = np.random.default_rng(0).normal(size=(10, 2)).astype(np.float32)
ROWS = pd.DataFrame(X, columns=["u", "v"]).assign(slide_id=np.repeat(PATIENTS.slide_id.to_numpy(), SIZES))
SURVIVAL = {"time": "months", "censored": "censorship"}


@pytest.fixture(params=["frame", "csv", "german csv", "xlsx", "parquet", "labels", "slides"])
def read(request, tmp_path):
    """Reads some columns of a table of patients, which are in the instances' table or beside it."""
    if request.param == "xlsx":
        pytest.importorskip("openpyxl")
    (tmp_path / "slides").mkdir()
    for name, rows in ROWS.groupby("slide_id"):
        np.save(tmp_path / f"slides/{name}.npy", rows[["u", "v"]].to_numpy())

    def run(columns, patients=PATIENTS, **options):
        table = patients[["slide_id", "case_id", *columns]]
        path = tmp_path / f"table.{request.param.split()[-1]}"
        if request.param == "slides":
            table.to_csv(tmp_path / "labels.csv", index=False)
            options.pop("skip_unlabelled", None)
            return milgpu.read(tmp_path / "slides", labels=tmp_path / "labels.csv", cache_mb=0, **options)
        if request.param == "labels":
            return milgpu.read(ROWS, labels=table, **options)
        whole = ROWS.merge(table)
        if request.param == "frame":
            return milgpu.read(whole, **options)
        save = {"csv": whole.to_csv, "xlsx": whole.to_excel, "parquet": whole.to_parquet}[path.suffix[1:]]
        save(path, index=False, **({"sep": ";", "decimal": ","} if "german" in request.param else {}))
        return milgpu.read(path, **options)

    return run


def test_survival_by_either_meaning_with_covariates(read):
    data = read(["months", "censorship", "age", "sex"], **SURVIVAL, covariates=["age", "sex"])
    assert data.labels.tolist() == [(True, 12.5), (False, 3.0), (True, 12.5), (True, 1040.0), (False, 0.0)]
    np.testing.assert_allclose(data.bags.x, X, rtol=1e-6)
    covariates = data.bags.covariates
    assert covariates.schema.names == ("age", "sex=F", "sex=M")
    nan = np.nan
    np.testing.assert_array_equal(
        covariates.values, [[61, 1, 0], [nan, 0, 1], [nan, 1, 0], [45.5, 0, 1], [70, nan, nan]]
    )
    other = read(["months", "censorship"], time="months", event="censorship")
    assert other.labels["event"].tolist() == (~data.labels["event"]).tolist()


def test_numbers_and_several_labels(read):
    data = read(["months"], label="months", target="regression")
    assert (data.labels.tolist(), data.bags.schema.target) == (PATIENTS.months.tolist(), "regression")
    with pytest.warns(DataWarning, match="1 .* has .*no label: s5"):
        data = read(["a", "b"], PATIENTS.assign(a=[1, 0, 1, None, None]), label=["a", "b"], skip_unlabelled=True)
    np.testing.assert_array_equal(data.labels, [[1, 1], [0, 0], [1, 1], [np.nan, 1]])
    assert MILR().target_of(data.bags, data.labels).names.tolist() == ["a", "b"]


def test_a_patients_slides_become_one_bag_whose_instances_know_their_slide(read):
    data = read(["months", "censorship", "age"], **SURVIVAL, covariates="age", merge_groups=True)
    assert (data.bag_ids.tolist(), data.bags.sizes.tolist()) == (["p1", "p2", "p3", "p4"], [3, 3, 2, 2])
    np.testing.assert_array_equal(data.bags.covariates.values[:, 0], [61, np.nan, 45.5, 70])
    frame = milgpu.evaluate(ABMIL(hidden=(2,), epochs=1, sample=2).fit(data.bags, data.labels), data).to_frame(
        "instance"
    )
    slides = dict(list(ROWS.groupby("slide_id")))
    for row, (slide, index) in enumerate(zip(data.source_bags, data.source_instances, strict=True)):
        np.testing.assert_allclose(data.bags.x[row], slides[slide][["u", "v"]].iloc[index], rtol=1e-6)
    assert sorted(zip(frame.source_bag, frame.source_instance, frame.bag_id, strict=True))[5] == ("s3", 0, "p1")
    if hasattr(data.bags, "cache"):
        out = torch.empty(2, 2)
        data.bags.cache.read_into(0, out, np.array([1, 2]))
        np.testing.assert_array_equal(out, X[[1, 5]])


def test_new_data_are_read_like_the_training_data_with_or_without_outcomes(read):
    data = read(["months", "censorship", "age", "sex"], **SURVIVAL, covariates=["age", "sex"], merge_groups=True)
    model = MILR().fit(data.bags, data.labels)
    again = read(["sex", "censorship", "age", "months"], like=model)
    assert again.labels.tolist() == data.labels.tolist()
    new = read(["sex", "age"], PATIENTS.assign(sex="F"), like=model)
    assert new.labels is None
    np.testing.assert_allclose(model.predict(new.bags)[0], model.predict(data.bags)[0])
    with pytest.raises(InputError, match="covariates='sex' is not a column"):
        read(["age"], like=model)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"time": "months"}, "event= if 1 means that the event was seen, or censored="),
        ({}, SURVIVAL | {"event": "censorship"}, "and one more column"),
        ({}, SURVIVAL | {"target": "regression"}, "target=survival; leave out the rest"),
        ({}, {"time": "days", "event": "censorship"}, "'days' is not a column"),
        ({"censorship": [1, 2, 1, 1, 2]}, SURVIVAL, "values '1', '2'; name the one that means yes with positive="),
        ({"censorship": ["Dead", "Alive"] * 2 + ["Lost"]}, SURVIVAL | {"positive": "Alive"}, "may have only two"),
        ({"months": [1, 2, 1, -4, 5]}, SURVIVAL, "a time cannot be negative"),
        ({"months": ["1", "2", "1", ">60", "5"]}, SURVIVAL, "must hold times, but it has '>60'"),
        (
            {"months": ["1", "2", "1", ">60", "5"]},
            {"label": "months", "target": "regression"},
            "only a bound .* '>60' in 'months'",
        ),
        ({"months": [1, 2, 3, 4, 5]}, SURVIVAL | {"merge_groups": True}, "group 'p1' disagree on a label"),
        ({"age": ["61", "90+", "61", "45", "7"]}, SURVIVAL | {"covariates": "age"}, "holds numbers, and also '90\\+'"),
    ],
)
def test_what_is_ambiguous_is_named(read, changes, options, message):
    with pytest.raises(InputError, match=message):
        read(["months", "censorship", "age"][: 3 if "age" in changes else 2], PATIENTS.assign(**changes), **options)


def test_words_for_the_event_and_marks_for_thousands(tmp_path):
    (tmp_path / "t.csv").write_text('bag,x,days,status\na,1,"1,250.5",Dead\nb,2,"2,000",alive\nc,3,7,[Not Available]\n')
    with pytest.warns(DataWarning, match="no label: c"):
        data = milgpu.read(tmp_path / "t.csv", time="days", event="status", positive="dead", skip_unlabelled=True)
    assert data.labels.tolist() == [(True, 1250.5), (False, 2000.0)]
    amounts = milgpu.read(tmp_path / "t.csv", label="days", target="regression", ignore="status")
    assert amounts.labels.tolist() == [1250.5, 2000, 7]


def test_a_feature_that_restates_the_number_is_left_out():
    rng = np.random.default_rng(0)
    pki = np.repeat(rng.uniform(4, 9, 30), 3)
    table = pd.DataFrame(
        {"bag": np.arange(90) // 3, "x": rng.normal(size=90), "pKi": pki, "copy": pki, "nM": 10 ** (9 - pki)}
    )
    with pytest.warns(DataWarning) as caught:
        data = milgpu.read(table, label="pKi", target="regression")
    assert data.feature_names == ["x"]
    assert sum("'nM' is constant in every bag" in str(warning.message) for warning in caught) == 1


def test_several_instance_labels():
    table = ROWS.merge(PATIENTS[["slide_id", "a", "b"]]).assign(in_a=[1, 0] * 5, in_b=[None, 0, 0, 0, 1] * 2)
    data = milgpu.read(table, label=["a", "b"], instance_label=["in_a", "in_b"])
    np.testing.assert_array_equal(data.instance_labels, table[["in_a", "in_b"]].astype(float))
    assert data.feature_names == ["u", "v"]


def test_the_real_survival_tables(public):
    from milgpu.data.cohorts.cohort import Cohort
    from milgpu.data.options import Options

    folder = public / "survival-tables"
    for name, time, censored in [
        ("survpath_tcga_blca.csv", "survival_months_dss", "censorship_dss"),
        ("panther_blca_k0_test.csv", "os_survival_days", "os_censorship"),
    ]:
        table = pd.read_csv(folder / name).dropna(subset=[time, censored])
        ids = table.slide_id.str.removesuffix(".svs").tolist()
        options = Options.of({"labels": folder / name, "time": time, "censored": censored, "format": "slides"})
        labels = Cohort(ids, ids, options).labels_of(np.arange(len(ids)))
        np.testing.assert_allclose(labels["time"], table[time])
        np.testing.assert_array_equal(labels["event"], table[censored] == 0)


def test_events_coded_one_and_two_when_all_are_censored(read):
    with pytest.warns(DataWarning, match="only the value '1', which is not positive=2"):
        data = read(["months", "status"], PATIENTS.assign(status=1), time="months", event="status", positive=2)
    assert not data.labels["event"].any()


def test_an_event_word_that_training_did_not_have_is_warned_of(read):
    with pytest.warns(DataWarning, match="only the value 'Deceased', which is not positive='Dead'"):
        read(["months", "status"], PATIENTS.assign(status="Deceased"), time="months", event="status", positive="Dead")


def test_a_data_frame_names_several_labels():
    data = with_target("multilabel")
    bags = [bag.numpy() for bag in data.bags]
    labels = pd.DataFrame(data.labels, columns=["p", "q", "r"])
    model = MILR(target="multilabel").fit(bags, labels)
    assert model.target_.names.tolist() == ["p", "q", "r"]
    expected = MILR().fit(data.bags, data.labels).score(bags, data.labels)
    assert model.score(bags, labels[["r", "p", "q"]]) == expected > 0.9
    result = milgpu.evaluate(model, milgpu.Dataset(bags, labels[["r", "p", "q"]]))
    assert result.metrics["bag_auc"] == pytest.approx(expected)
    assert "score_q" in result.to_frame("bag")


def test_several_labels_are_matched_to_a_model_by_name():
    table = ROWS.merge(PATIENTS[["slide_id"]].assign(a=[1, 0, 1, 0, 0], b=[0, 0, 1, 1, 1]))
    data = milgpu.read(table, label=["a", "b"])
    model = MILR().fit(data.bags, data.labels)
    turned = milgpu.evaluate(model, milgpu.read(table, label=["b", "a"]))
    assert turned.to_frame().label_a.tolist() == [1, 0, 1, 0, 0]
    with pytest.raises(InputError, match="the model has the labels 'a', 'b', but these data have 'a', 'c'"):
        milgpu.evaluate(model, milgpu.read(table.rename(columns={"b": "c"}), label=["a", "c"]))


@pytest.mark.parametrize("blank", [[], ["months", "censorship"]])
def test_new_patients_need_no_outcomes(read, blank):
    data = read(["months", "censorship"], **SURVIVAL, merge_groups=True)
    new = read(blank, PATIENTS.assign(months=None, censorship=None), like=data)
    assert new.labels is None
    assert new.bag_ids.tolist() == ["p1", "p2", "p3", "p4"]


@pytest.mark.parametrize(
    ("columns", "options"), [(["months", "censorship"], SURVIVAL), (["a", "b"], {"label": ["a", "b"]})]
)
def test_new_patients_are_all_scored_if_their_partial_outcomes_are_ignored(read, columns, options):
    data = read(columns, PATIENTS.fillna({"a": 0, "b": "no"}), **options)
    partial = PATIENTS.assign(**{name: PATIENTS[name].where(PATIENTS.index < 2) for name in columns})
    new = read(columns, partial, like=data, ignore=columns)
    assert (new.labels, len(new), new.bags.n_features) == (None, 5, 2)


def test_a_patients_outcome_may_stand_on_one_of_their_rows():
    once = PATIENTS.assign(months=[12.5, 3.0, None, 1040.0, 0.0])[["slide_id", "case_id", "months", "censorship"]]
    data = milgpu.read(ROWS, labels=once, **SURVIVAL, merge_groups=True)
    assert data.bags.sizes.tolist() == [3, 3, 2, 2]
    assert data.labels[0].tolist() == (True, 12.5)


@pytest.mark.parametrize("name", ["months", "Months"])
def test_an_outcome_is_no_covariate(read, name):
    with pytest.raises(InputError, match=f"the covariate '{name}' is the label itself"):
        read(["months", "censorship"], **SURVIVAL, covariates=name)


def cohort(count=80):
    """Instances, and a table of their bags. Age says something of the outcome, and the instances nothing."""
    rng = np.random.default_rng(0)
    ids = np.array([f"p{number}" for number in range(count)])
    age = rng.uniform(40, 80, count)
    months = np.exp(rng.normal(-age / 20, 0.5))
    patients = pd.DataFrame({"bag": ids, "age": age, "months": months, "died": rng.random(count) < 0.7})
    patients["ill"] = months < np.median(months)
    return pd.DataFrame({"bag": ids.repeat(2), "u": rng.normal(size=2 * count)}), patients


@pytest.mark.parametrize("outcome", [{"time": "months", "event": "died"}, {"label": "ill"}])
def test_a_covariate_that_restates_the_outcome_is_refused_unless_it_is_kept(outcome):
    rows, patients = cohort()
    options = {"labels": patients.assign(days=30 * patients.months), "covariates": ["age", "days"]} | outcome
    with pytest.raises(InputError, match="the covariate 'days' nearly gives the label away"):
        milgpu.read(rows, **options)
    assert milgpu.read(rows, keep="days", **options).bags.covariates.schema.names == ("age", "days")


def test_an_extreme_covariate_is_named_and_robust_scaling_withstands_it():
    rows, patients = cohort()
    clean = milgpu.read(rows, labels=patients, label="ill", covariates="age")
    patients.loc[patients.ill.idxmax(), "age"] = -9999
    data = milgpu.read(rows, labels=patients, label="ill", covariates="age")
    with pytest.warns(DataWarning, match="far from all the others in covariate 'age'.*missing="):
        MILR().fit(data.bags, data.labels)
    assert MILR(scale="robust").fit(data.bags, data.labels).score(clean.bags, clean.labels) > 0.7


def test_new_bags_that_the_table_of_covariates_lacks_are_named():
    rows, patients = cohort()
    data = milgpu.read(rows, labels=patients, label="ill", covariates="age")
    new = patients[["bag", "age"]]
    with pytest.raises(InputError, match=r"none of its ids \('xp0'"):
        milgpu.read(rows, labels=new.assign(bag="x" + new.bag), like=data)
    with pytest.warns(DataWarning, match="no row for bag 'p0', whose covariates"):
        milgpu.read(rows, labels=new[1:], like=data)
    with pytest.warns(DataWarning, match="the covariate 'age' is blank for every bag"):
        milgpu.read(rows, labels=new.assign(age=None), like=data)


def test_a_label_named_twice_is_refused():
    with pytest.raises(InputError, match="label= names a column twice"):
        milgpu.read(ROWS.merge(PATIENTS), label=["a", "A"])


def test_a_mask_of_instances_beside_three_classes_is_not_measured():
    data = with_target("classes")
    masked = milgpu.Dataset(data.bags, np.arange(len(data)) % 3, instance_labels=data.instance_ids)
    with pytest.warns(DataWarning, match="the instance labels are only 0 and 1"):
        assert "instance_auc" not in milgpu.cross_validate(MILR(threshold=None), masked, 2).metrics


def test_an_instance_names_its_label_in_any_letter_case():
    target = MultiLabel(np.array(["necrosis", "invasion"]))
    assert target.encode_instances(np.array(["Necrosis", "none", "invasion"])).tolist() == [[1, 0], [0, 0], [0, 1]]


def test_a_bag_in_several_test_sets_counts_once_in_the_log_rank_test():
    data = with_target("survival")
    split = (np.arange(30), np.arange(30, 60))
    once, thrice = (risk_groups(milgpu.cross_validate(MILR(), data, [split] * times)) for times in (1, 3))
    assert len(thrice.time) == 30
    assert thrice.test() == once.test()


def test_the_codes_of_named_classes_fit_as_the_names_do():
    data = milgpu.read(ROWS.assign(kind=np.repeat(list("xyxyx"), SIZES)), label="kind", positive="x")
    by_name, by_code = (MILR().fit(data.bags, y).decision_function(data.bags) for y in (data.labels, data.y))
    np.testing.assert_array_equal(by_name, by_code)
