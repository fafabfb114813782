"""What `train` and `predict` both write and say of a result."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.cli import command
from milgpu.cli.command import log
from milgpu.cli.lifecycle import run_folder, warnings_so_far
from milgpu.core.annotations import check_target
from milgpu.core.dataset import Dataset
from milgpu.core.rules import BOOLEAN, at_least
from milgpu.core.targets import Classes, Target, metric_for
from milgpu.data.raw.tiles import check_slide_mpp
from milgpu.evaluation.cautions import cautions
from milgpu.evaluation.importance import feature_importance
from milgpu.evaluation.results import Result, candidates_of
from milgpu.evaluation.suggestions import suggest
from milgpu.learners import Auto, Smoothed, Thresholded
from milgpu.learners.meta.wrapper import cv_results_of
from milgpu.report import terminal
from milgpu.report.explanations import write_importance
from milgpu.report.page import SUBGROUP_RESAMPLES, Review, Run, write_page
from milgpu.report.review import Scored, write_review
from milgpu.report.run_files import write_run, write_subgroups
from milgpu.report.run_folder import PAGE, REVIEW_FILE
from milgpu.report.scored_slides import evenly, scored_slides
from milgpu.runtime import monitor
from milgpu.runtime.errors import InputError
from milgpu.runtime.files import replacing

# For a user's own config, which may lack these keys:
RESAMPLES = 1000
REVIEWED = 100


def check_reporting(settings: dict[str, Any]) -> None:
    """Refuse wrong settings before any work is done."""
    at_least(0).check("resamples", settings.get("resamples", RESAMPLES))
    for key in ("review", "suggest"):
        at_least(0).check(key, settings.get(key) or 0)
    for key in ("importance", "top_tiles", "geojson", "best_conformers", "embeddings"):
        BOOLEAN.check(key, settings.get(key, False))
    (BOOLEAN | at_least(0)).check("heatmaps", settings.get("heatmaps", False))
    check_slide_mpp(settings.get("slide_mpp"))
    BOOLEAN.check("cv.keep_models", settings.get("cv", {}).get("keep_models", False))


def report(
    result: Result, settings: dict[str, Any], about: dict[str, Any], is_thresholded: bool, held_out: bool = True
) -> Run:
    """Write a result into the run folder, and log its table and what speaks against it. Give what its page needs."""
    resamples = settings.get("resamples", RESAMPLES)
    intervals = result.intervals(None, resamples, settings["seed"]) if resamples else {}
    subgroups = result.subgroup_rows(min(resamples, SUBGROUP_RESAMPLES), settings["seed"])
    if subgroups:
        write_subgroups(run_folder() / "subgroups.csv", subgroups)
    write_run(run_folder(), result, about | {"intervals": intervals}, held_out)
    if result.metrics:
        log.info(terminal.table(result, intervals))
    for line in terminal.notes(result):
        log.info(line)
    for caution in cautions(result, is_thresholded):
        log.warning("warning: %s", caution)
    return Run(intervals, subgroups)


def check_suggests(target: Target, settings: dict[str, Any]) -> None:
    """Refuse `suggest` for labels that take no annotations."""
    if settings.get("suggest"):
        check_target(target, "suggest")


def report_for_people(
    result: Result, model: Any, settings: dict[str, Any], run: Run, training: Dataset | None = None
) -> None:
    """Write `review.csv` and the page. `training` is the model's data, if `result` is of a separate test set.

    The review then lists the training instances, since its answers are to go back into training.
    """
    dataset = settings["dataset"]
    choices = command.choices()
    source = _short_name(dataset.get("path")) or choices.get("dataset")
    review = _report_review(result, model, settings, training)
    shown = {group: choice for group, choice in choices.items() if group != "metric" and choice != "none"}
    shown |= {key: settings[key] for key in ("spatial", "seed") if settings.get(key) is not None}
    run = replace(run, warnings=warnings_so_far(), source=source, training=training, review=review, settings=shown)
    if training is not None and dataset.get("test_path"):
        run = replace(run, source=_short_name(dataset["test_path"]), trained_on=source)
    write_page(run_folder() / PAGE, result, model, run)
    log.info("the page to read: %s", run_folder() / PAGE)


def _short_name(path: Any) -> str | None:
    """A page is handed on, so it names no folder."""
    return Path(path).name if isinstance(path, str) else None


def _report_review(result: Result, model: Any, settings: dict[str, Any], training: Dataset | None) -> Review | None:
    n_suggested = settings.get("suggest")
    n_listed = n_suggested or settings.get("review", REVIEWED)
    if not n_listed:
        return None
    data = result.data if training is None else training
    scored = Scored.held_out(result) if training is None and not n_suggested else Scored.by_model(model, data)
    instances = suggest(model, data, n_listed, settings["seed"]) if n_suggested else scored.top(data, n_listed)
    if not len(instances):
        log.info("there is nothing to review, since every instance has an annotation")
        return None
    write_review(run_folder() / REVIEW_FILE, model, data, scored, instances)
    return Review(len(instances), bool(n_suggested), training is not None, _earlier_answers(settings["dataset"]))


def _earlier_answers(dataset: dict[str, Any]) -> list[str] | None:
    if "annotation" not in dataset:
        return None
    given = dataset["annotation"] or []
    paths = [Path(str(own)) for own in (given if isinstance(given, list) else [given])]
    return [f"…/{path.name}" if path.suffix and len(path.parts) > 1 else str(path) for path in paths]


def report_searches(result: Result, model: Any, metric: str) -> None:
    """Write what each fold's search tried, and what that of the final model did."""
    searches = {str(number): fold.candidates for number, fold in enumerate(result.folds) if fold.model is not model}
    of_final = candidates_of(cv_results_of(model))
    if of_final or any(searches.values()):
        from milgpu.report.searches import FINAL, write_searches  # loads Matplotlib, as the other writers below do

        write_searches(run_folder(), searches | {FINAL: of_final}, metric_for(result.target, metric))


def report_importance(result: Result, settings: dict[str, Any], metric: str = Classes.default_metric) -> None:
    """Measure the features of a result that kept its models, by the run's metric if that is one of bags."""
    metric = metric if metric.startswith("bag_") else Classes.default_metric
    table = feature_importance(result, metric=metric, random_state=settings["seed"])
    log.info(write_importance(run_folder(), table))


def check_embeds(learner: Any, settings: dict[str, Any]) -> None:
    """Refuse `embeddings=true` for a learner that has none."""
    if settings.get("embeddings") and not hasattr(learner, "embed"):
        raise InputError("embeddings=true needs one model of a deep learner, such as learner=abmil")


def report_embeddings(model: Any, data: Dataset, settings: dict[str, Any]) -> None:
    """Write the embeddings of some bags and of their instances, if the settings ask for them."""
    if settings.get("embeddings"):
        arrays = {"bags": model.embed(data.bags), "instances": model.embed_instances(data.bags)}
        with replacing(run_folder() / "embeddings.npz") as temporary, temporary.open("wb") as file:
            np.savez(file, ids=data.bag_ids.astype(str), sizes=data.bags.sizes, **arrays)


def report_instances(result: Result, settings: dict[str, Any]) -> None:
    """Write what the settings ask for of the instances: maps, tiles and GeoJSON of slides, or the best conformers."""
    folder = run_folder()
    if result.data.conformers is not None and settings.get("best_conformers"):
        from milgpu.report.best_instances import write_best_conformers

        write_best_conformers(folder / "best_conformers.sdf", result)
    wanted = settings.get("heatmaps", False)
    extras = [key for key in ("top_tiles", "geojson") if settings.get(key)]
    coords = result.data.coords
    if coords is None or coords.shape[1] < 2 or not (wanted or extras):
        if extras:
            log.warning("warning: %s needs coordinates in a plane, and these data have none", extras[0])
        return
    from milgpu.report import best_instances, heatmaps

    slides = scored_slides(result)
    heatmaps.check_free(folder / "slides", slides)
    drawn = slides if wanted is True else evenly(slides, int(wanted))
    if 0 < len(drawn) < len(slides):
        log.info("heat maps: %d of %d slides; heatmaps=true draws them all", len(drawn), len(slides))
    heatmaps.write_maps(folder / "slides", drawn)
    if "geojson" in extras:
        for slide, pixel in monitor.counted("GeoJSON", heatmaps.placed(slides, settings.get("slide_mpp"))):
            heatmaps.write_table(folder / "slides", slide)  # by which a later run knows the other files for a run's
            heatmaps.write_geojson(folder / "slides" / f"{slide.stem}.geojson", slide, pixel)
    if "top_tiles" in extras:
        best_instances.write_top_tiles(folder / "top_tiles.png", slides)


def sets_threshold(learner: Any) -> bool:
    """Whether a learner, or the first of some averaged ones, fits its own cuts or holds a learner that does."""
    first = getattr(learner, "models", [learner])[0]
    if isinstance(first, Smoothed):
        return sets_threshold(first.estimator)
    return isinstance(first, Auto | Thresholded) or first.without_cuts() is not first
