"""`python -m milgpu.train`: cross-validate a learner, or score it on a test set; then fit on all bags and save.

The library is imported inside the functions, so that `--help` and a mistyped key answer without loading torch.
"""

import random
import time
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from milgpu.cli import command
from milgpu.cli.command import build, log
from milgpu.cli.lifecycle import run_folder
from milgpu.report.run_folder import FOLD_MODELS, MODEL
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError

if TYPE_CHECKING:
    import torch
    from omegaconf import DictConfig

    from milgpu.core.dataset import Dataset
    from milgpu.core.targets import Target
    from milgpu.evaluation.results import Result
    from milgpu.learners import BagClassifier


def _prepare(config: "DictConfig") -> None:
    if config.get("search"):
        from milgpu.cli.learners import close_set_parameters

        close_set_parameters(config)


def _is_same(settings: dict[str, Any], facts: dict[str, Any]) -> bool:
    """Whether a finished run had the identity that this job would have."""
    import torch

    from milgpu.report.provenance import provenance

    host = torch.device("cpu")
    learner = _seeded_learner(settings, host)
    data = [own for own in load_data(settings["dataset"]) if own is not None]
    is_alike = provenance(settings, learner, data, host)["identity"] == facts["provenance"]["identity"]
    return is_alike and facts["metric"] in facts["metrics"]


def _seeded_learner(settings: dict[str, Any], device: Any) -> "BagClassifier":
    """The global generators are seeded too, for whatever code of the user's draws from them."""
    import numpy as np
    import torch

    from milgpu.cli.learners import make_learner
    from milgpu.core.rules import SEED

    SEED.check("seed", settings["seed"])
    for seed in (torch.manual_seed, np.random.seed, random.seed):
        seed((settings["seed"] or 0) % 2**32)
    return make_learner(settings, device)


@command.entry_point("train", _prepare, _is_same)
def main(settings: dict[str, Any]) -> float:
    """Run one job, and return the held-out figure that `metric` names, for a sweeper."""
    from milgpu.runtime import processes
    from milgpu.storage import checkpoints

    device = command.announce_device(settings["device"])
    learner = _seeded_learner(settings, device)
    if processes.launched():
        _check_deep(learner)
    with (
        processes.joined(device) if processes.launched() else nullcontext(),
        checkpoints.keeping(run_folder() / "checkpoints", settings["checkpoint_seconds"]),
    ):
        metric, metrics = _train(learner, settings, device, reports=processes.rank() == 0)
    if metric not in metrics:
        raise InputError(
            f"{metric} is undefined, since the held-out labels are too alike; use fewer folds or another metric"
        )
    return metrics[metric]


def _train(
    learner: "BagClassifier", settings: dict[str, Any], device: "torch.device", reports: bool
) -> tuple[str, dict[str, float]]:
    """The name of the run's metric, and all the metrics. Without `reports`, this process only shares the fits."""
    from milgpu.cli.learners import search_metric, searched_parameters
    from milgpu.cli.reporting import (
        check_embeds,
        check_reporting,
        check_suggests,
        report,
        report_embeddings,
        report_for_people,
        report_importance,
        report_instances,
        report_searches,
        sets_threshold,
    )
    from milgpu.evaluation.validation import apart_from, check_test_labels, fit_on
    from milgpu.report import terminal
    from milgpu.report.board import Board
    from milgpu.report.explanations import write_leaderboard, write_model_text
    from milgpu.report.provenance import provenance
    from milgpu.report.run_files import mark_finished
    from milgpu.report.watching import Watcher

    check_reporting(settings)
    check_embeds(learner, settings)
    folder = run_folder()
    with monitor.watch(terminal.Progress()):
        data, test = load_data(settings["dataset"])
        origin = provenance(settings, learner, [data] if test is None else [data, test], device)
    _check_measurable(settings["metric"]["name"], data if test is None else test)
    if data.labels is None:
        raise InputError("the training bags have no labels; name their column with dataset.label=")
    target = learner.target_of(data.bags, data.labels)
    metric = _metric_of(learner, target, settings["metric"]["name"])
    check_suggests(target, settings)
    if test is not None:
        check_test_labels(learner, data, test)
        data = apart_from(data, test)
    if not reports:
        model, _, result = _held_out(learner, data, test, settings)
        if model is None:
            fit_on(learner, data)
        return metric, result.metrics
    log.info(terminal.describe(data, target))
    searched = searched_parameters(learner)
    about: dict[str, Any] = {
        "command": "train",
        "choices": command.choices(),
        "device": str(device),
        "settings": settings,
    }
    about |= {"metric": metric, "searched": searched, "provenance": origin, "finished": False}
    with Board(folder, about) as board, monitor.watch(Watcher(board, data)):
        started = time.perf_counter()
        model, training, result = _held_out(learner, data, test, settings)
        seconds = round(time.perf_counter() - started, 3)
        run = report(result, settings, about | {"seconds": seconds}, sets_threshold(learner))
        board.summarise(result)
        if settings["cv"].get("keep_models") and model is None:
            _save_folds(result)
        if model is None:  # only now, so that the held-out results are safe whatever happens to this fit
            with monitor.section("final"):
                model = fit_on(learner, data)
        chosen = getattr(model, "best_params_", {})
        board.show_choices([fold.best_params or {} for fold in result.folds], chosen)
    if chosen:
        log.info("chosen on all training bags: %s", terminal.parameters(chosen))
    _save(model, folder / MODEL)
    if hasattr(model, "likeness_"):
        log.info(terminal.smoothing(model))
    report_searches(result, model, search_metric(settings))
    if as_text := write_model_text(folder, model):
        log.info("the model as text: %s", as_text)
    if leaderboard := write_leaderboard(folder, model):
        log.info(leaderboard)
    with monitor.watch(terminal.Progress()):
        try:
            report_instances(result, settings)
        except InputError as error:  # the model and its results stand
            log.warning("warning: %s", error)
        report_embeddings(model, result.data, settings)
        if settings.get("importance"):
            report_importance(result, settings, metric)
        report_for_people(result, model, settings, run, training)
    mark_finished(folder, {"final_params": chosen} if chosen else {})
    log.info("results: %s", folder)
    return metric, result.metrics


def _metric_of(learner: "BagClassifier", target: "Target", name: str) -> str:
    from milgpu.core.targets import metric_for
    from milgpu.learners.base.classifier import NO_PROBABILITIES

    metric = metric_for(target, name)
    measure = metric.partition("_")[2]
    if measure in target.probability_metrics and not hasattr(learner, "predict_proba"):
        raise InputError(f"this learner {NO_PROBABILITIES}")
    if measure not in target.all_metrics:
        choices = ", ".join(f"bag_{own}" for own in target.all_metrics)
        raise InputError(f"metric={metric} does not suit target={target.name}; choose from {choices}")
    return metric


def _save_folds(result: "Result") -> None:
    for number, fold in enumerate(result.folds):
        assert fold.model is not None
        _save(fold.model, run_folder() / FOLD_MODELS / f"fold_{number}.safetensors")


def _save(model: "BagClassifier", path: Path) -> None:
    from milgpu.learners.saving import save
    from milgpu.storage.modelfile import NotStorableError

    try:
        save(model, path)
    except NotStorableError as error:
        log.warning("warning: %s was not saved: %s", "the model" if path.name == MODEL else path.name, error)


def _held_out(
    learner: "BagClassifier", data: "Dataset", test: "Dataset | None", settings: dict[str, Any]
) -> tuple["BagClassifier | None", "Dataset | None", "Result"]:
    """With a single test set, the model that was scored on it and its training data; and the held-out results."""
    from milgpu.evaluation.validation import check_test_labels, cross_validate, evaluate, fit_on, given_splits

    # The reasons are best from the models that gave the scores.
    keep_models = bool(settings["cv"].get("keep_models") or settings.get("importance")) or "auto"
    validation = None
    if data.parts is not None and test is not None:  # which then are only training and validation bags
        used = data.parts[:, 0] != ""
        validation = data.parts[used, 0] == "val" if (data.parts[:, 0] == "val").any() else None
        data = data[used]
    elif data.parts is not None:
        n_splits = data.parts.size // len(data)
        log.info("splits: %d from the tables, in place of cv", n_splits)
        if n_splits > 1:
            return None, None, cross_validate(learner, data, "given", keep_models=keep_models)
        (split,) = given_splits(data)
        test = data[split.test]
        data = data[split.train]
        validation = split.validation
        check_test_labels(learner, data, test)
    if test is None:
        cv = settings["cv"]
        if data.groups is None and settings["dataset"]["_target_"] == "milgpu.read":
            log.info("folds: by bags, since no patients are known; if bags share one, name it with dataset.group=")
        options = {"repeats": cv["repeats"], "random_state": settings["seed"], "keep_models": keep_models}
        return None, None, cross_validate(learner, data, cv["folds"], **options)
    model = fit_on(learner, data, validation)
    return model, data, evaluate(model, test)


def _check_deep(learner: "BagClassifier") -> None:
    from milgpu.learners import DeepLearner

    if not any(isinstance(part, DeepLearner) for part in (learner, *learner.get_params().values())):
        raise InputError("only the deep learners share a fit among processes; run this one without torchrun")


def load_data(settings: dict[str, Any]) -> tuple["Dataset", "Dataset | None"]:
    """From the `dataset` of a config, the training data, and the test data if there is a `test_path`."""
    options = dict(settings)
    test_path = options.pop("test_path", None)
    test_labels = options.pop("test_labels", None)
    data = build(options)
    if test_path is None:
        return data, None
    options["path"] = test_path
    options["labels"] = test_labels or options.get("labels")
    if data.parts is not None and (data.parts.shape[1] > 1 or (data.parts == "test").any()):
        raise InputError("the data came with held-out bags of their own; leave out test_path, or the splits")
    for name in ("ignore", "instance_label", "instance_id", "coords", "group", "weight", "split", "splits"):
        options.pop(name, None)  # `like` carries these over to the columns that the test file has
    options.pop("annotation", None)  # which are for training
    return data, build(options, like=data.bags.schema)


def _check_measurable(metric: str, data: "Dataset") -> None:
    if data.labels is None:
        raise InputError("the bags to be scored have no labels; name their column with dataset.label=")
    if metric.startswith("instance_") and data.instance_labels is None:
        raise InputError(f"metric={metric} needs instance labels, and these data have none; use a bag metric")


if __name__ == "__main__":
    command.run(main)
