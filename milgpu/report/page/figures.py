"""How good a result is at each level, in the numbers and the curves that the page shows."""

import io
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from milgpu.evaluation.decisions import Counts, counts, precision_recall
from milgpu.evaluation.out_of_fold import HeldOut
from milgpu.evaluation.results import Result
from milgpu.report.page.pictures import data_address
from milgpu.report.plots import plots_of


class Level(NamedTuple):
    """The figures of the bags, of the instances or of the groups.

    Attributes
    ----------
    metric : str
        The main one, such as "bag_auc".
    value : float or None
        None if that is undefined.
    interval : (float, float) or None
    counts : Counts or None
    curve : list of (float, float)
        Recall and precision. It is empty unless there are positives and negatives.
    """

    metric: str
    value: float | None
    interval: tuple[float, float] | None
    counts: Counts | None
    curve: list[tuple[float, float]]


def of_level(result: Result, held_out: HeldOut, level: str, intervals: Mapping[str, tuple[float, float]]) -> Level:
    """The figures of one level, as far as it has labels."""
    metric = result.target.default_metric.replace("bag", level, 1)
    decided = counts(held_out, level)
    curve = []
    if decided is not None and 0 < decided.positive < decided.total:
        curve = list(zip(*(values.tolist() for values in precision_recall(held_out, level)), strict=True))
    return Level(metric, result.metrics.get(metric), intervals.get(metric), decided, curve)


def plots(result: Result) -> dict[str, str]:
    """The plot of regression or of survival, by its name, as the address of an image."""
    if result.target.plot is None:
        return {}
    addresses = {}
    for name, figure in plots_of(result).items():
        png = io.BytesIO()
        figure.savefig(png, format="png", dpi=110, metadata={"Software": None})
        addresses[name] = data_address(png.getvalue(), "png")
    return addresses


def number(value: float) -> str:
    """With three significant digits, or as a whole number if it has more than those."""
    return f"{value:,.0f}" if 100 <= abs(value) < 1e12 else f"{value:.3g}"


def percent(share: float) -> str:
    """Such as "87%". It has more digits wherever fewer would make it 0% or 100%."""
    if np.isnan(share):
        return "-"
    gap = min(share, 1 - share)
    digits = 0 if gap == 0 or gap >= 0.01 else int(-np.log10(100 * gap)) + 1
    return f"{share:.{digits}%}"


def count_of(count: float, noun: str) -> str:
    """Such as "1 bag" or "1,200 bags"."""
    return f"{count:,.0f} {noun}{'' if round(count) == 1 else 's'}"
