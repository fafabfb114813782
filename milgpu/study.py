"""`python -m milgpu.study`: run one of the papers' experiments. The same command resumes a run that was stopped."""

from typing import TYPE_CHECKING, Any

from milgpu.cli import command
from milgpu.cli.command import build, log
from milgpu.cli.lifecycle import run_folder
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError

if TYPE_CHECKING:
    import torch


@command.entry_point("study")
def main(settings: dict[str, Any]) -> None:
    """Run the study that the setting `study` describes, and log its report."""
    from milgpu.report.terminal import Progress

    device = command.announce_device(settings["device"])
    folder = run_folder()
    study = settings["study"]
    n_jobs = settings["n_jobs"]
    if n_jobs is None:
        n_jobs = -1 if device.type == "cpu" else 1
    inputs = _pop_inputs(study, device)
    with monitor.watch(Progress()):
        summary = build(study, folder=folder, seed=settings["seed"], n_jobs=n_jobs, **inputs)

    report = (folder / "report.md").read_text(encoding="utf-8")
    findings, _, _ = report.partition("\n## Cells")
    log.info("\n%s", findings)
    log.info("results: %s", folder)
    if summary["failed"]:
        raise InputError(
            f"{summary['failed']} of {summary['cells']} cells failed; see report.md, fix the cause, and run again"
        )


def _pop_inputs(study: dict[str, Any], device: "torch.device") -> dict[str, Any]:
    """Take the learners and the data sets out of a study's config, and build those that are not null."""
    inputs: dict[str, Any] = {}
    if "learners" in study:
        learners = study.pop("learners")
        inputs["learners"] = {
            name: command.build_learner(config, device) for name, config in learners.items() if config
        }
    else:  # the study calls a solver itself
        inputs["device"] = device
    if "datasets" in study:
        datasets = study.pop("datasets")
        inputs["datasets"] = {name: build(config) for name, config in datasets.items() if config}
    return inputs


if __name__ == "__main__":
    command.run(main)
