"""The pictures of a run's predictions, and what all plots share.

They are drawn without pyplot, so they need no display and leave no global state.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from milgpu.core.survival import kaplan_meier
from milgpu.evaluation.out_of_fold import share_estimate
from milgpu.evaluation.results import Result, join_folds
from milgpu.evaluation.risk_groups import risk_groups
from milgpu.runtime.files import replacing

if TYPE_CHECKING:
    from matplotlib.figure import Figure

STYLE: Any = {"pdf.fonttype": 42, "svg.hashsalt": "milgpu"}  # many journals refuse Type 3 fonts
UNDATED = {"png": {"Software": None}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}
RISKS = (("low risk", False, "tab:blue"), ("high risk", True, "tab:red"))
MOST_BINS = 10
FEWEST_IN_BIN = 15


def literal(text: object) -> str:
    """A user's text with its dollar signs escaped, so that matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")


def new_figure(width: float, height: float) -> "Figure":
    """An empty figure of so many inches. Matplotlib is loaded only now, since most runs draw nothing."""
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def save_figure(figure: "Figure", path: Path) -> None:
    """Write a figure as a PDF or SVG file if its suffix says so, and else as a PNG file, whole or not at all."""
    from matplotlib import rc_context

    kind = path.suffix[1:] if path.suffix in (".pdf", ".svg") else "png"
    with replacing(path) as temporary, rc_context(STYLE):
        figure.savefig(temporary, format=kind, dpi=110, metadata=UNDATED[kind])


def plots_of(result: Result) -> dict[str, "Figure"]:
    """A result's plots, by the names of their files without the suffix."""
    if "bag_log_loss" in result.metrics:
        return {"reliability": reliability_plot(result)}
    name = result.target.plot
    drawers = {"kaplan_meier": kaplan_meier_plot, "true_and_predicted": true_and_predicted_plot}
    return {name: drawers[name](result)} if name and result.metrics else {}


def kaplan_meier_plot(result: Result) -> "Figure":
    """The survival of the held-out `risk_groups`, with the log-rank test and the numbers at risk."""
    groups = risk_groups(result)
    figure = new_figure(6.4, 5.2)
    axes, below = figure.subplots(2, sharex=True, height_ratios=(6, 1))
    end = float(groups.time.max()) or 1.0
    axes.set(xlim=(-0.04 * end, 1.04 * end), ylim=(0, 1.03), ylabel="share without the event")
    ticks = [tick for tick in axes.get_xticks() if 0 <= tick <= end]
    for row, (name, is_high, colour) in enumerate(RISKS):
        event = groups.event[groups.is_high == is_high]
        time = groups.time[groups.is_high == is_high]
        times, survival = kaplan_meier(event, time)
        label = f"{name} ({len(time):,}, with {event.sum():,} events)"
        axes.step([0, *times], [1, *survival], where="post", color=colour, label=label)
        axes.plot(time[~event], survival[np.searchsorted(times, time[~event])], "|", color=colour, markersize=5)
        for tick in ticks:
            below.text(tick, row, f"{(time >= tick).sum():,}", color=colour, ha="center", va="center", size="small")
    axes.legend(title="a tick is a censoring", title_fontsize="small", fontsize="small")
    c_index = result.metrics.get(f"{'group' if 'group' in result.levels else 'bag'}_c_index", np.nan)
    axes.set_title(f"c-index {c_index:.3f}, {groups.summary()}", size="medium")
    below.set(ylim=(1.6, -0.6), yticks=[], xlabel="time", ylabel="at risk", frame_on=False)
    return figure


def true_and_predicted_plot(result: Result) -> "Figure":
    """Each held-out bag's prediction over its label, for the first repeat."""
    first = join_folds(result, "bag", 0)
    labels, predictions = first.codes, first.scores["bag"]
    figure = new_figure(5.2, 5.2)
    axes = figure.subplots()
    axes.scatter(labels, predictions, 14, alpha=float(np.clip(30 / len(labels) ** 0.5, 0.1, 0.7)), linewidths=0)
    ends = (min(labels.min(), predictions.min()), max(labels.max(), predictions.max()))
    axes.plot(ends, ends, color="grey", linewidth=1, zorder=0)
    r2 = result.metrics.get("bag_r2", np.nan)
    axes.set(xlabel="label", ylabel="prediction", aspect="equal")
    axes.set_title(f"$R^2$ {r2:.3f}, RMSE {result.metrics['bag_rmse']:.3g}", size="medium")
    return figure


def reliability_plot(result: Result) -> "Figure":
    """The share of positives against their mean probability, in bins of equal size, for the first repeat.

    More classes, or several labels, are pooled, each against the rest.
    """
    target = result.target
    held_out = result.held_out()
    repeat = held_out.repeats("bag")[0]
    assert repeat.probabilities is not None
    is_positive, probabilities = target.against_the_rest(repeat.codes, repeat.probabilities)
    unit_of_cell = np.broadcast_to(held_out.units("bag")[repeat.rows], repeat.probabilities.T.shape).T
    _, unit = target.against_the_rest(repeat.codes, unit_of_cell)
    means, shares, lows, highs = reliability(is_positive, probabilities, unit, held_out.inflation)
    figure = new_figure(5.2, 6.0)
    axes, below = figure.subplots(2, sharex=True, height_ratios=(5, 1))
    axes.plot((0, 1), (0, 1), color="grey", linewidth=1, label="honest probabilities")
    errors = np.maximum([shares - lows, highs - shares], 0)
    axes.errorbar(means, shares, errors, marker="o", capsize=3, label="held-out bags, with 95% intervals")
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), ylabel="share that are positive")
    axes.legend(fontsize="small", loc="upper left")
    metrics = result.metrics
    axes.set_title(f"log loss {metrics['bag_log_loss']:.3f}, Brier score {metrics['bag_brier']:.3f}", size="medium")
    below.hist(probabilities, 20, range=(0, 1), color="grey")
    below.set(xlabel="predicted probability", ylabel="count")
    return figure


def reliability(
    is_positive: np.ndarray, probabilities: np.ndarray, unit: np.ndarray | None = None, inflation: float = 1.0
) -> np.ndarray:
    """Of shape (4, bins): the mean probability, the share of positives, and the ends of that share's interval.

    `unit` is each row's group, and `inflation` is as an `Estimate` has it.
    """
    unit = np.arange(len(probabilities)) if unit is None else unit
    n_bins = int(np.clip(len(probabilities) // FEWEST_IN_BIN, 1, MOST_BINS))
    edges = np.quantile(probabilities, np.arange(1, n_bins) / n_bins)
    bin_of_row = np.searchsorted(edges, probabilities)
    rows = []
    for number in np.unique(bin_of_row):
        own = bin_of_row == number
        share = share_estimate(is_positive[own], unit[own], inflation)
        rows.append((probabilities[own].mean(), share.value, *share.interval()))
    return np.array(rows).T
