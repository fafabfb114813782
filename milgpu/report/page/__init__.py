"""A run's `report.html`: one file with no script and no link, for someone who did not train the model.

The modules here find what it shows. All its sentences are in `page.html`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import jinja2

from milgpu.core.annotations import answer_words, is_annotated, takes_annotations
from milgpu.core.dataset import Dataset
from milgpu.core.schema import REVIEW
from milgpu.evaluation.cautions import cautions
from milgpu.evaluation.results import Result
from milgpu.learners.base.classifier import BagClassifier, check_classifier, learners_in
from milgpu.learners.meta.smoothing import Smoothed
from milgpu.learners.meta.wrapper import Wrapper
from milgpu.preprocessing.drift import n_training_bags, seen_bags
from milgpu.report import terminal
from milgpu.report.page import exhibits, figures
from milgpu.report.run_files import write_text
from milgpu.report.run_folder import RUN_PAGE_HEADER
from milgpu.runtime import VERSION

MOST_CAUTIONS = 20
RESAMPLES = 200  # where no run has found the intervals
SUBGROUP_RESAMPLES = 200


class Review(NamedTuple):
    """What a run's `review.csv` lists. `earlier` names the annotations so far; it is None if the data take none."""

    size: int
    is_suggested: bool
    is_of_training: bool
    earlier: list[str] | None


@dataclass(frozen=True)
class Run:
    """What a command knows, and its result does not.

    Attributes
    ----------
    intervals : dict
        As `Result.intervals` gives them.
    subgroups : list of dict
        As `Result.subgroup_rows` gives them.
    warnings : sequence of str
        All that it has warned of, its cautions included.
    source, trained_on : str or None
        Short names of the data that were scored, and of the training data if those are others.
    training : Dataset or None
        Those other data.
    review : Review or None
    settings : dict
        The choices that are shown.
    """

    intervals: Mapping[str, tuple[float, float]]
    subgroups: Sequence[Mapping[str, Any]]
    warnings: Sequence[str] = ()
    source: str | None = None
    trained_on: str | None = None
    training: Dataset | None = None
    review: Review | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)


def write_page(path: Path, result: Result, model: BagClassifier | None = None, run: Run | None = None) -> None:
    """Write a result's page. `model` gives the reasons where the folds have kept no models."""
    if model is not None:
        check_classifier(model)._check_fitted()
    run = run or _without_a_run(result)
    data = result.data
    held_out = result.held_out()
    learner = result.learner if model is None else model
    training = data if len(result.folds) > 1 else run.training
    is_of_one_model = len(result.folds) == 1 and learner is not None
    page = _template().render(
        run=run,
        result=result,
        data=data,
        target=result.target,
        is_binary=takes_annotations(result.target),
        nouns=exhibits.nouns_of(data),
        bag_column=data.bags.schema.options.get("bag"),
        subgroup_column=data.bags.schema.options.get("subgroup"),
        method=_method(learner),
        training=training,
        n_annotated=0 if training is None else int(is_annotated(training.bags).sum()),
        n_left_out=int(is_annotated(data.bags).sum()),
        label_columns=data.bags.schema.outcome_columns,
        n_trained_on=n_training_bags(learner) if is_of_one_model else 0,
        n_seen=int(seen_bags(learner, data.bags).sum()) if is_of_one_model else 0,
        is_smoothed=any(isinstance(own, Smoothed) and getattr(own, "amount_", 1) > 0 for own in learners_in(learner)),
        cautions=list(dict.fromkeys(run.warnings)),
        most_cautions=MOST_CAUTIONS,
        levels={level: figures.of_level(result, held_out, level, run.intervals) for level in result.levels},
        point=result.operating_point(),
        plots=figures.plots(result),
        metrics=terminal.table_rows(result, run.intervals) if result.metrics else [],
        shown=exhibits.Exhibits(result, model),
        answer_column=REVIEW.answer,
        answer_words=answer_words(result.target.class_names.tolist()),
        version=VERSION,
    )
    write_text(path, f"{RUN_PAGE_HEADER}\n{page.encode(errors='replace').decode()}")


def _without_a_run(result: Result) -> Run:
    main = result.target.default_metric
    intervals = result.intervals([main], RESAMPLES) if main in result.metrics else {}
    return Run(intervals, result.subgroup_rows(SUBGROUP_RESAMPLES, 0), cautions(result, is_thresholded=True))


def _method(learner: BagClassifier | None) -> str | None:
    """The name of the learner inside any wrappers."""
    names = [type(own).__name__ for own in learners_in(learner) if not isinstance(own, Wrapper)]
    return names[0] if names else learner and type(learner).__name__


@cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        optimized=False,  # it is rendered once
        undefined=jinja2.StrictUndefined,
    )
    environment.filters |= {"number": figures.number, "percent": figures.percent, "count_of": figures.count_of}
    environment.filters |= {"metric": terminal.format_metric, "interval": terminal.format_interval}
    return environment.get_template("page.html")
