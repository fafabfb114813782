"""Trees, rules and boxes: against Weka, against brute force, and their text against their predictions."""

import itertools
import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import milgpu
from milgpu.learners import APR, ID3MI, MIRI, MITI, RIPPERMI, Calibrated, Thresholded
from milgpu.learners.readable import text_of
from milgpu.learners.rules import apr
from milgpu.learners.rules.ripper import Ripper, _precision
from milgpu.learners.rules.rule_set import Condition
from milgpu.learners.trees.mi_trees import Table
from milgpu.runtime.errors import ConstantScoresWarning
from milgpu.solvers import trees
from tests.helpers import planted, with_target

READABLE = [APR, MITI, MIRI, ID3MI, RIPPERMI]


@pytest.mark.parametrize("learner", [MITI, MIRI])
@pytest.mark.slow
def test_wekas_labels_on_nine_sets(learner, reference):
    stored = pd.read_csv(reference / "trees.csv.gz")
    stored = stored[stored.learner == learner.__name__].sort_values("index")
    accuracies = []
    for name, rows in stored.groupby("dataset"):
        train, test = (milgpu.read(reference / f"{name}.{part}.csv.gz", dtype="float64") for part in ("train", "test"))
        model = learner().fit(train.bags, train.labels)
        assert np.mean(model.predict_instances(test.bags) == rows.predicted[rows.level == "instance"]) > 0.9
        theirs = rows.predicted[rows.level == "bag"]
        accuracies.append([model.score(test.bags, test.labels), np.mean(theirs == test.labels)])
    assert abs(np.diff(np.mean(accuracies, 0))[0]) < 0.02


def small_table(seed):
    data = planted(16, seed=seed, shift=1.0)
    weights = np.random.default_rng(seed).uniform(0.5, 2, 16)
    return Table.of(data.bags.with_features(data.bags.x.mul(2).round()), data.labels, weights)


def all_sides(table):
    for feature, column in enumerate(table.columns):
        for value in np.unique(column)[:-1]:
            yield feature, column <= value


def bag_counts(table, rows):
    return np.array([table.weights[[b for b in set(table.bag[rows]) if table.labels[b] == y]].sum() for y in (0, 1)])


@pytest.mark.parametrize("seed", range(8))
def test_the_compiled_searches_find_what_brute_force_does(seed):
    table = small_table(seed)
    weights = table.weights[table.bag]
    positives = weights * table.labels[table.bag]

    def purity(left):
        return max(positives[side].sum() / (weights[side].sum() + 5) for side in (left, ~left))

    def entropy(left):
        counts = np.array([bag_counts(table, side) for side in (left, ~left)])
        return np.average(stats.entropy(counts, axis=1), weights=counts.sum(1))

    def foil(rows):
        (n, p), (n_before, p_before) = bag_counts(table, rows), table.counts(np.arange(16))
        return p and p * np.log(p / (p + n) * (p_before + n_before) / p_before)

    lefts = [left for _, left in all_sides(table)]
    feature, threshold = table.search(trees.purest_split, table.order, 5.0)
    assert purity(table.columns[feature] <= threshold) == pytest.approx(max(map(purity, lefts)))
    feature, threshold = table.search(trees.least_entropy_split, table.order)
    assert entropy(table.columns[feature] <= threshold) == pytest.approx(min(map(entropy, lefts)))
    condition = Condition(*table.search(trees.best_condition, table.order))
    assert foil(condition.holds(table.columns)) == pytest.approx(max(foil(s) for left in lefts for s in (left, ~left)))


def two_boxes(count, seed, noise=0.0):
    """An instance is positive if a > 0.8 and b > 0.7, or if c < 0.05."""
    rng = np.random.default_rng(seed)
    x = rng.random((count, 5, 6))
    truth = ((x[..., 0] > 0.8) & (x[..., 1] > 0.7)) | (x[..., 2] < 0.05)
    return milgpu.Dataset(list(x), truth.any(1) ^ (rng.random(count) < noise), instance_labels=truth.ravel())


@pytest.mark.parametrize("learner", [MITI, MIRI, RIPPERMI])
def test_a_disjunction_is_found(learner):
    data = two_boxes(600, 0)
    assert milgpu.evaluate(learner().fit(data.bags, data.labels), two_boxes(300, 1)).metrics["instance_f1"] > 0.93


def test_id3_retires_the_bags_of_a_positive_leaf():
    x = np.random.default_rng(0).random((300, 5, 4))
    model = ID3MI().fit(list(x), ((x[..., 0] > 0.95) | (x[..., 2] < 0.05)).any(1))
    inner = model.tree_.feature >= 0
    assert dict(zip(model.tree_.feature[inner], model.tree_.value[inner], strict=True)) == pytest.approx(
        {0: 0.95, 2: 0.05}, abs=0.005
    )
    assert inner.sum() == 2


@pytest.mark.parametrize("seed", range(3))
def test_ripper_prunes_away_what_noise_adds(seed):
    data = two_boxes(600, seed, noise=0.1)
    pruned, whole = (RIPPERMI(prune=prune).fit(data.bags, data.labels) for prune in (True, False))
    assert len(pruned.bag_counts_) <= 3 < 10 < len(whole.bag_counts_)
    assert set(pruned.feature_) >= {0, 1, 2}
    new = two_boxes(300, 9)
    assert pruned.score(new.bags, new.labels) > max(0.93, whole.score(new.bags, new.labels))


def test_rippers_steps_each_mend_a_poor_rule():
    data = two_boxes(600, 0)
    ripper = Ripper(Table.of(data.bags, data.y, None), 3, np.random.default_rng(0))
    first, second = (Condition(0, 0.8, True), Condition(1, 0.7, True)), (Condition(2, 0.05, False),)
    assert ripper.pruned((*second, Condition(4, 0.5, True)), np.ones(600, bool), _precision) == second
    assert ripper.reduced([first, (Condition(5, 0.999, True),), second]) == [first, second]
    too_general = [first[:1], second]
    assert ripper.description_length(ripper.optimised(too_general)) < ripper.description_length(too_general) / 3


@pytest.mark.parametrize("seed", range(5))
def test_no_one_change_of_instance_shrinks_the_box(seed):
    bags = np.random.default_rng(seed).normal(size=(6, 3, 4))
    low, high = apr.tight_box(bags.reshape(-1, 4), np.full(6, 3))
    inside = ((bags >= low) & (bags <= high)).all(2)
    assert inside.any(1).all()
    sizes = {choice: np.ptp(bags[range(6), choice], axis=0).sum() for choice in itertools.product(range(3), repeat=6)}

    def is_local_optimum(choice):
        return all(
            sizes[(*choice[:b], i, *choice[b + 1 :])] >= sizes[choice] - 1e-9 for b in range(6) for i in range(3)
        )

    assert any(is_local_optimum(choice) for choice in sizes if inside[range(6), choice].all())


def test_a_widened_side_leaves_out_its_share_of_the_density():
    rows = np.random.default_rng(0).normal(size=(20, 1))
    (low,), (high,) = apr.widened(rows, 0.99, 0.01)
    kernels = stats.norm(rows[:, 0], np.ptp(rows) / np.ptp(stats.norm.interval(0.99)))
    assert (kernels.cdf(low).mean(), kernels.sf(high).mean()) == pytest.approx((0.005, 0.005))


def test_the_box_drops_the_features_that_shut_nothing_out():
    data = planted(100, features=8, spread=1.0)
    x = data.bags.x.clone()
    x[data.instance_labels == 1, :2] = 6 + x[data.instance_labels == 1, :2] / 100
    assert set(APR().fit(data.bags.with_features(x), data.labels).features_) <= {0, 1}


def molecules(seed):
    """In the user's units. A conformer binds if it is about 30 long, and of the kind `ring`."""
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"bag": np.arange(600) // 4, "length": rng.uniform(0, 100, 600).round(2)})
    frame["kind"] = rng.choice(["chain", "ring", "cage"], 600)
    binds = frame.length.between(20, 40) & (frame.kind == "ring")
    return frame.assign(label=binds.groupby(frame.bag).transform("any").map({True: "active", False: "inactive"}))


def meets(frame, condition):
    text = re.sub(r"kind is (not )?(\w+)", lambda m: f"(kind {'!=' if m[1] else '=='} '{m[2]}')", condition)
    return frame.eval(re.sub(r"\[(.*?)\]", r"(1 * \1)", text), engine="python").to_numpy()


def read_off(text, frame):
    """The instances that a reader of the text would call active."""
    lines = text.splitlines()[1:]
    active = np.zeros(len(frame), bool)
    if "reach a leaf" in text:
        path = []
        for line in lines:
            condition, _, verdict = line.replace("|  ", "").partition(": ")
            path[line.count("|") :] = [meets(frame, condition)]
            active |= np.all(path, 0) & verdict.startswith("active")
        return active
    for rule in filter(None, re.split(r"rule \d.*\n", "\n".join(lines))):
        active |= np.all([meets(frame, line.strip()) for line in rule.splitlines()], 0)
    return active


@pytest.mark.parametrize("scale", [None, "standard"])
@pytest.mark.parametrize("learner", READABLE)
def test_the_text_predicts_as_the_model_does(learner, scale, tmp_path):
    data = milgpu.read(molecules(0), dtype="float64")
    milgpu.save(learner(scale=scale).fit(data.bags, data.labels), tmp_path / "model")
    model = milgpu.load(tmp_path / "model")
    new = molecules(1).assign(length=lambda frame: frame.length + 0.001)  # so that none is on a threshold
    predicted = model.predict_instances(milgpu.read(new, like=model).bags) == "active"
    assert 0 < predicted.mean() < 1
    np.testing.assert_array_equal(read_off(model.as_text(), new), predicted)


def test_each_class_has_its_own_text():
    data = with_target("classes")
    text = RIPPERMI().fit(data.bags, data.labels).as_text()
    assert re.findall(r"(?m)^(\w):\n  A bag is (\w) .*\n.*\n    feature (\d) >", text) == list(
        zip("abc", "abc", "012", strict=True)
    )


def test_train_writes_the_text_of_the_model_that_a_search_chose(command):
    molecules(0).to_csv("molecules.csv", index=False)
    search = ("search=random", "search.candidates=2", "search.folds=2", "threshold=none", "cv.folds=2")
    run = command("train", "learner=ripper_mi", "dataset=file", "dataset.path=molecules.csv", *search)
    assert (run / "model.txt").read_text() == milgpu.load(run / "model.safetensors").as_text() + "\n"
    assert "kind is ring" in (run / "model.txt").read_text()


def test_a_class_without_a_rule_is_the_default():
    def drawn(seed):
        x = np.random.default_rng(seed).normal(size=(150, 5, 3))
        x[1::3, 0, 0] += 6
        x[2::3, 0, 1] += 6
        return list(x), np.tile(["well", "mild", "severe"], 50)

    with pytest.warns(ConstantScoresWarning):
        model = RIPPERMI().fit(*drawn(0))
    assert model.score(*drawn(1)) > 0.95


def one_column(positive, negative):
    """Bags of four. A positive one has one of the `positive` values, and all other values are `negative` ones."""
    values = np.resize(np.array(negative, object), (60, 4))
    values[1::2, 0] = np.resize(np.array(positive, object), 30)
    return pd.DataFrame({"bag": np.arange(240) // 4, "x": values.ravel().tolist(), "label": np.arange(240) // 4 % 2})


@pytest.mark.parametrize(
    ("learner", "positive", "negative", "options", "condition"),
    [
        (APR(), [2], [1, 3, 9], {}, "x = 2"),
        (APR(scale="standard"), [0], [-5, 3, 9], {}, "x = 0"),
        (MIRI(), [43045020], [43045000, 43045050, 43045090], {}, "43045010 < x <= 43045035"),
        (APR(scale="robust"), [900, 1000], [*range(9)], {}, "x > "),
        (MIRI(), [None], [1, 2, 8, 9, 1], {"impute": "mean"}, " or missing"),
    ],
)
def test_conditions_can_be_met_and_say_what_the_model_does(learner, positive, negative, options, condition):
    data = milgpu.read(one_column(positive, negative), dtype="float64", **options)
    model = learner.fit(data.bags, data.labels)
    assert model.score(data.bags, data.labels) == 1
    assert condition in model.as_text()


@pytest.mark.parametrize("wrapper", [Calibrated, Thresholded])
def test_the_text_says_when_a_wrapper_has_moved_the_cut(wrapper):
    data = planted()
    model = wrapper(MITI(), cv=2).fit(data.bags, data.labels)
    note, _, rest = text_of(model).partition("\n")
    assert note.startswith(f"{wrapper.__name__} has moved the cut")
    assert rest == model.estimator_.as_text()


@pytest.mark.parametrize("learner", [MITI, MIRI, ID3MI, RIPPERMI])
def test_weights_that_are_shares_count_as_bags(learner):
    data = planted(32)
    weighted = learner().fit(data.bags, data.labels, sample_weight=np.full(32, 1 / 32))
    assert weighted.as_text() == learner().fit(data.bags, data.labels).as_text()
