"""`python -m milgpu.compare`: set the runs of `train` and `predict` side by side, on bags and on instances.

The library is imported inside the functions, so that `--help` and a mistyped key answer without loading torch.
"""

import secrets
from pathlib import Path
from typing import TYPE_CHECKING, Any

from milgpu.cli import command
from milgpu.cli.command import log
from milgpu.cli.lifecycle import run_folder
from milgpu.cli.sweeps import never_ran
from milgpu.report.run_folder import FIGURES, PAGE, as_list
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError

if TYPE_CHECKING:
    from milgpu.report.comparison.runs import FinishedRun


@command.entry_point("compare")
def main(settings: dict[str, Any]) -> None:
    """Compare the runs that the setting `runs` holds: print the tables, and write them as CSV, HTML and LaTeX."""
    from milgpu.core.rules import FRACTION, at_least, one_of
    from milgpu.core.targets import METRICS
    from milgpu.report.comparison import figures, latex, outputs
    from milgpu.report.comparison.findings import Comparison
    from milgpu.report.comparison.names import name_runs, relabel
    from milgpu.report.comparison.runs import without_repetitions

    measures = as_list(settings["measures"])
    for measure in measures:
        one_of(*METRICS).check("a measure", measure)
    at_least(1).check("resamples", settings["resamples"])
    FRACTION.check("alpha", settings["alpha"])
    rename = settings.get("rename") or {}
    if not isinstance(rename, dict):
        raise InputError(
            f"rename must be a dict from old names to new ones, as in 'rename={{sil:SIL}}'; got {rename!r}"
        )

    seed = secrets.randbits(32) if settings["seed"] is None else settings["seed"]  # one for all, so that they pair
    runs, unfinished = _read_runs(as_list(settings["runs"]), measures, settings["resamples"], seed)
    name_runs(runs)
    of_other_targets = [metric.partition("_")[2] for run in runs for metric in run.intervals]
    measures = list(dict.fromkeys([*measures, *of_other_targets]))
    order, reference = relabel(runs, rename, as_list(settings.get("order") or []), settings.get("reference"))
    runs, repeated = without_repetitions(runs)
    absent = list(never_ran(as_list(settings["runs"])))
    comparison = Comparison(runs, unfinished, measures, settings["alpha"], reference, order, absent, repeated)

    folder = run_folder()
    outputs.write_results(folder / "results.csv", comparison)
    if comparison.differences:
        outputs.write_differences(folder / "differences.csv", comparison)
    latex.write_latex(folder / "tables.tex", comparison)
    figures.write_figures(folder / FIGURES, comparison)
    outputs.write_page(folder / PAGE, comparison)
    log.info("%s", outputs.as_terminal_text(comparison))
    log.info("report: %s", folder / PAGE)


def _read_runs(
    roots: list[Any], measures: list[str], resamples: int, seed: int
) -> tuple[list["FinishedRun"], dict[Path, str]]:
    """The finished runs at or below `roots`, of which there must be one; and for each other run, why it is not."""
    from milgpu.report.comparison.runs import find_runs, read_run
    from milgpu.report.terminal import Progress

    with monitor.watch(Progress()):
        folders = monitor.counted("runs", find_runs(roots))
        read = {folder: read_run(folder, measures, resamples, seed) for folder in folders}
    runs = [run for run in read.values() if not isinstance(run, str)]
    unfinished = {folder: reason for folder, reason in read.items() if isinstance(reason, str)}
    if not runs:
        message = (
            f"{', '.join(map(str, roots))} holds no finished run of milgpu.train, nor one of milgpu.predict with labels"
        )
        if unfinished:
            folder, reason = next(iter(unfinished.items()))
            message += f"; {folder}: {reason}"
        raise InputError(message)
    return runs, unfinished


if __name__ == "__main__":
    command.run(main)
