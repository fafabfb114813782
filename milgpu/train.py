"""`python -m milgpu.train`: cross-validate a learner, or score it on a test set; then fit on all bags and save.

The library is imported inside the functions, so that `--help` and a mistyped key answer without loading torch.
"""

from typing import TYPE_CHECKING, Any

import hydra
from omegaconf import DictConfig

from milgpu import command, monitor
from milgpu.command import build, log
from milgpu.errors import InputError

if TYPE_CHECKING:
    from milgpu.bags import Dataset
    from milgpu.learners import BagClassifier


@hydra.main(version_base="1.3", config_path=str(command.CONF), config_name="train")
@command.job()
def main(config: DictConfig) -> float:
    """Returns the held-out figure that `metric` names, for a sweeper."""
    settings = command.plain(config)

    from milgpu.evaluation.validation import cross_validate, evaluate, fit_on
    from milgpu.modelfile import NotStorableError, save
    from milgpu.report import terminal
    from milgpu.report.board import Board
    from milgpu.report.run_files import write_run

    device = command.announce_device(settings["device"])
    folder, metric = command.run_folder(), settings["metric"]["name"]
    learner = make_learner(settings, device)
    data, test = load_data(settings["dataset"])
    _check_measurable(metric, data if test is None else test)
    log.info(terminal.describe(data, None if data.labels is None else learner.classes_of(data.bags, data.labels)))
    with Board(folder) as board:
        with monitor.watch(terminal.Progress(board.scalar)):
            if test is None:
                folds, repeats = settings["cv"]["folds"], settings["cv"]["repeats"]
                model, result = (
                    None,
                    cross_validate(learner, data, folds, repeats=repeats, random_state=settings["seed"]),
                )
            else:
                result = evaluate(model := fit_on(learner, data), test)
        write_run(folder, result, {"command": "train", "choices": command.choices(), "device": str(device)})
        board.summarise(result, settings | {f"{group}.choice": name for group, name in command.choices().items()})
    log.info(terminal.table(result))
    if model is None:  # only now, so that the held-out results are safe whatever happens to this fit
        with monitor.watch(terminal.Progress()):
            model = fit_on(learner, data)
    if best := getattr(model, "best_params_", None):
        log.info("chosen on all training bags: %s", terminal.parameters(best))
    try:
        save(model, folder / "model.safetensors")
    except NotStorableError as error:
        log.warning("warning: the model was not saved: %s", error)
    log.info("results: %s", folder)
    if metric not in result.metrics:
        raise InputError(f"{metric} is undefined, since the held-out labels lack a class; choose another metric")
    return result.metrics[metric]


def make_learner(settings: dict[str, Any], device: Any) -> "BagClassifier":
    """The learner of a config, inside its search and its threshold if it has those."""
    from milgpu.learners.wrapper import check_classifier

    own = dict(settings["learner"])
    space = own.pop("space", None) or {}
    learner = check_classifier(build(own))
    learner.set_params(**{name: device for name in learner.get_params() if name.split("__")[-1] == "device"})
    if settings["search"]:
        learner = _search(learner, space, settings)
    return build(settings["threshold"], estimator=learner) if settings["threshold"] else learner


def _search(learner: "BagClassifier", space: dict[str, Any], settings: dict[str, Any]) -> "BagClassifier":
    from milgpu.evaluation.search import BagSearchCV
    from milgpu.evaluation.spaces import grid_candidates, random_candidates

    search, metric = settings["search"], settings["metric"]["name"]
    if "points" in search:
        candidates = grid_candidates(space, search["points"])
    else:
        candidates = random_candidates(space, search["candidates"], settings["seed"])
    by = metric if metric.startswith("bag_") else "bag_auc"
    log.info("search: %d candidates by %s, on %s inner folds", len(candidates), by, search["folds"])
    return BagSearchCV(learner, candidates, search["folds"], by, random_state=settings["seed"])


def load_data(settings: dict[str, Any]) -> tuple["Dataset", "Dataset | None"]:
    """The training data, and the test data if there is a `test_path`."""
    own = dict(settings)
    test_path, test_labels = own.pop("test_path", None), own.pop("test_labels", None)
    data = build(own)
    if test_path is None:
        return data, None
    # `like` carries these over to the columns that the test file has.
    own |= dict.fromkeys(("ignore", "instance_label", "group")) | {
        "path": test_path,
        "labels": test_labels or own.get("labels"),
    }
    return data, build(own, like=data.bags.schema)


def _check_measurable(metric: str, data: "Dataset") -> None:
    if data.labels is None:
        raise InputError("the bags to be scored have no labels; name their column with dataset.label=")
    if metric.startswith("instance_") and data.instance_labels is None:
        raise InputError(f"metric={metric} needs instance labels, and these data have none; use a bag metric")


if __name__ == "__main__":
    command.run(main)
