"""`python -m milgpu.predict`: score new bags and their instances with a saved model."""

from collections import Counter

import hydra
from omegaconf import DictConfig

from milgpu.cli import command
from milgpu.cli.command import log
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError


@hydra.main(version_base="1.3", config_path=str(command.CONF), config_name="predict")
@command.job
def main(config: DictConfig) -> None:
    settings = command.plain(config)

    from milgpu.core.targets import predicted
    from milgpu.evaluation.validation import evaluate
    from milgpu.modelfile import load
    from milgpu.report import terminal
    from milgpu.report.run_files import write_run

    device, folder, source = command.announce_device(settings["device"]), command.run_folder(), settings["dataset"]
    model = load(str(settings["model"]), device, **{k: command.build(v) for k, v in settings["modules"].items()})
    if any([source.pop("test_path", None), source.pop("test_labels", None)]):
        raise InputError("predict scores one file; name it with dataset.path, not dataset.test_path")
    with monitor.watch(terminal.Progress()):
        data = command.build(source, **({"like": model} if source["_target_"] == "milgpu.read" else {}))
        log.info(terminal.describe(data, model.classes_))
        result = evaluate(model, data)
        if data.coords is not None and settings["heatmaps"]:
            from milgpu.report.heatmaps import write_slides

            write_slides(folder / "slides", result)
    about = {"command": "predict", "choices": command.choices(), "device": str(device), "model": settings["model"]}
    write_run(folder, result, about, held_out=False)
    counts = Counter(model.classes_[predicted(result.pooled("bag")[1])].tolist())
    log.info("bags predicted: %s", ", ".join(f"{count:,} as {name!r}" for name, count in counts.most_common()))
    if result.metrics:
        log.info(terminal.table(result))
    log.info("results: %s", folder)


if __name__ == "__main__":
    command.run(main)
