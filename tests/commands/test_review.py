"""`review.csv`: what it lists, and how its answers go back into training."""

import csv
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import milgpu
from milgpu.runtime.errors import DataWarning, InputError

FILE = ("dataset=file", "dataset.path=bags.csv", "learner=milr", "cv.folds=2", "resamples=0")


def read_csv(path):
    return pd.read_csv(path, dtype={"bag_id": str}, encoding="utf-8-sig")


@pytest.fixture
def review(command, table):
    """The first run's file, with every true answer."""
    listed = read_csv(command("train", *FILE, "review=30") / "review.csv")
    return listed.assign(annotation=table.instance_label[listed.row - 2].to_numpy())


def answers_by_row(given):
    data = milgpu.read("bags.csv", annotation=given)
    known = np.flatnonzero(~np.isnan(data.annotations))
    return dict(zip(data.rows_in_source(known).tolist(), data.annotations[known].tolist(), strict=True))


def test_it_lists_the_top_held_out_instances_with_their_rows_and_reasons(review, table):
    scores = read_csv("run/instances.csv").set_index(["bag_id", "instance"]).score
    np.testing.assert_allclose(review.score, scores[zip(review.bag_id, review.instance, strict=True)], rtol=1e-3)
    np.testing.assert_allclose(review.score, scores.nlargest(30), rtol=1e-3)
    np.testing.assert_allclose(review[list("pqr")], table.loc[review.row - 2, list("pqr")], rtol=1e-6)
    assert review.reason_1[:10].str.match(r"[pq] = [\d.]+ \(\+[\d.]+\)").all()
    assert read_csv("run/review.csv").annotation.isna().all()
    assert "instance_label" not in review


def test_the_answers_reach_the_next_model_and_leave_its_figures(command, review, caplog):
    review.loc[20:, "annotation"] = np.nan
    review.to_csv("run/review.csv", index=False)
    second = command("train", *FILE, "dataset.annotation=run/review.csv", "suggest=10", folder="second")
    data = milgpu.read("bags.csv", annotation=review)
    expected = milgpu.learners.MILR().fit(data.bags, data.labels).instance_scores(data.bags)
    np.testing.assert_allclose(
        milgpu.load(second / "model.safetensors").instance_scores(data.bags), expected, atol=1e-5
    )
    assert not np.allclose(milgpu.load("run/model.safetensors").instance_scores(data.bags), expected, atol=1e-2)
    assert read_csv(second / "instances.csv").label.isna().sum() == 20
    suggested = read_csv(second / "review.csv")
    assert len(suggested) == 10
    assert set(suggested.bag_label) == {"active"}
    assert not set(suggested.row) & set(review.row[:20])
    assert "[<bdi>…/review.csv</bdi>,…/review.csv]" in (second / "report.html").read_text(encoding="utf-8")

    page = (command("compare", "runs=[run,second]", "resamples=20", folder="both") / "report.html").read_text()
    assert "leave out annotated instances" in page


def test_a_run_into_the_same_folder_loses_no_answer(command, review):
    review.to_csv("run/review.csv", index=False)
    filled = Path("run/review.csv").read_bytes()
    with pytest.raises(SystemExit):
        command("train", *FILE, "dataset.annotation=run/review.csv")
    assert Path("run/review.csv").read_bytes() == filled
    command("train", *FILE)
    assert filled in [path.read_bytes() for path in Path("run/earlier_runs").glob("*/review.csv")]


SAVED = {
    "as it was": lambda frame: frame.to_csv("saved.csv", index=False),
    "sorted": lambda frame: frame.sort_values("q").to_csv("saved.csv", index=False),
    "in German": lambda frame: frame.to_csv("saved.csv", index=False, sep=";", decimal=",", encoding="cp1252"),
    "with tabs": lambda frame: frame.to_csv("saved.csv", index=False, sep="\t", encoding="utf-16"),
    "rounded": lambda frame: frame.round(2).to_csv("saved.csv", index=False),
    "in words": lambda frame: frame.replace({"annotation": {1: " Yes", 0: "no"}}).to_csv("saved.csv", index=False),
    "as classes": lambda frame: frame.replace({"annotation": {1: "active", 0: "inactive"}}).to_csv("saved.csv"),
    "001 as 1": lambda frame: frame.replace({"bag_id": {"001": "1", "'=1+1": "=1+1"}}).to_csv("saved.csv", index=False),
    "three columns": lambda frame: frame[["bag_id", "instance", "annotation"]].to_csv("saved.csv", index=False),
    "as a workbook": lambda frame: frame.to_excel("saved.xlsx", index=False),
}


def test_a_file_as_a_spreadsheet_saves_it_gives_the_same_answers(command, table):
    review = read_csv(command("train", *FILE, "review=1000") / "review.csv")
    review["annotation"] = table.instance_label[review.row - 2].to_numpy()
    assert {"001", "'=1+1"} <= set(review.bag_id)
    for name, save in SAVED.items():
        save(review)
        (path,) = Path().glob("saved.*")
        assert answers_by_row(path.name) == dict(zip(table.index + 2, table.instance_label, strict=True)), name
        path.unlink()


def test_a_later_round_adds_to_an_earlier_one_and_overrules_it(review):
    later = review[5:15].assign(annotation=0)
    expected = dict(zip(review.row[:5], review.annotation[:5], strict=True)) | dict.fromkeys(later.row, 0)
    assert answers_by_row([review[:10], later]) == expected


def test_doubtful_answers_are_refused(review, table):
    for changed, message in [
        (review.assign(annotation=np.nan), "is empty"),
        (review.drop(columns="annotation"), "no column 'annotation'"),
        (review.assign(annotation="maybe"), "has the annotation 'maybe'"),
        (review.assign(instance=99), "names no instance"),
        (pd.concat([review, review[:1].assign(annotation=0)], ignore_index=True), "another says yes"),
    ]:
        with pytest.raises(InputError, match=message):
            answers_by_row(changed)
    with pytest.warns(DataWarning, match="which the data lack"):
        answers_by_row(pd.concat([review, review[:1].assign(bag_id="gone")], ignore_index=True))
    table[::-1].to_csv("bags.csv", index=False)
    with pytest.raises(InputError, match="may be of other instances"):
        answers_by_row(review)


@pytest.mark.parametrize("cell", ["seconds", "shop", "last"])
def test_any_cell_shows_that_the_table_was_sorted(cell):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(20, 12)).repeat(5, 0)).add_prefix("of the bag ")
    frame = frame.assign(bag=np.arange(100) // 5, label=np.arange(100) // 5 % 2, p=rng.normal(size=100))
    cells = {"seconds": 1.7e9 + rng.integers(10**6, size=100), "shop": list("edcba") * 20, "last": rng.normal(size=100)}
    frame[cell] = cells[cell]
    review = frame.drop(columns="p").assign(instance=np.arange(100) % 5, annotation=0)[::7]
    assert milgpu.read(frame, annotation=review).annotations[7] == 0
    with pytest.raises(InputError, match=f"has another '{cell}'"):
        milgpu.read(frame.sort_values(["bag", cell]), annotation=review)


def test_an_instances_id_is_never_taken_for_a_shorter_one():
    frame = pd.DataFrame({"bag": [0] * 3 + [1] * 3, "label": [0] * 3 + [1] * 3, "p": np.arange(6) / 7})
    frame["tile"] = ["1", "2", "3", "2", "007", "007"]

    def answered(**cells):
        review = pd.DataFrame({"bag_id": [1], "annotation": 1} | cells)
        return np.nanargmax(milgpu.read(frame, instance_id="tile", annotation=review).annotations)

    assert answered(instance_id=2) == 3
    assert answered(instance_id=7, instance=2) == 5
    with pytest.raises(InputError, match="'12', which bag 1 lacks"):
        answered(instance_id=12)


def test_a_column_of_answers_that_is_not_named_is_no_feature():
    rng = np.random.default_rng(0)
    is_blank = rng.random(600) < 0.4
    frame = pd.DataFrame({"bag": np.arange(600) // 6, "label": np.arange(600) // 6 % 2, "p": rng.normal(size=600)})
    frame["checked"] = np.where(is_blank, np.nan, np.arange(600) % 12 == 6)
    frame["fair"] = np.where(is_blank, np.nan, rng.random(600) < 0.1 + 0.2 * frame.label)
    with pytest.warns(DataWarning, match="'checked' looks like answers"):
        assert milgpu.read(frame).feature_names == ["p", "fair"]


@pytest.mark.parametrize("classes", [(1, 2), (1, 0), ("yes", "no"), ("inactive", "active")])
def test_the_words_that_the_page_asks_for_are_taken(command, table, classes):
    table.assign(bag_label=np.where(table.bag_label == "active", classes[1], classes[0])).to_csv(
        "bags.csv", index=False
    )
    run = command("train", *FILE, f"dataset.positive='{classes[1]}'")
    words = re.search(r"write (\w+) for each .*? and (\w+) for", (run / "report.html").read_text()).groups()
    review = read_csv(run / "review.csv")[:2].assign(annotation=words)
    data = milgpu.read("bags.csv", positive=classes[1], annotation=review)
    by_row = dict(zip(data.rows_in_source(np.arange(len(table))), data.annotations, strict=True))
    assert [by_row[row] for row in review.row] == [1, 0]


def test_the_reasons_are_those_of_the_model_that_gave_the_score(command, review):
    command("train", *FILE, "cv.keep_models=true", folder="kept")
    data = milgpu.read("bags.csv")
    top = review.iloc[0]
    fold = read_csv("run/bags.csv").set_index("bag_id").fold[top.bag_id]
    shares = milgpu.reasons(milgpu.load(f"kept/fold_models/fold_{fold}.safetensors"), data.bags)
    (row,) = np.flatnonzero(data.rows_in_source(np.arange(len(shares))) == top.row)
    assert top.reason_1.endswith(f"({shares.iloc[row].max():+.3g})")


def test_a_model_that_cannot_score_an_instance_alone_gets_no_reasons(command, table, monkeypatch):
    scores = milgpu.learners.MILR.compute_scores

    def in_pairs(self, bags, levels):
        if bags.sizes.min() < 2:
            raise RuntimeError("it takes two")
        return scores(self, bags, levels)

    monkeypatch.setattr(milgpu.learners.MILR, "compute_scores", in_pairs)
    run = command("train", *FILE, "threshold=none")
    assert "reason_1" not in read_csv(run / "review.csv")
    assert "it takes two" in (run / "report.html").read_text()


def test_merged_bags_name_their_sources(command, table):
    table["patient"] = table.bag_label + (table.bag.rank(method="dense") % 4).astype(int).astype(str)
    table.to_csv("bags.csv", index=False)
    run = command("train", *FILE, "dataset.merge_groups=true")
    review = read_csv(run / "review.csv")
    assert review.source_bag.str.removeprefix("'").tolist() == table.bag[review.row - 2].tolist()
    assert f"of <bdi>{table.bag[review.row[0] - 2]}</bdi>" in (run / "report.html").read_text()


def test_a_column_of_annotations_is_no_feature_and_new_data_need_none(command, table):
    table.assign(checked=table.instance_label.where(table.index < 10)).to_csv("bags.csv", index=False)
    data = milgpu.read("bags.csv", annotation="checked")
    assert data.feature_names == list("pqr")
    assert answers_by_row("checked") == dict(zip(range(2, 12), table.instance_label[:10], strict=True))
    command("train", *FILE, "dataset.annotation=checked")
    table.to_csv("new.csv", index=False)
    for path in ("new.csv", "bags.csv"):
        scored = command("predict", "model=run/model.safetensors", f"dataset.path={path}", folder=path[:3])
        assert (scored / "review.csv").exists()


def test_a_formula_stays_text(command, table):
    formulas = np.array(["=cmd|' /C calc'!A0", "@SUM(1)", "+1+1", "-2+3"])[table.index % 4]
    table.rename(columns={"p": "=p"}).assign(**{"@kind": formulas}).to_csv("bags.csv", index=False)
    with (command("train", *FILE, "review=1000") / "review.csv").open(newline="") as file:
        cells = {cell for row in csv.reader(file) for cell in row}
    assert {"'=p", "'@kind", "'=1+1", *(f"'{formula}" for formula in formulas)} <= cells
    assert any(cell.startswith("'=p = ") for cell in cells)
    assert pd.to_numeric([cell for cell in cells if cell.startswith(tuple("=+-@"))]).max() < 0


def test_a_run_reports_its_operating_point_and_its_subgroups(command, table):
    table.assign(site=np.where(table.bag.str.len() == 3, "north", "south")).to_csv("bags.csv", index=False)
    run = command("train", *FILE, "threshold=recall", "threshold.level=0.7", "dataset.subgroup=site")
    bags = read_csv(run / "bags.csv")
    is_flagged, is_positive = bags.prediction == "active", bags.label == "active"
    point = json.loads((run / "run.json").read_text())["operating_point"]
    assert (point["level"], point["recall"]) == pytest.approx((0.7, is_flagged[is_positive].mean()))
    site = np.where(bags.bag_id.str.removeprefix("'").str.len() == 3, "north", "south")
    subgroups = pd.read_csv(run / "subgroups.csv", index_col="subgroup")
    np.testing.assert_allclose(subgroups.bag_accuracy, (is_flagged == is_positive).groupby(site).mean(), atol=1e-4)
    assert milgpu.load(run / "model.safetensors").n_features_in_ == 3


def test_spatial_smooths_the_instances_and_leaves_the_bags(command, table):
    table.assign(place=table.groupby("bag").cumcount()).to_csv("bags.csv", index=False)
    plain = command("train", *FILE, "dataset.coords=place", folder="plain")
    smoothed = command("train", *FILE, "dataset.coords=place", "spatial=0.8")
    assert (plain / "bags.csv").read_text() == (smoothed / "bags.csv").read_text()
    spreads = [read_csv(run / "instances.csv").groupby("bag_id").score.std().mean() for run in (plain, smoothed)]
    assert spreads[1] < spreads[0] / 2
