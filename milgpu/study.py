"""`python -m milgpu.study`: run one of the papers' experiments. The same command goes on where it was stopped."""

from typing import Any

import hydra
from omegaconf import DictConfig

from milgpu.cli import command
from milgpu.cli.command import build, log
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError


@hydra.main(version_base="1.3", config_path=str(command.CONF), config_name="study")
@command.job
def main(config: DictConfig) -> None:
    settings = command.plain(config)

    from milgpu.report.terminal import Progress

    device, folder, study = command.announce_device(settings["device"]), command.run_folder(), settings["study"]
    built: dict[str, Any] = {"folder": folder, "seed": settings["seed"], "n_jobs": settings["n_jobs"]}
    if built["n_jobs"] is None:
        built["n_jobs"] = -1 if device.type == "cpu" else 1
    if "learners" in study:
        built["learners"] = {k: command.build_learner(v, device) for k, v in study.pop("learners").items() if v}
    else:
        built["device"] = device
    if "datasets" in study:
        built["datasets"] = {name: build(own) for name, own in study.pop("datasets").items() if own}
    with monitor.watch(Progress()):
        summary = build(study, **built)
    log.info("\n%s", (folder / "report.md").read_text(encoding="utf-8").partition("\n## Cells")[0])
    log.info("results: %s", folder)
    if summary["failed"]:
        raise InputError(f"{summary['failed']} of {summary['cells']} cells failed; see report.md, mend, and run again")


if __name__ == "__main__":
    command.run(main)
