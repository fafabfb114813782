"""`python -m milgpu.predict`: score new bags and their instances with a saved model."""

import importlib
from typing import Any

import hydra
from omegaconf import DictConfig

from milgpu.cli import command, jobs
from milgpu.cli.command import log
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError


@hydra.main(version_base="1.3", config_path=str(command.CONF), config_name="predict")
@jobs.job_of("predict")
def main(config: DictConfig) -> None:
    """Run one job."""
    settings = command.plain(config)

    from milgpu.evaluation.cautions import cautions
    from milgpu.evaluation.validation import evaluate
    from milgpu.report import terminal
    from milgpu.report.run_files import write_run

    device = command.announce_device(settings["device"])
    folder = jobs.run_folder()
    model = _load_model(settings, device)
    with monitor.watch(terminal.Progress()):
        data = _load_data(settings["dataset"], model)
        log.info(terminal.describe(data, model.target_))
        result = evaluate(model, data)
        if data.coords is not None and settings["heatmaps"]:
            from milgpu.report.heatmaps import write_slides

            write_slides(folder / "slides", result, overwrite=False)
    about = {"command": "predict", "choices": command.choices(), "device": str(device), "model": settings["model"]}
    write_run(folder, result, about, held_out=False)
    _, bag_scores = result.pooled("bag")
    log.info("bags predicted: %s", result.target.summarise(bag_scores))
    if result.metrics:
        log.info(terminal.table(result))
    for line in terminal.notes(result):
        log.info(line)
    for caution in cautions(result, is_thresholded=hasattr(model, "threshold_")):
        log.warning("warning: %s", caution)
    log.info("results: %s", folder)


def _load_model(settings: dict[str, Any], device: Any) -> Any:
    from milgpu.learners.base.saving import load

    imports = settings.get("imports") or []
    for name in imports if isinstance(imports, list) else [imports]:
        try:
            importlib.import_module(str(name))
        except ImportError as error:
            raise InputError(f"cannot import {name}: {error}; install it, or put its folder on PYTHONPATH") from error
    modules = {name: command.build(module) for name, module in settings["modules"].items()}
    return load(str(settings["model"]), device, **modules)


def _load_data(settings: dict[str, Any], model: Any) -> Any:
    options = dict(settings)
    test_path = options.pop("test_path", None)
    test_labels = options.pop("test_labels", None)
    if test_path or test_labels:
        raise InputError("predict scores one file; name it with dataset.path, not dataset.test_path")
    if options["_target_"] == "milgpu.read":
        return command.build(options, like=model)
    return command.build(options)


if __name__ == "__main__":
    command.run(main)
