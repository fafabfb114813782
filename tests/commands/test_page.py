"""`report.html`: what it says, and how a real browser draws it."""

import html
import re
import shutil
from functools import partial

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from PIL import Image
from sklearn.metrics import precision_recall_curve

import milgpu
from milgpu.evaluation.decisions import precision_recall
from milgpu.learners import MILR
from tests.helpers import planted, with_target

FILE = ("dataset=file", "dataset.path=bags.csv", "learner=milr", "cv.folds=2", "resamples=50")
MARKUP = "<img src=x onerror=alert(1)>"
WIDTHS = (1280, 360)


def words(path):
    """The page's text."""
    text = re.sub(r"<style>.*?</style>|<[^>]*>", "", path.read_text(encoding="utf-8"), flags=re.DOTALL)
    return " ".join(html.unescape(text).split())


def shown_bags(text):
    return re.findall(r"Bag (\S+) (?:right |wrong )?Predicted", text)


def test_its_counts_its_top_bags_and_its_mistakes_are_the_results(tmp_path):
    data = planted(200, shift=1.2)
    result = milgpu.cross_validate(MILR(), data, 2, keep_models=True)
    result.to_html(tmp_path / "page.html")
    text = words(tmp_path / "page.html")
    for level in ("bag", "instance"):
        table = result.to_frame(level)
        found = table.prediction[table.label == 1]
        assert f"Of the {len(found)} positive {level}s, it finds {found.sum()} ({found.mean():.0%})" in text
        assert f"It flags {table.prediction.sum()} of {len(table)} {level}s" in text
    ranked = result.to_frame("bag").sort_values("score", ascending=False).astype({"bag_id": str})
    top, missed, false_alarms = map(shown_bags, re.split("Missed:|False alarms:", text))
    assert top == ranked.bag_id[:10].tolist()
    assert missed == ranked.bag_id[ranked.label == 1][::-1][:3].tolist()
    assert false_alarms == ranked.bag_id[ranked.label == 0][:3].tolist()
    assert "Raised by" in text


def test_the_curve_is_scikit_learns_and_holds_the_cut():
    data, new = planted(100, shift=1.2), planted(100, seed=1, shift=1.2)
    result = milgpu.evaluate(MILR().fit(data.bags, data.y), new)
    table = result.to_frame("bag")
    points = set(zip(*np.round(precision_recall(result.held_out(), "bag"), 9), strict=True))
    precision, recall, _ = precision_recall_curve(table.label, table.score)
    assert points <= set(zip(recall.round(9), precision.round(9), strict=True))
    cut = (table.prediction[table.label == 1].mean(), table.label[table.prediction == 1].mean())
    assert tuple(np.round(cut, 9)) in points


def test_it_does_not_grow_with_the_data(tmp_path):
    sizes = []
    for count in (500, 10_000):
        milgpu.cross_validate(MILR(), planted(count, shift=1.2), 2).to_html(tmp_path / "page.html")
        sizes.append((tmp_path / "page.html").stat().st_size)
    assert sizes[1] < 1.3 * sizes[0] < 100_000


def test_a_model_that_guesses_is_not_praised(tmp_path):
    milgpu.cross_validate(MILR(), planted(100, shift=0), 2).to_html(tmp_path / "page.html")
    assert "do not show that it does better" in words(tmp_path / "page.html")


def test_a_missed_label_is_the_one_that_is_shown(tmp_path):
    data = with_target("multilabel")
    model = MILR().fit(data.bags, data.labels)
    labels = model.predict(data.bags).astype(float)
    bag = np.flatnonzero((labels == [1, 0, 0]).all(1))[0]
    labels[bag, 2] = 1
    milgpu.evaluate(model, milgpu.Dataset(data.bags, labels, target="multilabel")).to_html(tmp_path / "page.html")
    mistakes = words(tmp_path / "page.html").partition("Missed:")[2]
    assert shown_bags(mistakes) == [str(bag)]
    assert f"scored for {model.target_.output_names[2]}:" in mistakes


def test_sparse_rows_show_their_text_and_their_telling_words(tmp_path):
    rng = np.random.default_rng(0)
    names = np.array(["awful", *(f"w{number}x" for number in range(300))])
    chosen = rng.integers(1, 301, (1000, 6))
    chosen[::10, 0] = 0
    x = scipy.sparse.csr_array((np.ones(6000), (np.arange(1000).repeat(6), chosen.ravel())))
    bags = milgpu.Bags.from_rows(x, np.arange(1000) // 5)
    sentences = [" ".join(names[row]) for row in chosen]
    data = milgpu.Dataset(bags, 1 - np.arange(200) % 2, feature_names=list(names), instance_ids=sentences)
    milgpu.cross_validate(MILR(), data, 2, keep_models=True).to_html(tmp_path / "page.html")
    assert len(re.findall(r"awful(?: w\d+x){5} Raised by awful = 1 \+", words(tmp_path / "page.html"))) >= 10


def test_it_has_the_runs_cautions_and_no_column_that_was_left_out(command, table, tmp_path):
    table.assign(surname="Secret", bag_label=table.bag_label.where(table.bag != "m0")).to_csv("bags.csv", index=False)
    run = command("train", *FILE, "dataset.ignore=surname", "dataset.skip_unlabelled=true")
    table.assign(surname="Secret").to_csv("all.csv", index=False)
    scored = command("predict", "model=run/model.safetensors", "dataset.path=all.csv", folder="scored")
    assert "It had seen 23 of those bags in training" in words(scored / "report.html")
    assert "Cautions" in words(scored / "report.html")
    for folder in (run, scored):
        assert "Secret" not in words(folder / "report.html")
        assert str(tmp_path) not in words(folder / "report.html")


@pytest.fixture(scope="module")
def browser():
    playwright = pytest.importorskip("playwright.sync_api")
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if program is None:
        pytest.skip("needs Chromium")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=["--disable-gpu", "--no-proxy-server"])


def drawn(browser, path):
    """The text and the number of pictures of a page, which must fit each width, with no error and no request."""
    for width in WIDTHS:
        page = browser.new_context(viewport={"width": width, "height": 800}, offline=True).new_page()
        events = []
        for kind in ("console", "pageerror", "dialog", "request"):
            page.on(kind, partial(list.append, events))  # an older Playwright takes no built-in method
        page.goto(path.as_uri())
        page.click("summary")
        assert [getattr(event, "url", event) for event in events] == [path.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
        assert page.locator("script, a, iframe, [onerror]").count() == 0
        shown = page.inner_text("body"), page.locator("img").count()
        page.context.close()
    assert not re.search(r"\b(nan|None|inf)\b|[a-z”]\.[A-Z“]", shown[0])
    return shown


@pytest.mark.slow
def test_markup_stays_text_in_a_browser(browser, command, table):
    marked = table.assign(bag=MARKUP + table.bag, bag_label=table.bag_label + "</b><i>", site="</td>" + "W" * 90)
    marked = marked.assign(note=f"one two three four <script>alert(1)</script> {{{{ 7*7 }}}} {'W' * 300}")
    marked.rename(columns={"p": "<u>p"}).to_csv("bags.csv", index=False)
    options = ("dataset.subgroup=site", "dataset.ignore=note", "dataset.positive='active</b><i>'")
    text, _ = drawn(browser, command("train", *FILE, *options) / "report.html")
    for typed in (f"{MARKUP}m", "active</b><i>", "</td>WWW", "<u>p = ", "<script>alert(1)</script> {{ 7*7 }}"):
        assert typed in text


@pytest.mark.slow
@pytest.mark.parametrize("target", ["classes", "multilabel", "regression", "survival"])
def test_each_target_draws(browser, target, tmp_path):
    data = with_target(target)
    data.subgroups = np.arange(len(data)) % 2
    milgpu.cross_validate(MILR(), data, 2, repeats=2, keep_models=True).to_html(tmp_path / "page.html")
    text, pictures = drawn(browser, tmp_path / "page.html")
    assert "Raised by" in text
    assert pictures == (target in ("regression", "survival"))


@pytest.mark.slow
def test_slides_show_a_map_and_their_tiles(browser, command, tmp_path):
    (tmp_path / "images").mkdir()
    rng = np.random.default_rng(0)
    for number in range(8):
        pixels = rng.integers(60, 160, (64, 64, 3), np.uint8)
        pixels[16:32, 32:48, 0] += np.uint8(90 * (number % 2))
        Image.fromarray(pixels).save(f"images/s{number}.png")
    pd.DataFrame({"slide": [f"s{number}" for number in range(8)], "label": [0, 1] * 4}).to_csv("y.csv", index=False)
    encoder = "source.encoder={_target_:torch.nn.Flatten}"
    command("extract", "source=images", "path=images", "out=tiles", "source.tile=16", "source.pixels=2", encoder)
    run = command("train", "dataset=slides", "dataset.path=tiles", "dataset.labels=y.csv", *FILE[2:], folder="trained")
    text, pictures = drawn(browser, run / "report.html")
    assert pictures == 4 * text.count("Predicted:") >= 32
    assert re.search(r"Slide s[1357].*?\n1 Tile 6,", text, re.DOTALL)


@pytest.mark.slow
def test_molecules_show_their_formulas_and_conformers(browser, command):
    pytest.importorskip("rdkit")
    smiles = [f"{'C' * length}{end}" for length in range(2, 6) for end in ("O", "c1ccccc1")]
    pd.DataFrame({"smiles": smiles, "label": [0, 1] * 4}).to_csv("assay.csv", index=False)
    command("extract", "source=molecules", "path=assay.csv", "out=assay.parquet", "source.conformers=2")
    options = ("dataset=file", "dataset.path=assay.parquet", "dataset.group=molecule", *FILE[2:])
    text, pictures = drawn(browser, command("train", *options, folder="trained") / "report.html")
    assert pictures == text.count("Predicted:") + text.count(", score") >= 16
    assert "At finding conformers" in text
