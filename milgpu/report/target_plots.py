"""The picture of a run's predictions, for the targets that have one."""

import numpy as np
from matplotlib.figure import Figure

from milgpu.core.survival import kaplan_meier
from milgpu.evaluation.results import Result
from milgpu.evaluation.risk_groups import risk_groups
from milgpu.report.probability_plots import reliability_plot

RISKS = (("low risk", False, "tab:blue"), ("high risk", True, "tab:red"))


def plots_of(result: Result) -> dict[str, Figure]:
    """A result's plots, by the names of their files without the suffix."""
    if "bag_log_loss" in result.metrics:
        return {"reliability": reliability_plot(result)}
    name = result.target.plot
    return {name: _PLOTS[name](result)} if name and result.metrics else {}


def kaplan_meier_plot(result: Result) -> Figure:
    """The survival of the held-out `risk_groups`, with the log-rank test and the numbers at risk."""
    groups = risk_groups(result)
    figure = Figure((6.4, 5.2), layout="constrained")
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


def true_and_predicted_plot(result: Result) -> Figure:
    """Each held-out bag's prediction over its label, for the first repeat."""
    folds = result.folds[: len(result.folds) // result.repeats]
    labels = np.concatenate([fold.truth["bag"] for fold in folds])
    predictions = np.concatenate([fold.scores["bag"] for fold in folds])
    figure = Figure((5.2, 5.2), layout="constrained")
    axes = figure.subplots()
    axes.scatter(labels, predictions, 14, alpha=float(np.clip(30 / len(labels) ** 0.5, 0.1, 0.7)), linewidths=0)
    ends = (min(labels.min(), predictions.min()), max(labels.max(), predictions.max()))
    axes.plot(ends, ends, color="grey", linewidth=1, zorder=0)
    r2 = result.metrics.get("bag_r2", np.nan)
    axes.set(xlabel="label", ylabel="prediction", aspect="equal")
    axes.set_title(f"$R^2$ {r2:.3f}, RMSE {result.metrics['bag_rmse']:.3g}", size="medium")
    return figure


_PLOTS = {"kaplan_meier": kaplan_meier_plot, "true_and_predicted": true_and_predicted_plot}
