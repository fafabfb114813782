"""The CPU's ways with large bags: products in blocks and in bfloat16, and backward passes through few rows."""

import functools

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import milgpu
from milgpu import Bags
from milgpu.core.lazy import LazyBags
from milgpu.learners import ABMIL, CLAM, DSMIL, Conjunctive, Net, SILNet, SmMIL, TransMIL
from milgpu.nn import fused, products
from milgpu.nn.dropout import later_keys
from milgpu.nn.sampling import SampledGradient
from milgpu.training import eager, feed

pytestmark = pytest.mark.cpu
SMALL = {"hidden": (16, 8), "epochs": 2, "threshold": None, "device": "cpu"}


def slides(seed=0, count=16):
    rng = np.random.default_rng(seed)
    bags = [rng.standard_normal((size, 128), np.float32) + 1000 for size in rng.integers(400, 700, count)]
    for x in bags[1::2]:
        x[:40, :16] += 2
    return Bags.from_list(bags), np.arange(count) % 2


BAGS, Y = slides()


@pytest.fixture
def product_types(monkeypatch):
    """The types in which products are taken, on a CPU that is said to have bfloat16."""
    types = set()
    product = fused.times_transposed
    monkeypatch.setattr(eager, "multiplies_bfloat16", lambda device: True)
    monkeypatch.setattr(fused, "times_transposed", lambda x, weight: types.add(weight.dtype) or product(x, weight))
    return types


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("n_chosen", [0, 3, 900])
def test_a_layer_has_autograds_gradients(dtype, tolerance, n_chosen, monkeypatch):
    monkeypatch.setattr(products, "BLOCK", 512)
    monkeypatch.setattr(products, "_is_convolved", lambda x, width: x.dtype == torch.float32)
    generator = torch.Generator().manual_seed(0)
    given = [torch.randn(shape, generator=generator).requires_grad_() for shape in ((900, 40), (24, 40), (24,))]
    outer = torch.randn(900, 24, generator=generator) * (torch.randperm(900, generator=generator) < n_chosen)[:, None]
    ours = fused.Layer.apply(*given, torch.arange(900), 0, 0.0, dtype)
    theirs = torch.nn.functional.linear(*given) * (ours > 0)  # rounding may move a unit across zero
    for own, other in zip(*([h, *torch.autograd.grad(h, given, outer)] for h in (ours, theirs)), strict=True):
        assert (own - other).norm() <= tolerance * other.norm()


def test_blocks_cover_the_rows_in_few_lengths():
    lengths = set()
    for n_rows in range(0, 20_000, 7):
        blocks = list(products.blocks(n_rows))
        assert [0, *(block.stop for block in blocks)] == [*(block.start for block in blocks), n_rows]
        lengths |= {block.stop - block.start for block in blocks}
    assert sum(length >= products.STEP for length in lengths) == 32


def test_the_sampled_gradient_is_unbiased_and_spares_small_bags():
    bags = Bags(torch.zeros(4200, 1), [200, 4000])
    gradient = torch.randn(4200, 2, generator=torch.Generator().manual_seed(0)).exp()
    values = torch.zeros(4200, 2, requires_grad=True)
    keys = (later_keys(key, torch.arange(4200)) for key in np.random.default_rng(0).integers(2**62, size=400).tolist())
    drawn = torch.stack(
        [torch.autograd.grad(SampledGradient.apply(values, bags, own), values, gradient)[0] for own in keys]
    )
    assert (drawn[:, :200] == gradient[:200]).all()
    assert int(drawn[:, 200:, 0].count_nonzero()) / 400 == pytest.approx(500, rel=0.05)
    for rows in gradient[:, 0].argsort().chunk(4):
        assert float(drawn[:, rows].mean(0).sum()) == pytest.approx(float(gradient[rows].sum()), rel=0.02)


def test_the_shortcuts_learn_as_well_despite_a_large_offset(product_types):
    new, labels = slides(1, 30)
    truth = np.concatenate([(np.arange(size) < 40) * label for size, label in zip(new.sizes, labels, strict=True)])
    aucs = []
    for precision, dtype in (("float32", torch.float32), ("auto", torch.bfloat16)):
        product_types.clear()
        model = ABMIL(**SMALL | {"epochs": 25}, lr=0.01, precision=precision).fit(BAGS, Y)
        aucs.append(roc_auc_score(truth, model.instance_scores(new)))
        assert product_types == {dtype}
    assert aucs[1] > max(0.9, aucs[0] - 0.02)


@pytest.mark.parametrize(
    "kind", [ABMIL, CLAM, Conjunctive, DSMIL, Net, SILNet, SmMIL, functools.partial(TransMIL, ordered=True)]
)
@pytest.mark.parametrize("options", [{}, {"augment": "noise", "validation": 0.25}, {"precision": "mixed"}], ids=str)
def test_every_network_takes_rounded_features(kind, options, product_types):
    bags = BAGS[:8].with_coords(np.arange(BAGS[:8].n_instances))
    bags = bags.with_covariates(np.arange(8.0)) if "augment" in options else bags
    exact = kind(**SMALL | options | {"precision": "float32"}).fit(bags, Y[:8])
    rounded = kind(**SMALL | options).fit(bags, Y[:8])
    assert torch.bfloat16 in product_types
    np.testing.assert_allclose(rounded.history_[:, 0], exact.history_[:, 0], rtol=0.05)


def test_a_users_own_module_and_a_linear_scorer_get_no_rounded_features(product_types):
    class Own(torch.nn.Linear):
        def forward(self, x):
            product_types.add(x.dtype)
            return super().forward(x)

    for learner in (
        ABMIL(**SMALL, encoder=Own(128, 4)),
        Net(**SMALL, scorer="linear"),
        ABMIL(**SMALL | {"hidden": ()}),
    ):
        learner.fit(BAGS, Y)
    assert product_types == {torch.float32}


def test_where_the_features_are_held_does_not_decide_the_model(product_types, monkeypatch, tmp_path):
    monkeypatch.setattr("milgpu.learners.deep.learner.MOST_SEARCHED", 0)  # bags on disk have no start from novelty
    expected = ABMIL(**SMALL).fit(BAGS, Y).decision_function(BAGS)
    monkeypatch.setattr(feed, "memory_budget", lambda device: 0)
    np.testing.assert_array_equal(ABMIL(**SMALL).fit(BAGS, Y).decision_function(BAGS), expected)
    for number, x in enumerate(BAGS):
        np.save(tmp_path / f"{number:02}.npy", x.numpy())
    on_disk = milgpu.read(tmp_path).bags
    assert isinstance(on_disk, LazyBags)
    np.testing.assert_allclose(ABMIL(**SMALL).fit(on_disk, Y).decision_function(BAGS), expected, atol=1e-3)


def test_the_folds_of_a_vast_cohort_read_it_together(monkeypatch, tmp_path):
    bags, labels = slides(count=60)
    for number, x in enumerate(bags):
        np.save(tmp_path / f"{number:02}.npy", x[:50].numpy())
    data = milgpu.Dataset(milgpu.read(tmp_path, cache_mb=0).bags, labels)
    monkeypatch.setattr("milgpu.core.lazy.VAST_BYTES", 0)
    taken = []
    keyed = eager.EagerSteps._keyed

    def noting(steps, some, *others):
        taken.extend(some.ids)
        return keyed(steps, some, *others)

    def run():
        """The held-out scores, and the readings from disk in training if the system keeps the last 12 slides."""
        taken.clear()
        result = milgpu.cross_validate(ABMIL(**SMALL, batch_size=2, validation=0.2, patience=1), data, 5)
        kept = functools.lru_cache(12)(str)
        for slide in taken:
            kept(slide)
        return np.concatenate([fold.scores["bag"] for fold in result.folds]), kept.cache_info().misses

    monkeypatch.setattr(eager.EagerSteps, "_keyed", noting)
    scores, readings = run()
    monkeypatch.setattr("milgpu.training.fit.can_share_pass", lambda trainer: False)
    alone, readings_alone = run()
    np.testing.assert_array_equal(scores, alone)
    assert readings <= 1.1 * 2 * 60 < readings_alone / 2
