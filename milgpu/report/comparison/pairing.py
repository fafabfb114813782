"""The difference between two learners on the same bags, by a paired bootstrap."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.evaluation.intervals import difference
from milgpu.report.comparison.runs import Run
from milgpu.runtime.errors import InputError, listed


def find_reference(given: Any, runs: Sequence[Run]) -> str | None:
    """The name of the learner that a user chose, by that name or by the folder of one of its runs."""
    if given is None:
        return None
    learners = list(dict.fromkeys(run.learner for run in runs))
    if str(given) in learners:
        return str(given)
    for run in runs:
        if run.folder.resolve() == Path(str(given)).expanduser().resolve():
            return run.learner
    raise InputError(
        f"reference must be the folder of one of the runs, or one of {listed(learners, 12)}; got {given!r}"
    )


def are_paired(ours: Sequence[Run], theirs: Sequence[Run]) -> bool:
    """Whether two learners' runs were scored on the same bags, with the same labels and groups."""
    return {run.units for run in ours} == {run.units for run in theirs}


def paired_difference(ours: Sequence[Run], theirs: Sequence[Run], metric: str) -> tuple[float, float, float]:
    """The mean of a metric over our runs, less that over theirs, and its 95% interval. NaN if they are not paired."""
    if not are_paired(ours, theirs) or any(metric not in run.estimates for run in (*ours, *theirs)):
        return np.nan, np.nan, np.nan
    estimate = difference([run.estimates[metric] for run in ours], [run.estimates[metric] for run in theirs])
    return estimate.value, *estimate.interval()
