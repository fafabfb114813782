"""Section 4 of Vanwinckelen et al.: does the better bag classifier also classify instances better?"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.rules import one_of
from milgpu.core.splits import hold_out
from milgpu.data.public.catalogue import fetch
from milgpu.data.public.uci import CONFIGURATIONS
from milgpu.evaluation.agreement import global_ranking, higher_given, spearman
from milgpu.evaluation.validation import evaluate, fit_on
from milgpu.learners import BagClassifier
from milgpu.report.figures import save_figure
from milgpu.report.rank_plots import bag_against_instance
from milgpu.report.run_files import as_text, write_csv
from milgpu.runtime.errors import InputError, listed
from milgpu.studies.cells import Cell, run_cells
from milgpu.studies.write_up import grid, table, write_up

PAPER = {"mean_rho": 0.60, "global_rho": 0.465, "instance_given_bag": 0.69, "bag_given_instance": 0.72}
TITLES = {
    "mean_rho": "Spearman's rho, mean over the sets",
    "global_rho": "rho of the global rankings",
    "instance_given_bag": "Pr(higher on instances, given higher on bags)",
    "bag_given_instance": "Pr(higher on bags, given higher on instances)",
}


def run(
    folder: Path,
    learners: Mapping[str, BagClassifier],
    datasets: Mapping[str, Dataset],
    tables: Sequence[str],
    source: str,
    most_train: int,
    most_test: int,
    test_share: float,
    seed: int = 0,
    n_jobs: int = -1,
) -> dict[str, Any]:
    """Each learner is fitted once to each set's training bags, and scored on its test bags at both levels.

    The sets are the paper's configurations of `tables`, cut to `most_train` and `most_test` instances, and
    `datasets`. `source` "uci" builds the former by section 4.1, and "uci_mi" takes the authors' files. Those files
    and `datasets` give `test_share` of their bags to testing.
    """
    one_of("uci", "uci_mi").check("source", source)
    if unknown := [name for name in tables if name not in CONFIGURATIONS]:
        raise InputError(f"there is no table {unknown[0]!r}; choose from {listed(CONFIGURATIONS)}")
    sets = {name: _split(name, data, test_share, seed) for name, data in datasets.items()}
    for name in tables:
        for positives, size in CONFIGURATIONS[name]:
            title, options = f"{name} {positives}/{size}", {"table": name, "positives": positives, "size": size}
            if source == "uci":
                train, test = (fetch("uci", **options, part=part, random_state=seed) for part in ("train", "test"))
            else:
                train, test = _split(title, fetch("uci_mi", **options), test_share, seed)
            sets[title] = _at_most(train, most_train // size, seed), _at_most(test, most_test // size, seed)
    if not sets or len(learners) < 2:
        raise InputError("the study needs a data set and two learners")
    cells = [Cell(row, name, _scored, (learner, *sets[row])) for row in sets for name, learner in learners.items()]
    outcomes = run_cells(folder, cells, n_jobs)
    (rows, names, bag), (_, _, instance) = (grid(outcomes, f"{level}_accuracy") for level in ("bag", "instance"))

    each = np.array(
        [[spearman(i, b), higher_given(i, b), higher_given(b, i)] for b, i in zip(bag, instance, strict=True)]
    )
    places, means = (global_ranking(bag), global_ranking(instance)), (_mean(bag), _mean(instance))
    rho, *given = _mean(each).tolist()
    ours = dict(zip(PAPER, [rho, spearman(*places), *given], strict=True))
    save_figure(bag_against_instance(names, places, means, "accuracy"), folder / "figure_1.png")
    header = ["set", "train_bags", "test_bags", "rho", "instance_given_bag", "bag_given_instance"]
    by_set = [[row, *map(len, sets[row]), *figures] for row, figures in zip(rows, each.tolist(), strict=True)]
    write_csv(folder / "correlations.csv", header, ([as_text(name), *rest] for name, *rest in by_set))
    ranking = [
        [names[k], f"{places[0][k]:g}", means[0][k], f"{places[1][k]:g}", means[1][k]] for k in places[0].argsort()
    ]
    parts = [
        "# Bag accuracy against instance accuracy",
        f"{len(names)} learners on {len(rows)} sets. The paper has 18 on 27.",
        table(["", "here", "the paper"], [[TITLES[name], ours[name], PAPER[name]] for name in PAPER]),
        "## The global ranking",
        "![Figure 1](figure_1.png)",
        table(["learner", "place on bags", "mean accuracy", "place on instances", "mean accuracy"], ranking),
        "## Each set: the correlation, and both halves of Table 1",
        table([*header[:4], TITLES["instance_given_bag"], TITLES["bag_given_instance"]], by_set),
    ]
    return write_up(folder, ("set", "learner"), outcomes, ours | {"paper": PAPER}, parts)


def _scored(learner: BagClassifier, train: Dataset, test: Dataset) -> dict[str, float]:
    return evaluate(fit_on(learner, train), test).metrics


def _split(name: str, data: Dataset, share: float, seed: int) -> tuple[Dataset, Dataset]:
    if data.labels is None or data.instance_labels is None:
        raise InputError(f"{name} needs bag labels and instance labels, since this study measures both levels")
    test = hold_out(data.labels, share, data.groups, np.random.default_rng(seed))
    if not test.any():
        raise InputError(f"test_share={share} leaves {name} no test bag")
    return data[~test], data[test]


def _at_most(data: Dataset, count: int, seed: int) -> Dataset:
    """Half of `count` bags from each class, or all that it has."""
    order = np.random.default_rng(seed).permutation(len(data))
    assert data.labels is not None
    return data[np.sort(np.concatenate([order[data.labels[order] == label][: count // 2] for label in (0, 1)]))]


def _mean(values: np.ndarray) -> np.ndarray:
    """Down each column, of the values that there are."""
    return np.ma.masked_invalid(values).mean(0).filled(np.nan)
