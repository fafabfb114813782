"""The first paper's learners on nine fixed sets, beside the times and predictions stored from Weka 3.6.

These are CPU seconds on one thread, for a fit and both levels of prediction. Weka's were taken on another day, and
one that timed out counts as the 45 s that it had. It needs `MILGPU_REFERENCE`.
"""

import os
import time
import warnings
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

import milgpu
from benchmarks.tools import Row, Settings
from milgpu import learners
from milgpu.studies.cells import paper_form

SETTINGS: dict[str, learners.Learner] = {
    **{f"CitationKNN-{k}": learners.CitationKNN(k) for k in (1, 3, 5, 7)},
    **{f"MINND-{k}": learners.MINND(k) for k in (1, 3, 5, 7)},
    "MIDD": learners.DD(),
    "MDD": learners.MDD(),
    "MIEMDD": learners.EMDD(),
    "TLD": learners.TLD(),
    "TLDSimple": learners.TLDSimple(),
    "MIOptimalBall": learners.OptimalBall(),
    "SimpleMI": learners.SimpleMI(),
    "MIWrapper": learners.MIWrapper(),
    "MIBoost": learners.MIBoost(),
    "MILR": learners.MILR(5e5),
    "MISVM": learners.MISVMInstance(kernel="linear", scale="minmax", max_iter=500),
    "MISMO": learners.MISMO(kernel="linear", scale="minmax", normalize=False),
}


_table = cache(pd.read_csv)
_bags = cache(partial(milgpu.read, dtype="float64"))


def compare(folder: Path, name: str, device: str = "cpu") -> pd.DataFrame:
    """A row for each set: Weka's results, our accuracy and seconds, and how many of its labels we share."""
    theirs = _table(folder / "results.csv").query("learner == @name").set_index("dataset")
    labels = _table(folder / "predictions.csv.gz").query("learner == @name").sort_values(["level", "index"])
    learner = paper_form(SETTINGS[name]).with_params({"device": device})
    rows = {}
    for dataset in [theirs.index[-1], *theirs.index]:  # the first fit loads compiled code
        train, test = (_bags(folder / f"{dataset}.{part}.csv.gz") for part in ("train", "test"))
        assert train.labels is not None
        start = time.process_time()
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):  # as Weka's settings bring about
            bags, instances = learner.fit(train.bags, train.labels).bag_and_instance_scores(test.bags)
        seconds, stored = time.process_time() - start, labels.predicted[labels.dataset == dataset].to_numpy()
        same = (np.concatenate([bags, instances]) > 0) == stored if len(stored) else np.empty(0)
        accuracy = np.mean((bags > 0) == test.labels)
        rows[dataset] = {"accuracy": accuracy, "seconds": seconds, "same": same.sum(), "labels": len(same)}
    return theirs.assign(weka_seconds=theirs.fit_cpu_s + theirs.predict_cpu_s.fillna(0)).join(pd.DataFrame(rows).T)


def run(settings: Settings) -> Iterator[Row]:
    folder = Path(os.environ.get("MILGPU_REFERENCE", "."), "weka")
    if not folder.is_dir():
        yield Row("classical learners", "skipped", 0.0, None, "MILGPU_REFERENCE has no folder weka")
        return
    for name in SETTINGS:
        with threadpool_limits(1):
            sets = compare(folder, name, settings.device)
        done, ours = sets[sets.status == "ok"], sets.seconds.sum()
        note = f"bag accuracy {done.accuracy.mean():.3f}, {sets.same.sum() / sets.labels.sum():.1%} of Weka's labels"
        yield Row(name, f"milgpu, {settings.device}", ours, ours, note)
        ratios = sets.weka_seconds / sets.seconds
        note = f"bag accuracy {done.bag_accuracy.mean():.3f}, least ratio {ratios.min():.1f} ({ratios.idxmin()})"
        note += f", {done.weka_seconds.sum() / done.seconds.sum():.1f} on the {len(done)} finished"
        yield Row(name, "Weka, stored", sets.weka_seconds.sum(), ours, note)
