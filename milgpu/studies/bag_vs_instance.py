"""Section 4 of Vanwinckelen et al.: does the better bag classifier also classify instances better?"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.rules import one_of
from milgpu.core.splits import hold_out
from milgpu.data.public.catalogue import CONFIGURATIONS, fetch
from milgpu.evaluation.agreement import global_ranking, higher_given, spearman
from milgpu.evaluation.validation import evaluate, fit_on
from milgpu.learners import BagClassifier
from milgpu.report.plots import save_figure
from milgpu.report.rank_plots import bag_against_instance
from milgpu.report.run_files import as_text, write_csv
from milgpu.runtime.errors import InputError, listed
from milgpu.studies.cells import Cell, CellOutcome, grid, paper_form, run_cells, table, write_up

PAPER = {"mean_rho": 0.60, "global_rho": 0.465, "instance_given_bag": 0.69, "bag_given_instance": 0.72}
TITLES = {
    "mean_rho": "Spearman's rho, mean over the sets",
    "global_rho": "rho of the global rankings",
    "instance_given_bag": "Pr(higher on instances, given higher on bags)",
    "bag_given_instance": "Pr(higher on bags, given higher on instances)",
}
_Split = tuple[Dataset, Dataset]  # the training bags and the test bags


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
    """Fit each learner once to each set's training bags, and score it on the test bags at both levels.

    Parameters
    ----------
    folder : Path
        Receives the cells, the report, `correlations.csv` and the paper's Figure 1.
    learners : mapping of str to BagClassifier
        Two or more, by name. Each runs in its `paper_form`.
    datasets : mapping of str to Dataset
        Sets of your own, by name. They need bag labels and instance labels.
    tables : sequence of str
        The names of UCI tables. Each gives a set for each of the paper's configurations.
    source : {"uci", "uci_mi"}
        "uci" builds the tables' sets as in section 4.1, and "uci_mi" takes the authors' files.
    most_train, most_test : int
        The tables' sets are cut to this many training and test instances.
    test_share : float
        The share of the bags that is held out from `datasets` and from the authors' files.
    seed : int, default=0
    n_jobs : int, default=-1
        The number of processes; -1 is one for each core.

    Returns
    -------
    dict
        The content of `summary.json`: this run's value for each key of `PAPER`, and the paper's under "paper".
    """
    one_of("uci", "uci_mi").check("source", source)
    for name in tables:
        if name not in CONFIGURATIONS:
            raise InputError(f"there is no table {name!r}; choose from {listed(CONFIGURATIONS)}")
    splits = {name: _split(name, data, test_share, seed) for name, data in datasets.items()}
    for name in tables:
        splits |= _table_splits(name, source, most_train, most_test, test_share, seed)
    if not splits or len(learners) < 2:
        raise InputError("the study needs a data set and two learners")

    cells = []
    for set_name, (train, test) in splits.items():
        for learner_name, learner in learners.items():
            cells.append(Cell(set_name, learner_name, _test_metrics, (paper_form(learner), train, test)))
    outcomes = run_cells(folder, cells, n_jobs)
    return _report(folder, outcomes, splits)


def _table_splits(
    name: str, source: str, most_train: int, most_test: int, test_share: float, seed: int
) -> dict[str, _Split]:
    """The sets of one UCI table, under names such as "spam 2/10"."""
    splits = {}
    for positives, size in CONFIGURATIONS[name]:
        title = f"{name} {positives}/{size}"
        options = {"table": name, "positives": positives, "size": size}
        if source == "uci":
            train = fetch("uci", **options, part="train", random_state=seed)
            test = fetch("uci", **options, part="test", random_state=seed)
        else:
            train, test = _split(title, fetch("uci_mi", **options), test_share, seed)
        train = _balanced_subset(train, most_train // size, seed)
        test = _balanced_subset(test, most_test // size, seed)
        splits[title] = (train, test)
    return splits


def _split(name: str, data: Dataset, test_share: float, seed: int) -> _Split:
    if data.labels is None or data.instance_labels is None:
        raise InputError(f"{name} needs bag labels and instance labels, since this study measures both levels")
    is_test = hold_out(data.labels, test_share, data.groups, np.random.default_rng(seed))
    if not is_test.any():
        raise InputError(f"test_share={test_share} leaves {name} no test bag")
    return data[~is_test], data[is_test]


def _balanced_subset(data: Dataset, n_bags: int, seed: int) -> Dataset:
    """Half of `n_bags` random bags from each class, or all that the class has."""
    assert data.labels is not None
    shuffled = np.random.default_rng(seed).permutation(len(data))
    chosen = [shuffled[data.labels[shuffled] == label][: n_bags // 2] for label in (0, 1)]
    return data[np.sort(np.concatenate(chosen))]


def _test_metrics(learner: BagClassifier, train: Dataset, test: Dataset) -> dict[str, float]:
    return evaluate(fit_on(learner, train), test).metrics


def _report(folder: Path, outcomes: Sequence[CellOutcome], splits: Mapping[str, _Split]) -> dict[str, Any]:
    set_names, learner_names, bag_accuracy = grid(outcomes, "bag_accuracy")  # (sets, learners)
    _, _, instance_accuracy = grid(outcomes, "instance_accuracy")

    ranks = (global_ranking(bag_accuracy), global_ranking(instance_accuracy))
    means = (_column_means(bag_accuracy), _column_means(instance_accuracy))
    save_figure(bag_against_instance(learner_names, ranks, means, "accuracy"), folder / "figure_1.png")

    agreements = _agreements(bag_accuracy, instance_accuracy)
    set_rows: list[list[Any]] = []
    for name, agreement in zip(set_names, agreements.tolist(), strict=True):
        train, test = splits[name]
        set_rows.append([name, len(train), len(test), *agreement])
    header = ["set", "train_bags", "test_bags", "rho"]
    cells = ([as_text(name), *values] for name, *values in set_rows)
    write_csv(folder / "correlations.csv", [*header, "instance_given_bag", "bag_given_instance"], cells)

    mean_rho, instance_given_bag, bag_given_instance = _column_means(agreements).tolist()
    found = {
        "mean_rho": mean_rho,
        "global_rho": spearman(*ranks),
        "instance_given_bag": instance_given_bag,
        "bag_given_instance": bag_given_instance,
    }
    parts = [
        "# Bag accuracy against instance accuracy",
        f"{len(learner_names)} learners on {len(set_names)} sets. The paper has 18 on 27.",
        table(["", "here", "the paper"], [[TITLES[name], found[name], PAPER[name]] for name in PAPER]),
        "## The global ranking",
        "![Figure 1](figure_1.png)",
        _ranking_table(learner_names, ranks, means),
        "## Each set: the correlation, and both halves of Table 1",
        table([*header, TITLES["instance_given_bag"], TITLES["bag_given_instance"]], set_rows),
    ]
    return write_up(folder, ("set", "learner"), outcomes, found | {"paper": PAPER}, parts)


def _agreements(bag_accuracy: np.ndarray, instance_accuracy: np.ndarray) -> np.ndarray:
    """For each set, Spearman's rho and the two conditional probabilities of Table 1, of shape (sets, 3)."""
    rows = []
    for on_bags, on_instances in zip(bag_accuracy, instance_accuracy, strict=True):
        rho = spearman(on_instances, on_bags)
        instance_given_bag = higher_given(on_instances, on_bags)
        bag_given_instance = higher_given(on_bags, on_instances)
        rows.append([rho, instance_given_bag, bag_given_instance])
    return np.array(rows)


def _ranking_table(
    learner_names: Sequence[str], ranks: tuple[np.ndarray, np.ndarray], means: tuple[np.ndarray, np.ndarray]
) -> str:
    """Each learner's global rank and mean accuracy, on bags and on instances. The best on bags comes first."""
    bag_ranks, instance_ranks = ranks
    bag_means, instance_means = means
    rows = [
        [learner_names[k], f"{bag_ranks[k]:g}", bag_means[k], f"{instance_ranks[k]:g}", instance_means[k]]
        for k in bag_ranks.argsort()
    ]
    return table(["learner", "rank on bags", "mean accuracy", "rank on instances", "mean accuracy"], rows)


def _column_means(values: np.ndarray) -> np.ndarray:
    """The mean of each column's finite values, or NaN if it has none."""
    return np.ma.masked_invalid(values).mean(0).filled(np.nan)
