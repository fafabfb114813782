"""Pictures of rankings: the critical-difference diagram, and bags against instances."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from milgpu.evaluation.ranking import Ranks
from milgpu.report.figures import literal


def critical_difference_diagram(names: Sequence[str], ranks: Ranks, title: str = "") -> Figure:
    """Demšar's: average ranks on a line, and a bar under each set of learners that cannot be told apart."""
    count, order, groups = len(names), np.argsort(ranks.average, kind="stable"), ranks.groups()
    left, first = (count + 1) // 2, 0.8 + 0.4 * len(groups)
    figure = Figure((8, 1.3 + 0.28 * (first + left)), layout="constrained")
    axes, margin = figure.subplots(), 0.05 * count
    for place, learner in enumerate(order):
        rank, on_left = ranks.average[learner], place < left
        depth, end = first + (place if on_left else count - 1 - place), 1 - margin if on_left else count + margin
        axes.plot([rank, rank, end], [0, depth, depth], "k", linewidth=0.8)
        text = literal(f" {names[learner]} ({rank:.2f}) ")
        axes.text(end, depth, text, ha="right" if on_left else "left", va="center")
    for place, group in enumerate(groups):
        span = ranks.average[group[[0, -1]]] + np.array([-0.01, 0.01]) * count
        axes.plot(span, [0.45 + 0.4 * place] * 2, "C3", linewidth=3.5, solid_capstyle="round")
    axes.set(xlim=(1 - margin, count + margin), ylim=(first + left - 0.5, 0), xticks=range(1, count + 1), yticks=[])
    axes.xaxis.tick_top()
    axes.spines[["left", "right", "bottom"]].set_visible(False)
    facts = f"Friedman p = {ranks.p_value:.2g}; critical difference {ranks.critical_difference:.2f}"
    figure.suptitle(literal(f"{title}: average rank\n{facts} at alpha = {ranks.alpha:g}"), fontsize="medium")
    return figure


def bag_against_instance(
    names: Sequence[str], places: tuple[np.ndarray, np.ndarray], means: tuple[np.ndarray, np.ndarray], measure: str
) -> Figure:
    """Figure 1 of Vanwinckelen et al.: a line joins each learner's place on bags to its place on instances.

    `places` and `means` are those on bags, then those on instances. Tied learners are drawn one below the other.
    """
    figure = Figure((8, 1.0 + 0.27 * max(len(names), 4)), layout="constrained")
    axes, rows = figure.subplots(), [np.argsort(np.argsort(own, kind="stable")) for own in places]
    for learner, name in enumerate(names):
        colour = colormaps["tab10"](rows[0][learner] % 10)
        axes.plot([0, 1], [rows[0][learner], rows[1][learner]], "o-", color=colour, markersize=4)
        for side, align in enumerate(("right", "left")):
            text = literal(f"  {places[side][learner]:g}. {name} ({means[side][learner]:.3f})  ")
            axes.text(side, rows[side][learner], text, ha=align, va="center")
    axes.set(xlim=(-0.02, 1.02), ylim=(len(names) - 0.5, -0.5), yticks=[])
    axes.set_xticks([0, 1], [f"bag {measure}", f"instance {measure}"], fontweight="bold")
    axes.tick_params(top=False, bottom=False, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    return figure
