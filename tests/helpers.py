import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import milgpu
from milgpu.core.targets.survival import survival_labels
from milgpu.learners import C45, SIL, DeepLearner, SILWrapper

# Those that take any bags. One that needs positions scores an instance in its place, and has tests of its own.
LEARNERS = {name: kind for name, kind in milgpu.learners.LEARNERS.items() if not kind.capabilities.coords}
DEEP = [name for name, kind in LEARNERS.items() if issubclass(kind, DeepLearner)]
# In float64 a network meets the same tolerances as every other learner.
SMALL = {"hidden": (16,), "dropout": 0.0, "epochs": 10, "batch_size": 16, "lr": 0.02, "precision": "float64"}
SMALL |= {"validation": 0.15}


def planted(count=30, features=3, seed=0, shift=3.0, largest=6, spread=1.0):
    """Bags of 2 to `largest` Gaussian instances. Every second bag has one or two that are shifted."""
    rng = np.random.default_rng(seed)
    bags, truth = [], []
    for number in range(count):
        size = rng.integers(2, largest + 1)
        truth.append(rng.permutation(np.arange(size) < number % 2 * (1 + size // 4)))
        bags.append(rng.normal(size=(size, features)))
        bags[-1][truth[-1]] *= spread
        bags[-1][truth[-1], :2] += shift
    return milgpu.Dataset(bags, np.arange(count) % 2, instance_labels=np.concatenate(truth).astype(int))


def needles(count, positives, size, features=10, seed=0):
    """Gaussian bags of one size. In each positive one, one instance is shifted by 4 in five features."""
    rng = np.random.default_rng(seed)
    x = rng.standard_normal((count, size, features), dtype=np.float32)
    truth = np.zeros((count, size), int)
    truth[rng.permutation(count)[:positives], rng.integers(size, size=positives)] = 1
    x[truth == 1, :5] += 4
    return milgpu.Dataset(list(x), truth.max(1), instance_labels=truth.ravel())


def with_target(target, count=60, seed=0, largest=4):
    """Bags whose label, of any kind, comes from their one unusual instance. `instance_ids` marks that one with 1.

    Its first feature is shifted by an amount, which gives the number and the risk. For classes and for several labels,
    the feature of each class or label that the bag has is shifted by 4.
    """
    rng = np.random.default_rng(seed)
    amounts = rng.uniform(1, 5, count)
    classes = np.arange(count) % 3
    has = rng.random((count, 3)) < 0.4
    times = np.ceil(1000 * np.exp(rng.normal(-1.5 * amounts, 0.3)))
    shifts, labels = {
        "classes": (4.0 * np.eye(3)[classes], np.array(["a", "b", "c"])[classes]),
        "multilabel": (4.0 * has, np.where((rng.random(has.shape) < 0.1) & [True, True, False], np.nan, has)),
        "regression": (amounts[:, None] * [1, 0, 0], 100 + 10 * amounts),
        "survival": (amounts[:, None] * [1, 0, 0], survival_labels(rng.random(count) < 0.7, times)),
    }[target]
    bags = [0.3 * rng.normal(size=(size, 3)) for size in rng.integers(min(2, largest), largest + 1, count)]
    marks = [rng.permutation(np.arange(len(bag)) == 0) for bag in bags]
    for bag, mark, shift in zip(bags, marks, shifts, strict=True):
        bag[mark] += shift
    return milgpu.Dataset(bags, labels, target=target, instance_ids=np.concatenate(marks).astype(int))


def arrays(data):
    return [bag.numpy() for bag in data.bags]


def make(name, threshold=None, **parameters):
    """Any learner, or a search, by name, and without cuts unless asked. `parameters` go to the innermost learner."""
    learner = _with_cuts(name, parameters)
    return learner if threshold == "auto" else learner.without_cuts()


def _with_cuts(name, parameters):
    if name == "BagSearchCV":
        return milgpu.BagSearchCV(SIL(**parameters), [{"C": 0.5}, {"C": 2.0}], cv=2)
    if name in ("Thresholded", "Calibrated"):
        return LEARNERS[name](SIL(**parameters), cv=2)
    if name == "MIEnsemble":
        return LEARNERS[name](SIL(**parameters), members=3)
    if name == "Auto":
        parameters = {"effort": "quick", "cv": 2} | parameters
    if name.endswith("Forest"):
        parameters = {"trees": 20} | parameters
    if name == "SILWrapper":
        from sklearn.ensemble import ExtraTreesClassifier

        return SILWrapper(**{"estimator": ExtraTreesClassifier(8, min_samples_leaf=3)} | parameters)
    if name == "MIWrapper":
        parameters = {"estimator": C45(min_weight=10.0)} | parameters
    if name in DEEP:
        parameters = SMALL | parameters
    return LEARNERS[name](**parameters)


UNWEIGHTED = ["APR", "CitationKNN", "MINND", "OneSided"]  # these have no meaning for bag weights
NAMES = [*LEARNERS, "BagSearchCV"]
# For tests of inherited code: a dense learner that batches, one that does not, a network, and those that hold others.
ONE_OF_EACH_BASE = ["SIL", "CitationKNN", "ABMIL", "BagSearchCV", "Thresholded", "Calibrated", "MIEnsemble", "Auto"]
# One learner for each way of fitting. What they share with the others is tested on those in the slow suite.
QUICK = ("SIL", "MISVMBag", "MILR", "MITI", "CitationKNN", "SummaryForest", "SILWrapper", "ABMIL", "BagSearchCV")


def each(cases, quick=QUICK):
    """A test's cases, of which all but the `quick` ones are slow. A case of several arguments goes by its first."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [pytest.param(*row, marks=() if row[0] in quick else pytest.mark.slow) for row in rows]


def auc_within_folds(is_positive, scores, folds):
    """The mean of the folds' AUCs, where one of P positives and N negatives weighs P N / (P + N)."""
    parts = [folds == fold for fold in set(folds) if is_positive[folds == fold].nunique() == 2]
    weights = [part.sum() * is_positive[part].var(ddof=0) for part in parts]
    return np.average([roc_auc_score(is_positive[part], scores[part]) for part in parts], weights=weights)


def weka(reference, name, learner):
    """A fixed set's training and test bags, and Weka's predictions on the latter at each level."""
    train, test = (milgpu.read(reference / f"{name}.{part}.csv.gz", dtype="float64") for part in ("train", "test"))
    rows = pd.read_csv(reference / "predictions.csv.gz").query("dataset == @name and learner == @learner")
    return train, test, {level: part.sort_values("index") for level, part in rows.groupby("level")}
