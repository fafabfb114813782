"""`python -m milgpu.train`: cross-validate a learner, or score it on a test set; then fit on all bags and save.

The library is imported inside the functions, so that `--help` and a mistyped key answer without loading torch.
"""

from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import hydra
from omegaconf import DictConfig

from milgpu.cli import command
from milgpu.cli.command import build, log
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError

if TYPE_CHECKING:
    from milgpu.core.dataset import Dataset
    from milgpu.evaluation.validation import Result
    from milgpu.learners import BagClassifier


@hydra.main(version_base="1.3", config_path=str(command.CONF), config_name="train")
@command.job
def main(config: DictConfig) -> float:
    """Returns the held-out figure that `metric` names, for a sweeper."""
    settings = command.plain(config)

    import torch

    from milgpu.runtime import processes
    from milgpu.storage import checkpoints

    device, metric = command.announce_device(settings["device"]), settings["metric"]["name"]
    torch.manual_seed(settings["seed"] or 0)  # for a user's modules, which the config builds
    learner = make_learner(settings, device)
    if processes.launched():
        _check_deep(learner)
    with (
        processes.joined(device) if processes.launched() else nullcontext(),
        checkpoints.keeping(command.run_folder() / "checkpoints", settings["checkpoint_seconds"]),
    ):
        metrics = _train(learner, settings, str(device), reports=processes.rank() == 0)
    if metric not in metrics:
        raise InputError(f"{metric} is undefined, since the held-out labels lack a class; choose another metric")
    return metrics[metric]


def _train(learner: "BagClassifier", settings: dict[str, Any], device: str, reports: bool) -> dict[str, float]:
    """Without `reports`, this process only takes its share of the fits."""
    from milgpu.evaluation.validation import fit_on
    from milgpu.modelfile import NotStorableError, save
    from milgpu.report import terminal
    from milgpu.report.board import Board
    from milgpu.report.run_files import write_run

    folder = command.run_folder()
    with monitor.watch(terminal.Progress()):
        data, test = load_data(settings["dataset"])
    _check_measurable(settings["metric"]["name"], data if test is None else test)
    if not reports:
        model, result = _held_out(learner, data, test, settings)
        if model is None:
            fit_on(learner, data)
        return result.metrics
    log.info(terminal.describe(data, None if data.labels is None else learner.classes_of(data.bags, data.labels)))
    with Board(folder) as board, monitor.watch(terminal.Progress(board.scalar)):
        model, result = _held_out(learner, data, test, settings)
        about = {"command": "train", "choices": command.choices(), "device": device, "settings": settings}
        write_run(folder, result, about)
        board.summarise(result, settings, command.choices())
        log.info(terminal.table(result))
        if model is None:  # only now, so that the held-out results are safe whatever happens to this fit
            with monitor.section("final"):
                model = fit_on(learner, data)
    if best := getattr(model, "best_params_", None):
        log.info("chosen on all training bags: %s", terminal.parameters(best))
    try:
        save(model, folder / "model.safetensors")
    except NotStorableError as error:
        log.warning("warning: the model was not saved: %s", error)
    log.info("results: %s", folder)
    return result.metrics


def _held_out(
    learner: "BagClassifier", data: "Dataset", test: "Dataset | None", settings: dict[str, Any]
) -> tuple["BagClassifier | None", "Result"]:
    """With a single test set, also the model that was scored on it."""
    from milgpu.evaluation.validation import cross_validate, evaluate, fit_on, given_splits

    validation, cv = None, settings["cv"]
    if data.parts is not None:
        splits = given_splits(data)
        log.info("splits: %d from the tables, in place of cv", len(splits))
        if len(splits) > 1:
            return None, cross_validate(learner, data, "given")
        data, test, validation = data[splits[0][0]], data[splits[0][1]], splits[0][2]
    if test is None:
        return None, cross_validate(learner, data, cv["folds"], repeats=cv["repeats"], random_state=settings["seed"])
    return (model := fit_on(learner, data, validation)), evaluate(model, test)


def _check_deep(learner: "BagClassifier") -> None:
    from milgpu.learners import DeepLearner

    if not any(isinstance(part, DeepLearner) for part in (learner, *learner.get_params().values())):
        raise InputError("only the deep learners share a fit among processes; run this one without torchrun")


def make_learner(settings: dict[str, Any], device: Any) -> "BagClassifier":
    """The learner of a config, inside its search and its threshold if it has those."""
    learner = command.build_learner(settings["learner"], device)
    if settings["search"]:
        learner = _search(learner, settings["learner"].get("space") or {}, settings)
    return build(settings["threshold"], estimator=learner) if settings["threshold"] else learner


def _search(learner: "BagClassifier", space: dict[str, Any], settings: dict[str, Any]) -> "BagClassifier":
    from milgpu.core.spaces import grid_candidates, random_candidates
    from milgpu.evaluation.search import BagSearchCV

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
