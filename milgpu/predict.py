"""`python -m milgpu.predict`: score new bags and their instances with a saved model, or the mean of several."""

import importlib
import time
from pathlib import Path
from typing import Any

from milgpu.cli import command
from milgpu.cli.command import log
from milgpu.cli.lifecycle import run_folder
from milgpu.report.run_folder import as_list, model_files
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError


@command.entry_point("predict")
def main(settings: dict[str, Any]) -> None:
    """Run one job."""
    from milgpu.cli.reporting import (
        check_embeds,
        check_reporting,
        check_suggests,
        report,
        report_embeddings,
        report_for_people,
        report_importance,
        report_instances,
        sets_threshold,
    )
    from milgpu.evaluation.validation import evaluate
    from milgpu.preprocessing.drift import warn_if_seen
    from milgpu.report import terminal
    from milgpu.report.provenance import provenance

    check_reporting(settings)
    device = command.announce_device(settings["device"])
    folder = run_folder()
    model = _load_model(settings, device)
    check_embeds(model, settings)
    check_suggests(model.target_, settings)
    with monitor.watch(terminal.Progress()):
        data = _load_data(settings["dataset"], model)
        log.info(terminal.describe(data, model.target_))
        if settings.get("importance") and data.labels is None:
            raise InputError("importance=true needs labels, and these bags have none")
        started = time.perf_counter()
        result = evaluate(model, data)
        seconds = round(time.perf_counter() - started, 3)
        if data.labels is None:  # or else `evaluate` has said so
            warn_if_seen(model, data.bags)
        report_instances(result, settings)
        about = {"command": "predict", "choices": command.choices(), "device": str(device), "model": settings["model"]}
        paths = [str(Path(str(name)).expanduser().resolve()) for name in as_list(settings["model"])]
        about |= {"model_paths": paths, "settings": settings, "seconds": seconds}
        about["provenance"] = provenance(settings, model, [data], device)
        _, bag_scores = result.pooled("bag")
        log.info("bags predicted: %s", result.target.summarise(bag_scores))
        run = report(result, settings, about, sets_threshold(model), held_out=False)
        report_embeddings(model, data, settings)
        if settings.get("importance"):
            report_importance(result, settings)
        report_for_people(result, model, settings, run)
    log.info("results: %s", folder)


def _load_model(settings: dict[str, Any], device: Any) -> Any:
    from milgpu.learners.meta.average import Averaged
    from milgpu.learners.saving import load

    for name in as_list(settings.get("imports") or []):
        try:
            importlib.import_module(str(name))
        except ImportError as error:
            raise InputError(f"cannot import {name}: {error}; install it, or put its folder on PYTHONPATH") from error
    models = []
    for path in model_files(settings["model"]):
        modules = {name: command.build(module) for name, module in settings["modules"].items()}
        models.append(load(path, device, **modules))
    if len(models) == 1:
        return models[0]
    log.info("models: the mean of %d", len(models))
    return Averaged(models)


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
