"""SmMIL, and the neighbours over which it smooths."""

import itertools

import numpy as np
import pytest
import torch

import milgpu
from milgpu import Bags, InputError, nn
from milgpu.core.neighbours import Neighbours
from milgpu.learners import ABMIL, SmMIL
from milgpu.storage.fingerprint import fingerprint
from tests.helpers import SMALL, with_target


def neighbours_of(coords):
    bags = Bags(np.zeros((len(coords), 1)), [len(coords)]).with_coords(coords)
    return Neighbours().means(bags).toarray()


def touching(cells):
    is_near = np.abs(cells[:, None] - cells).max(2) == 1
    is_near |= np.diag(~is_near.any(1))
    return is_near / is_near.sum(1, keepdims=True)


@pytest.mark.parametrize("shape", [(1,), (2,), (3,), (30,), (30, 1), (9, 7), (8, 8, 8)])
def test_on_a_grid_the_neighbours_touch_whatever_the_unit_and_the_order(shape):
    cells = np.random.default_rng(0).permutation(list(itertools.product(*map(range, shape))))
    np.testing.assert_allclose(neighbours_of(224.5 * cells + 1000), touching(cells))


def test_nothing_is_joined_across_a_gap():
    line = np.r_[0:10, 12:20, 50][:, None]
    np.testing.assert_allclose(neighbours_of(line), touching(line))


def test_instances_in_one_place_have_few_neighbours():
    means = neighbours_of(np.r_[np.zeros(200), 1.0][:, None])
    np.testing.assert_allclose(means.sum(1), 1)
    assert (means > 0).sum(1).max() <= 5


@pytest.mark.parametrize("outputs", [1, 3])
def test_the_network_and_its_gradient_are_the_papers(outputs):
    torch.manual_seed(0)
    network = nn.SmMILNetwork(nn.MLPEncoder(3, (6,)), 6, outputs, 4).double()
    network.alpha_logit.data += 0.7
    grids = [
        np.array(list(itertools.product(range(rows), range(columns)))) for rows, columns in [(6, 7), (1, 1), (1, 9)]
    ]
    xs = [torch.randn(len(cells), 3, dtype=torch.float64) for cells in grids]
    bags = Bags.from_list(xs).with_coords(np.concatenate(grids))

    alpha = network.alpha_logit.sigmoid()
    expected = []
    for x, cells in zip(xs, grids, strict=True):
        g = u = network.encoder(x)
        for _ in range(10):
            g = (1 - alpha) * u + alpha * torch.tensor(touching(cells)) @ g
        pooled = network.attention(g).softmax(0) @ g
        expected.append((network.head(pooled[None]), network.head(g), pooled[None]))
    bag, instance, pooled = (torch.cat(parts) for parts in zip(*expected, strict=True))

    found = network.explain(bags)
    torch.testing.assert_close((found.bag, found.instance, network.embed(bags).bag), (bag, instance, pooled))
    gradients = [torch.autograd.grad(own.sin().sum(), list(network.parameters())) for own in (found.bag, bag)]
    torch.testing.assert_close(*gradients)


def runs(count, seed):
    """Lines of 30, where the witnesses are weak and come in a run of 8."""
    rng = np.random.default_rng(seed)
    starts = rng.integers(22, size=(count, 1))
    truth = (np.arange(30) >= starts) & (np.arange(30) < starts + 8) & (np.arange(count) % 2 == 1)[:, None]
    x = rng.normal(size=(count, 30, 3)) + 0.8 * truth[..., None]
    bags = Bags.from_list(list(x)).with_coords(np.tile(np.arange(30.0), count))
    return milgpu.Dataset(bags, np.arange(count) % 2, instance_labels=truth.ravel().astype(int))


def test_it_finds_runs_better_than_attention_alone_and_is_saved(tmp_path):
    train, test = runs(80, 0), runs(40, 1)
    plain, smooth = (kind(**SMALL | {"validation": 0}).fit(train.bags, train.labels) for kind in (ABMIL, SmMIL))
    assert (
        milgpu.evaluate(smooth, test).metrics["instance_auc"]
        > milgpu.evaluate(plain, test).metrics["instance_auc"] + 0.03
    )
    assert smooth.curves_["smoothing"][-1] > 0.5
    milgpu.save(smooth, tmp_path / "model")
    scores = smooth.instance_scores(test.bags)
    np.testing.assert_array_equal(milgpu.load(tmp_path / "model").instance_scores(test.bags), scores)

    order = np.random.default_rng(0).permutation(30)
    alone = Bags.from_list([test.bags[0][order]]).with_coords(order)
    np.testing.assert_allclose(smooth.instance_scores(alone), scores[order], atol=1e-10)
    assert fingerprint(smooth, alone) != fingerprint(smooth, alone.with_coords(np.arange(30)))


@pytest.mark.parametrize("target", ["classes", "multilabel", "regression", "survival"])
def test_any_target_on_a_device_gives_the_model_of_the_cpu(target, accelerator):
    data = with_target(target, 18)
    bags = data.bags.with_coords(np.arange(data.bags.n_instances)).with_covariates(np.arange(18.0))
    learner = SmMIL(**SMALL | {"epochs": 2, "weight_decay": 0.01, "sample": 3, "threshold": None})
    scores = [
        learner.set_params(device=own).fit(bags, data.labels).instance_scores(bags) for own in ("cpu", accelerator)
    ]
    np.testing.assert_allclose(*scores, atol=1e-8)


def test_bags_without_positions_are_refused():
    data = runs(8, 0)
    model = SmMIL(epochs=1).fit(data.bags, data.labels)
    for call in (model.predict, lambda bags: SmMIL().fit(bags, data.labels)):
        with pytest.raises(InputError, match=r"SmMIL needs each instance's position.*dataset\.coords"):
            call(list(data.bags))
