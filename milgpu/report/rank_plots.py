"""Plots of rankings: the critical-difference diagram, and bags against instances."""

from collections.abc import Sequence

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure
from scipy.stats import rankdata

from milgpu.evaluation.ranking import Ranks
from milgpu.report.plots import literal

TIED_SPACING = 0.65  # between the names of tied learners, in ranks


def critical_difference_diagram(names: Sequence[str], ranks: Ranks, title: str = "") -> Figure:
    """Average ranks on a line, and a bar under each set of learners that cannot be told apart (Demšar, JMLR 2006).

    Parameters
    ----------
    names : sequence of str
        Of the learners, in the order of `ranks.average`.
    ranks : Ranks
    title : str
        What was ranked.

    Returns
    -------
    Figure
    """
    n_learners = len(names)
    groups = ranks.groups()
    n_on_left = (n_learners + 1) // 2  # the better half is named on the left, and the rest on the right
    names_top = 0.8 + 0.4 * len(groups)  # the y axis points down, and the names begin below the bars
    margin = 0.05 * n_learners
    left_edge = 1 - margin
    right_edge = n_learners + margin
    figure = Figure((_width_for(names), 1.3 + 0.28 * (names_top + n_on_left)), layout="constrained")
    axes = figure.subplots()

    for position, learner in enumerate(np.argsort(ranks.average, kind="stable")):
        rank = ranks.average[learner]
        if position < n_on_left:
            x = left_edge
            y = names_top + position
            alignment = "right"
        else:
            x = right_edge
            y = names_top + (n_learners - 1 - position)
            alignment = "left"
        axes.plot([rank, rank, x], [0, y, y], "k", linewidth=0.8)
        axes.text(x, y, literal(f" {names[learner]} ({rank:.2f}) "), ha=alignment, va="center")

    overhang = 0.01 * n_learners
    for position, group in enumerate(groups):
        ends = [ranks.average[group[0]] - overhang, ranks.average[group[-1]] + overhang]
        y = 0.45 + 0.4 * position
        axes.plot(ends, [y, y], "C3", linewidth=3.5, solid_capstyle="round")

    bottom = names_top + n_on_left - 0.5
    axes.set(xlim=(left_edge, right_edge), ylim=(bottom, 0), xticks=range(1, n_learners + 1), yticks=[])
    axes.xaxis.tick_top()
    axes.spines[["left", "right", "bottom"]].set_visible(False)
    tests = f"Friedman p = {ranks.p_value:.2g}; critical difference {ranks.critical_difference:.2f}"
    figure.suptitle(literal(f"{title}: average rank\n{tests} at alpha = {ranks.alpha:g}"), fontsize="medium")
    return figure


def bag_against_instance(
    names: Sequence[str], places: tuple[np.ndarray, np.ndarray], means: tuple[np.ndarray, np.ndarray], measure: str
) -> Figure:
    """A line from each learner's rank on bags to its rank on instances, as in Figure 1 of Vanwinckelen et al.

    Parameters
    ----------
    names : sequence of str
        Of the learners.
    places : pair of ndarray of shape (learners,)
        The ranks on bags and on instances, from 1 for the best. Tied learners meet in one point.
    means : pair of ndarray of shape (learners,)
        The metric's mean on bags and on instances.
    measure : str
        The metric's name without the level, such as "accuracy".

    Returns
    -------
    Figure
    """
    figure = Figure((_width_for(names), 1.0 + 0.27 * max(len(names), 4)), layout="constrained")
    axes = figure.subplots()
    rows = [np.argsort(np.argsort(ranks, kind="stable")) for ranks in places]  # of the names: the ranks, without ties
    heights = [rankdata(ranks) - 1 for ranks in places]
    for learner, name in enumerate(names):
        colour = colormaps["tab10"](rows[0][learner] % 10)
        axes.plot([0, 1], [heights[0][learner], heights[1][learner]], "o-", color=colour, markersize=4)
        for side, alignment in enumerate(("right", "left")):
            text = literal(f"  {places[side][learner]:g}. {name} ({means[side][learner]:.3f})  ")
            height = heights[side][learner]
            axes.text(side, height + TIED_SPACING * (rows[side][learner] - height), text, ha=alignment, va="center")
    axes.set(xlim=(-0.02, 1.02), ylim=(len(names) - 0.5, -0.5), yticks=[])
    axes.set_xticks([0, 1], [f"bag {measure}", f"instance {measure}"], fontweight="bold")
    axes.tick_params(top=False, bottom=False, labeltop=True, labelbottom=False)
    axes.spines[:].set_visible(False)
    return figure


def _width_for(names: Sequence[str]) -> float:
    """In inches, of a figure that has these names on both sides."""
    return max(8, 4.5 + 0.16 * max(map(len, names)))
