"""A difference between learners allows for the luck of their seeds."""

from pathlib import Path

import numpy as np
import pytest

from milgpu.evaluation.out_of_fold import share_estimate
from milgpu.report.comparison.findings import Comparison
from milgpu.report.comparison.runs import FinishedRun

N_BAGS = 300
TRIALS = 200


def run_of(name, seed, difficulty, skill, rng):
    """A simulated run, whose seed moves its skill on all the bags at once, and also decides the close cases."""
    is_right = skill + 0.5 * rng.normal() + 0.5 * rng.logistic(size=N_BAGS) > difficulty
    estimate = share_estimate(is_right, np.arange(N_BAGS), 1.0)
    origin = {"identity": f"{name}{seed}", "method": "one", "is_random": True, "data": "", "milgpu": {}}
    facts = {"command": "predict", "settings": {"seed": seed}, "provenance": origin}
    if name.islower():
        facts |= {"command": "train", "provenance": origin | {"method": name}}
    metrics, intervals = {"bag_accuracy": estimate.value}, {"bag_accuracy": estimate.interval()}
    return FinishedRun(Path(), facts, metrics, "folds", intervals, name, "data", {"bag_accuracy": estimate})


def starred_share(seeds, gain=0.0):
    """Names in lower case are methods of their own. Those in capitals are saved models of one."""
    rng = np.random.default_rng(0)
    stars = []
    for _ in range(TRIALS):
        difficulty = rng.logistic(size=N_BAGS)
        reference = next(iter(seeds))
        runs = [
            run_of(name, seed, difficulty, 1 + gain * (name != reference), rng)
            for name in seeds
            for seed in seeds[name]
        ]
        rows = Comparison(runs, {}, ["accuracy"], 0.1, reference).difference_rows("bag_accuracy")
        stars += [cell.startswith("*") for _, cell in rows[1:]]
    return np.mean(stars)


@pytest.mark.parametrize(
    "seeds",
    [
        {"a": [0, 1], "b": [2, 3]},
        {"a": range(5), "b": range(5, 10)},
        {"a": range(3), "b": range(3)},
        {"a": range(5), "b": [5]},
        {"A": [0], "B": [1], "C": [2], "D": [3]},
    ],
    ids=["two each", "five each", "paired", "five and one", "four rows"],
)
def test_a_method_seldom_differs_from_itself(seeds):
    assert starred_share(seeds) <= 0.07


def test_a_real_gain_is_still_found():
    assert starred_share({"a": range(5), "b": range(5, 10)}, gain=2.0) > 0.9
