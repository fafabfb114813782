"""A comparison for the terminal, as CSV files, and as a page that needs no other file."""

import base64
import io
from collections.abc import Iterable
from html import escape
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from milgpu.core.targets import METRICS
from milgpu.report.comparison.figures import interval_plots
from milgpu.report.comparison.findings import Comparison
from milgpu.report.run_files import as_text, write_csv, write_text
from milgpu.report.terminal import aligned

METHOD = (
    "Figures are of the held-out bags, and none compares the raw scores of two folds. In brackets is a 95% interval "
    "from a bootstrap of groups, or of bags where there are none. After cross-validation it is widened, since the "
    "folds share their training bags. A star marks a data set's highest figure."
)
PAIRED = (
    "A difference is paired: both learners are measured on the same resamples. Its interval also counts the spread "
    "over seeds. A star marks one whose interval excludes zero, with no correction for their number."
)
SPREADS = {
    "folds": "The mean and the standard deviation over the folds of all a learner's runs. A star marks the best mean.",
    "seeds": "The mean and the standard deviation over a learner's seeds. A star marks the best mean.",
}
HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<title>milgpu: comparison</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em; color: #1c1c1c }
table { display: block; overflow-x: auto; border-collapse: collapse; margin: 1.5em 0 }
td { font-variant-numeric: tabular-nums }
th, td { padding: .25em .8em; border-bottom: 1px solid #ddd; text-align: right; white-space: nowrap }
th:first-child, td:first-child { text-align: left } thead th { border-bottom: 2px solid #555 }
.best { font-weight: bold } figure { margin: 2em 0 } img { max-width: 100% } figcaption, .method { color: #555 }
</style>"""


def as_terminal_text(comparison: Comparison) -> str:
    """The tables, how to read them, where bags and instances disagree, and the cautions, as plain text."""
    tables = [aligned(comparison.rows(metric)) for metric in comparison.tables]
    differences = [aligned(comparison.difference_rows(metric)) for metric in comparison.differences]
    spreads = [aligned(rows) for _, _, rows in comparison.spread_tables()]
    parts = [aligned(comparison.protocol_rows()), *tables, method(comparison), *spreads, *differences]
    parts += [PAIRED] if differences else []
    return "\n".join([*parts, *comparison.disagreements(), *comparison.cautions()])


def method(comparison: Comparison) -> str:
    """How to read the tables."""
    shown = dict.fromkeys(metric.partition("_")[2] for metric in comparison.tables)
    lower_is_better = ", ".join(measure for measure in shown if not METRICS[measure].higher_is_better)
    return f"{METHOD} For {lower_is_better}, lower is better, so it marks the lowest." if lower_is_better else METHOD


def write_results(path: Path, comparison: Comparison) -> None:
    """Write a CSV file with a row for each run, finished or not: its metrics, and the compared ones' intervals."""
    metrics = list(dict.fromkeys(name for run in comparison.runs for name in run.metrics))
    header = ["run", "status", "learner", "dataset", "seed", "folds", *metrics]
    for metric in comparison.tables:
        header += [f"{metric}_low", f"{metric}_high"]
    header += ["protocol", "bags", "groups", "device", "seconds", "identity"]
    rows: list[list[object]] = []
    for run in comparison.runs:
        seed = run.facts.get("settings", {}).get("seed", "")
        row = [as_text(run.folder), "finished", as_text(run.learner), as_text(run.dataset), seed]
        row.append(f"folds_{run.folds[:8]}")
        row += [run.metrics.get(name, "") for name in metrics]
        for metric in comparison.tables:
            row += run.intervals.get(metric, ("", ""))
        row += [run.protocol, run.n_bags, run.n_groups or "", run.facts.get("device"), run.facts.get("seconds")]
        rows.append([*row, run.provenance.get("identity", "")])
    others = [(folder, f"repeats {first}") for folder, first in comparison.repeated.items()]
    others += [*comparison.unfinished.items(), *((sweep, f"{job} never ran") for sweep, job in comparison.never_ran)]
    rows += [[as_text(folder), as_text(status), *[""] * (len(header) - 2)] for folder, status in others]
    write_csv(path, header, rows)


def write_differences(path: Path, comparison: Comparison) -> None:
    """Write a CSV file with a row for each paired difference."""
    rows = []
    for metric, table in comparison.differences.items():
        for dataset, learner in np.argwhere(~np.isnan(table[0])):
            names = (comparison.datasets[dataset], comparison.learners[learner], comparison.reference)
            rows.append([metric, *map(as_text, names), *table[:, dataset, learner].tolist()])
    write_csv(path, ["metric", "dataset", "learner", "reference", "difference", "low", "high"], rows)


def write_page(path: Path, comparison: Comparison) -> None:
    """Write the whole comparison as one HTML file, with its plots embedded."""
    counts = (
        f"Runs: {len(comparison.runs)}. Learners: {len(comparison.learners)}. Data sets: {len(comparison.datasets)}."
    )
    parts = [HEAD, f"<h1>Comparison</h1><p>{counts}</p>"]
    parts += _html_list("Bags against instances", comparison.disagreements())
    parts += _html_list("Cautions", comparison.cautions())
    parts.append(f'<h2>Figures</h2><p class="method">{escape(method(comparison))}</p>')
    parts += [_html_table(comparison.rows(metric)) for metric in comparison.tables]
    spreads = list(comparison.spread_tables())
    for kind, meaning in SPREADS.items():
        if tables := [_html_table(rows) for _, own_kind, rows in spreads if own_kind == kind]:
            parts += [f'<h2>Spread over {kind}</h2><p class="method">{escape(meaning)}</p>', *tables]
    if comparison.differences:
        parts.append(f'<h2>Differences</h2><p class="method">{PAIRED}</p>')
        parts += [_html_table(comparison.difference_rows(metric)) for metric in comparison.differences]
        parts += [_html_figure(caption, figure) for caption, figure in interval_plots(comparison, differences=True)]
    parts += ["<h2>Protocol</h2>", _html_table(comparison.protocol_rows())]
    rankings = [_html_figure(caption, figure) for caption, figure in comparison.figures()]
    parts += ["<h2>Rankings</h2>", *rankings] if rankings else []
    parts.append("</html>")
    write_text(path, "\n".join(parts))


def _html_list(title: str, sentences: Iterable[str]) -> list[str]:
    """The page's lines for a titled list: none, if it would be empty."""
    items = "".join(f"<li>{escape(sentence)}</li>" for sentence in sentences)
    return [f"<h2>{title}</h2><ul>{items}</ul>"] if items else []


def _html_table(rows: list[list[str]]) -> str:
    head = "".join(f"<th>{escape(cell)}</th>" for cell in rows[0])
    body = ""
    for learner, *cells in rows[1:]:
        values = "".join(_html_cell(cell) for cell in cells)
        body += f"<tr><td>{escape(learner)}</td>{values}</tr>"
    return f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>"


def _html_cell(text: str) -> str:
    return f'<td class="best">{escape(text)}</td>' if text.startswith("*") else f"<td>{escape(text)}</td>"


def _html_figure(caption: str, figure: Figure) -> str:
    png = io.BytesIO()
    figure.savefig(png, format="png", dpi=110)
    source = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    caption = escape(caption)
    return f'<figure><img src="{source}" alt="{caption}"><figcaption>{caption}</figcaption></figure>'
