"""Whether probabilities mean what they say."""

import numpy as np
from matplotlib.figure import Figure
from scipy.stats import binomtest

from milgpu.core.targets import Classes, MultiLabel
from milgpu.evaluation.frames import join_folds
from milgpu.evaluation.results import Result

MOST_BINS = 10
FEWEST_IN_BIN = 15


def reliability_plot(result: Result) -> Figure:
    """The share of positives against their mean probability, in bins of equal size, for the first repeat.

    More classes, or several labels, are pooled, each against the rest.
    """
    target = result.target
    assert isinstance(target, Classes | MultiLabel)
    predictions = join_folds(result, "bag", 0)
    is_positive, probabilities = target.against_the_rest(predictions.codes, predictions.scores["probability"])
    means, shares, lows, highs = reliability(is_positive, probabilities)
    figure = Figure((5.2, 6.0), layout="constrained")
    axes, below = figure.subplots(2, sharex=True, height_ratios=(5, 1))
    axes.plot((0, 1), (0, 1), color="grey", linewidth=1, label="honest probabilities")
    errors = np.maximum([shares - lows, highs - shares], 0)
    axes.errorbar(means, shares, errors, marker="o", capsize=3, label="held-out bags, with 95% intervals")
    axes.set(xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), ylabel="share that are positive")
    axes.legend(fontsize="small", loc="upper left")
    metrics = result.metrics
    axes.set_title(f"log loss {metrics['bag_log_loss']:.3f}, Brier score {metrics['bag_brier']:.3f}", size="medium")
    below.hist(probabilities, 20, (0, 1), color="grey")
    below.set(xlabel="predicted probability", ylabel="count")
    return figure


def reliability(is_positive: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
    """Of shape (4, bins): the mean probability, the share of positives, and the ends of its Wilson interval."""
    n_bins = int(np.clip(len(probabilities) // FEWEST_IN_BIN, 1, MOST_BINS))
    edges = np.quantile(probabilities, np.arange(1, n_bins) / n_bins)
    bin_of_row = np.searchsorted(edges, probabilities)
    rows = []
    for number in np.unique(bin_of_row):
        own = bin_of_row == number
        interval = binomtest(int(is_positive[own].sum()), int(own.sum())).proportion_ci(method="wilson")
        rows.append((probabilities[own].mean(), is_positive[own].mean(), *interval))
    return np.array(rows).T
