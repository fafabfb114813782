"""A comparison for the terminal, as `results.csv`, and as a page that needs no other file."""

import base64
import io
from html import escape
from pathlib import Path

from milgpu.report.comparison.findings import FEWEST_FOR_RANKS, Comparison
from milgpu.report.run_files import as_text, write_csv
from milgpu.report.terminal import aligned
from milgpu.runtime.files import replacing

METHOD = (
    "Figures are pooled over the held-out folds. In brackets is a 95% bootstrap interval over bags, which leaves out "
    "how a model varies with its training data. A star marks a data set's highest figure."
)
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
    tables = [aligned(comparison.rows(metric)) for metric in comparison.tables]
    return "\n".join([*tables, METHOD, *comparison.disagreements(), *comparison.cautions()])


def write_results(path: Path, comparison: Comparison) -> None:
    """A row for each run, finished or not."""
    metrics = list(dict.fromkeys(name for run in comparison.runs for name in run.metrics))
    ends = [(metric, side) for metric in comparison.tables for side in (0, 1)]
    header = ["run", "status", "learner", "dataset", "seed", "folds", *metrics]
    header += [f"{metric}_{('low', 'high')[side]}" for metric, side in ends]
    rows: list[list[object]] = [
        [
            *map(as_text, (run.folder, "finished", run.learner, run.dataset)),
            run.facts.get("settings", {}).get("seed", ""),
            f"folds_{run.folds[:8]}",
            *(run.metrics.get(name, "") for name in metrics),
            *(run.intervals.get(metric, ("", ""))[side] for metric, side in ends),
        ]
        for run in comparison.runs
    ]
    rows += [
        [as_text(folder), as_text(why), *[""] * (len(header) - 2)] for folder, why in comparison.unfinished.items()
    ]
    write_csv(path, header, rows)


def write_page(path: Path, comparison: Comparison) -> None:
    counts = (
        f"Runs: {len(comparison.runs)}. Learners: {len(comparison.learners)}. Data sets: {len(comparison.datasets)}."
    )
    parts = [HEAD, f"<h1>Comparison</h1><p>{counts}</p>"]
    for title, lines in (("Bags against instances", comparison.disagreements()), ("Cautions", comparison.cautions())):
        if items := "".join(f"<li>{escape(line)}</li>" for line in lines):
            parts.append(f"<h2>{title}</h2><ul>{items}</ul>")
    parts.append(f'<h2>Figures</h2><p class="method">{escape(METHOD)}</p>')
    for metric in comparison.tables:
        header, *rows = comparison.rows(metric)
        head = "".join(f"<th>{escape(cell)}</th>" for cell in header)
        body = "".join(f"<tr><td>{escape(name)}</td>{''.join(map(_cell, cells))}</tr>" for name, *cells in rows)
        parts.append(f"<table><thead><tr>{head}</tr></thead><tbody>{body}</tbody></table>")
    parts.append("<h2>Rankings</h2>")
    for caption, figure in comparison.figures():
        figure.savefig(picture := io.BytesIO(), format="png", dpi=110)
        source = f"data:image/png;base64,{base64.b64encode(picture.getvalue()).decode()}"
        parts.append(
            f'<figure><img src="{source}" alt="{escape(caption)}"><figcaption>{escape(caption)}</figcaption></figure>'
        )
    needs = f"two learners, and instance labels or {FEWEST_FOR_RANKS} data sets on which every learner ran"
    parts.append(f'<p class="method">A ranking needs {needs}.</p></html>')
    with replacing(path) as temporary:
        temporary.write_text("\n".join(parts) + "\n", encoding="utf-8")


def _cell(text: str) -> str:
    return f'<td class="best">{text}</td>' if text.startswith("*") else f"<td>{text}</td>"
