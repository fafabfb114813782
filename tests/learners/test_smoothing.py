import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import milgpu
from milgpu.learners import MILR, Smoothed
from milgpu.runtime.errors import InputError
from tests.helpers import with_target


def patches(seed, count=60, side=8):
    """Square grids. In every other one, a patch of 4 by 4 is a little raised."""
    rng = np.random.default_rng(seed)
    grid = np.indices((side, side)).reshape(2, -1).T
    offsets = grid - rng.integers(side - 3, size=(count, 1, 2))
    truth = ((offsets >= 0) & (offsets < 4)).all(2) * (np.arange(count) % 2)[:, None]
    x = rng.normal(size=(count, side**2, 2)) + 1.2 * truth[..., None]
    return milgpu.Dataset(list(x), truth.max(1), instance_labels=truth.ravel(), coords=np.tile(grid, (count, 1)))


DATA, NEW = patches(0), patches(1)


def test_it_takes_ten_steps_toward_the_mean_of_the_cells_that_touch():
    model = Smoothed(MILR(), 0.7).fit(DATA.bags, DATA.y)
    plain = MILR().fit(DATA.bags, DATA.y)
    grid = NEW.coords[:64]
    touch = np.abs(grid[:, None] - grid).max(2) == 1
    scores = expected = plain.instance_scores(NEW.bags).reshape(-1, 64)
    for _ in range(10):
        expected = 0.3 * scores + 0.7 * expected @ touch / touch.sum(0)
    np.testing.assert_allclose(model.instance_scores(NEW.bags) + model.shift_, expected.ravel(), atol=1e-6)
    np.testing.assert_allclose(model.decision_function(NEW.bags), plain.decision_function(NEW.bags))
    np.testing.assert_allclose(model.predict_proba(NEW.bags), plain.predict_proba(NEW.bags))
    assert model.predict_instances(DATA.bags).sum() == pytest.approx(plain.predict_instances(DATA.bags).sum(), abs=1)


def test_auto_smooths_where_neighbours_are_alike_and_only_there():
    plain = MILR().fit(DATA.bags, DATA.y).instance_scores(NEW.bags)
    smoothed = Smoothed(MILR()).fit(DATA.bags, DATA.y).instance_scores(NEW.bags)
    assert roc_auc_score(NEW.instance_labels, smoothed) > roc_auc_score(NEW.instance_labels, plain) + 0.02

    shuffled = np.random.default_rng(0).permuted(np.arange(60 * 64).reshape(60, 64), axis=1).ravel()
    model = Smoothed(MILR()).fit(DATA.bags.with_coords(DATA.coords[shuffled]), DATA.y)
    assert model.amount_ == 0
    np.testing.assert_allclose(model.instance_scores(NEW.bags), plain)


def test_it_wraps_a_search_and_is_stored(tmp_path):
    search = milgpu.BagSearchCV(MILR(), [{"C": 0.1}, {"C": 1.0}], cv=2)
    result = milgpu.cross_validate(Smoothed(search), DATA, 2, keep_models=True)
    fold = result.folds[0]
    assert set(fold.model.best_params_) == {"C"}
    milgpu.save(fold.model, tmp_path / "model.safetensors")
    scores = milgpu.load(tmp_path / "model.safetensors").instance_scores(DATA.bags[fold.test])
    np.testing.assert_allclose(scores, result.to_frame("instance").query("fold == 0").score, atol=1e-6)


@pytest.mark.parametrize("target", ["classes", "multilabel", "regression", "survival"])
def test_it_takes_every_target(target):
    data = with_target(target)
    bags = data.bags.with_coords(np.arange(data.bags.n_instances))
    model = Smoothed(MILR(), 0.5).fit(bags, data.labels)
    plain = MILR().fit(bags, data.labels)
    np.testing.assert_allclose(model.decision_function(bags), plain.decision_function(bags))
    assert model.instance_scores(bags).std(0).max() < plain.instance_scores(bags).std(0).max()


def test_bags_without_positions_are_refused():
    bare = milgpu.Bags.from_list(list(DATA.bags.x.reshape(60, 64, 2)))
    with pytest.raises(InputError, match=r"Smoothed.*coords"):
        Smoothed(MILR()).fit(bare, DATA.y)
    with pytest.raises(InputError, match=r"Smoothed.*coords"):
        Smoothed(MILR(), 0.5).fit(DATA.bags, DATA.y).instance_scores(bare)
