"""Whether probabilities mean what they say."""

import numpy as np
from matplotlib.figure import Figure

from milgpu.evaluation.intervals import share_estimate
from milgpu.evaluation.results import Result

MOST_BINS = 10
FEWEST_IN_BIN = 15


def reliability_plot(result: Result) -> Figure:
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
    figure = Figure((5.2, 6.0), layout="constrained")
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
