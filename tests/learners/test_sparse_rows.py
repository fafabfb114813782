import pickle
import tracemalloc

import numpy as np
import pytest
import scipy.sparse
from sklearn.feature_extraction.text import TfidfTransformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

import milgpu
from milgpu.core import bags as bags_module
from milgpu.core.bags import Bags, SparseBags
from milgpu.core.sparse import SparseMatrix
from milgpu.core.targets.survival import survival_labels
from milgpu.core.ties import copies
from milgpu.learners import ABMIL, MILR, SIL, Auto, BlumKalai, BoostedTrees, SILForest, SILLogistic
from milgpu.preprocessing.drift import bag_digests
from milgpu.runtime import limits
from milgpu.runtime.errors import DataWarning, InputError

SIZE = 5


def sentences(count=120, width=300, seed=0):
    """Rows of 6 words. In every other bag, one row has two of the first five words, which no other row has."""
    rng = np.random.default_rng(seed)
    n_rows = count * SIZE
    truth = (np.arange(n_rows) % (2 * SIZE) == SIZE + 1).astype(int)
    words = rng.integers(5, width, (n_rows, 6))
    words[truth == 1, :2] = rng.integers(0, 5, (truth.sum(), 2))
    entries = rng.uniform(0.2, 0.6, words.size), (np.arange(n_rows).repeat(6), words.ravel())
    return scipy.sparse.coo_array(entries, (n_rows, width)), np.arange(n_rows) // SIZE, np.arange(count) % 2, truth


X, IDS, Y, TRUTH = sentences()
DENSE = Bags.from_rows(X.toarray(), IDS)


@pytest.fixture(autouse=True)
def small_matrices_stay_sparse(monkeypatch):
    monkeypatch.setattr(bags_module, "MOST_DENSE", 0)


@pytest.fixture
def never_dense(monkeypatch):
    monkeypatch.setattr(SparseBags, "x", property(lambda _: pytest.fail("the rows were made dense")))


@pytest.mark.parametrize("kind", ["coo_array", "csr_matrix", "csc_array", "lil_matrix", "dok_array"])
def test_every_way_in_gives_the_dense_bags_and_leaves_the_matrix_alone(kind):
    x = getattr(scipy.sparse, kind)(X)
    rows = X.tocsr()
    order = np.random.default_rng(0).permutation(len(IDS))
    ways = [Bags.from_rows(x, IDS), Bags(x, DENSE.sizes), Bags.from_list([rows[bag == IDS] for bag in range(120)])]
    for bags in [*ways, pickle.loads(pickle.dumps(ways[0]))]:
        assert isinstance(bags[3:9], SparseBags)
        np.testing.assert_allclose(bags[[7, 2]].x, DENSE[[7, 2]].x)
        np.testing.assert_allclose(bags[-1], DENSE[-1])
        np.testing.assert_allclose(bags.singletons()[11], DENSE.x[11:12])
    shuffled = Bags.from_rows(rows[order], IDS[order])
    np.testing.assert_allclose(shuffled.x, Bags.from_rows(X.toarray()[order], IDS[order]).x)
    assert x.nnz == getattr(scipy.sparse, kind)(X).nnz


def test_bad_values_are_named():
    x = X.tolil()
    x[12, 40] = np.nan
    with pytest.raises(InputError, match="bag 2 has NaN in instance 2, feature 40"):
        Bags.from_rows(x, IDS)
    with pytest.raises(InputError, match="real numbers"):
        Bags.from_rows(X * 1j, IDS)
    with pytest.raises(InputError, match="bag 1 is empty"):
        Bags.from_list([X.tocsr()[:2], X.tocsr()[:0]])


def test_moments_hashes_and_copies_are_those_of_the_dense_rows():
    bags = Bags.from_rows(X, IDS)
    np.testing.assert_allclose(SparseMatrix(X).moments(), [X.toarray().mean(0), X.toarray().var(0)], atol=1e-14)
    np.testing.assert_array_equal(bag_digests(bags), bag_digests(DENSE))
    np.testing.assert_array_equal(copies([bags, DENSE[[5]], bags[[9]]]), [*range(120), 5, 9])


@pytest.mark.usefixtures("never_dense")
def test_the_logistic_fit_is_scikit_learns():
    theirs = LogisticRegression(C=3.0, tol=1e-10, max_iter=1000).fit(X, Y[IDS])
    ours = SILLogistic(3.0, scale=None, tol=1e-9, threshold=None).fit(Bags.from_rows(X, IDS), Y)
    np.testing.assert_allclose(ours.coef_, theirs.coef_[0], atol=1e-4)


@pytest.mark.usefixtures("never_dense")
@pytest.mark.parametrize("scale", ["auto", "standard", None])
@pytest.mark.parametrize("target", ["classes", "three", "regression", "survival"])
def test_sparse_and_dense_rows_give_one_linear_model(target, scale):
    """Beside the words stand a covariate, and an amount with a heavy tail."""
    rng = np.random.default_rng(0)
    x = scipy.sparse.hstack([X, np.exp(rng.normal(0, 1.5, (len(IDS), 1)))])
    age = rng.normal(size=120)
    y = {
        "classes": Y,
        "three": Y + (np.arange(120) % 4 == 0) * 2,
        "regression": Y + age,
        "survival": survival_labels(np.ones(120, bool), rng.exponential(np.exp(-Y))),
    }[target]
    sparse, dense = (Bags.from_rows(own, IDS).with_covariates(age) for own in (x, x.toarray()))
    learner = SILLogistic(0.05, scale=scale, tol=1e-9, target=target.replace("three", "classes"))
    from_sparse, from_dense = (learner.with_params({}).fit(bags, y) for bags in (sparse, dense))
    expected = from_dense.instance_scores(dense)
    for bags in (sparse, dense):
        np.testing.assert_allclose(from_sparse.instance_scores(bags), expected, atol=1e-4)


@pytest.mark.usefixtures("never_dense")
@pytest.mark.parametrize("learner", [MILR(), BlumKalai(), BoostedTrees(), SILForest(trees=30), Auto()], ids=str)
def test_a_large_vocabulary_stays_sparse_from_the_folds_to_the_file(learner, tmp_path):
    x, ids, y, truth = sentences(300, 3000)
    data = milgpu.Dataset(Bags.from_rows(x, ids), y, instance_labels=truth)
    result = milgpu.cross_validate(learner, data, 2, keep_models=True)
    assert result.metrics["instance_auc"] > 0.95
    model = result.folds[0].model
    milgpu.save(model, tmp_path / "model")
    loaded = milgpu.load(tmp_path / "model")
    np.testing.assert_array_equal(loaded.instance_scores(data.bags), model.instance_scores(data.bags))
    np.testing.assert_allclose(loaded.decision_function([x.toarray()[:SIZE]]), model.decision_function(data.bags[:1]))
    with pytest.warns(DataWarning, match="has seen 150 of these 300"):
        milgpu.evaluate(loaded, data)


@pytest.mark.parametrize("learner", [SIL(), ABMIL(epochs=2, hidden=(8,))], ids=str)
def test_another_learner_makes_them_dense_or_refuses_by_name(learner, monkeypatch):
    bags = Bags.from_rows(X, IDS)
    expected = learner.fit(DENSE, Y).instance_scores(DENSE)
    np.testing.assert_allclose(learner.fit(bags, Y).instance_scores(bags), expected, atol=1e-6)
    monkeypatch.setattr(limits, "most_bytes", lambda: 10**6)
    with pytest.raises(InputError, match=f"^{type(learner).__name__} does not take sparse rows.*boosted_trees"):
        learner.fit(bags, Y)


def test_the_memory_grows_with_the_values_that_are_there():
    x, ids, y, truth = sentences(2000, 50_000)
    tracemalloc.start()
    try:
        scores = MILR().fit(Bags.from_rows(x, ids), y).instance_scores(Bags.from_rows(x, ids))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50e6  # of the 4 GB that they would take
    assert roc_auc_score(truth, scores) > 0.99


@pytest.mark.usefixtures("never_dense")
def test_a_transformer_keeps_them_sparse_and_shuffling_a_vocabulary_is_refused():
    x, ids, y, _ = sentences(60, 6000)
    bags = milgpu.InstanceTransformer(TfidfTransformer()).fit_transform(Bags.from_rows(x, ids)).to("cpu")
    np.testing.assert_allclose(bags.matrix.csr.toarray(), TfidfTransformer().fit_transform(x).toarray())
    with pytest.raises(InputError, match="at most 5,000; read coef_"):
        milgpu.feature_importance(MILR().fit(bags[:30], y[:30]), milgpu.Dataset(bags[30:], y[30:]))
