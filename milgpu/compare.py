"""`python -m milgpu.compare`: set the runs of `train` side by side, at the level of bags and of instances."""

import hydra
from omegaconf import DictConfig

from milgpu.cli import command
from milgpu.cli.command import log
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError


@hydra.main(version_base="1.3", config_path=str(command.CONF), config_name="compare")
@command.job
def main(config: DictConfig) -> None:
    settings = command.plain(config)

    from milgpu.core.rules import FRACTION, at_least, one_of
    from milgpu.core.targets import METRICS
    from milgpu.report.comparison import outputs
    from milgpu.report.comparison.findings import Comparison
    from milgpu.report.comparison.runs import Run, find_runs, name_runs, read_run
    from milgpu.report.terminal import Progress

    places, measures = (v if isinstance(v, list) else [v] for v in (settings["runs"], settings["measures"]))
    for measure in measures:
        one_of(*METRICS).check("a measure", measure)
    at_least(1).check("resamples", settings["resamples"])
    FRACTION.check("alpha", settings["alpha"])
    folders, found = find_runs(places), {}
    with monitor.watch(Progress()), monitor.progress("runs", len(folders)) as advance:
        for folder in folders:
            found[folder] = read_run(folder, measures, settings["resamples"], settings["seed"])
            advance(1)
    runs = [run for run in found.values() if isinstance(run, Run)]
    unfinished = {folder: reason for folder, reason in found.items() if isinstance(reason, str)}
    if not runs:
        first = "".join(f"; {folder}: {reason}" for folder, reason in list(unfinished.items())[:1])
        raise InputError(f"{', '.join(map(str, places))} holds no finished run of milgpu.train{first}")
    name_runs(runs)
    comparison, folder = Comparison(runs, unfinished, measures, settings["alpha"]), command.run_folder()
    outputs.write_results(folder / "results.csv", comparison)
    outputs.write_page(folder / "report.html", comparison)
    log.info("%s", outputs.as_terminal_text(comparison))
    log.info("report: %s", folder / "report.html")


if __name__ == "__main__":
    command.run(main)
