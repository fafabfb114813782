"""Cross-validation of the default networks in stacks, beside milgpu's own loop and a loop over torchmil.

Everyone has all the threads. torchmil trains the same gated attention on the same folds, with the same scaling and
Adam; it has no counterpart of `net`. milgpu's loop gives the stack's models, so it is timed on three of the ten folds.
The nested search has 3 outer folds, 4 random candidates and 3 inner folds.
"""

import importlib.util
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

import milgpu
from benchmarks.tools import PLAIN, Row, Settings, load, timed
from milgpu.core.splits import Split, make_splits
from milgpu.learners import ABMIL, DeepLearner, Net
from milgpu.preprocessing.scaling import Scaler
from milgpu.training import StepCallback, Trainer

FOLDS = 10
LOOPED_FOLDS = 3
LEARNERS: dict[str, type[DeepLearner]] = {"abmil": ABMIL, "net": Net}


class _Idle(StepCallback):
    def on_step_end(self, trainer: Trainer) -> None:
        pass


def looped(kind: type[DeepLearner]) -> Any:
    """A learner that trains one network at a time, as one with a callback for each step does."""
    return partial(kind, callbacks=[_Idle()])


def torchmil_scores(data: milgpu.Dataset, splits: list[Split], like: ABMIL) -> np.ndarray:
    """Each bag's held-out logit."""
    from torchmil.models import ABMIL as Peer

    assert data.labels is not None
    y = torch.tensor(data.labels == data.labels.max(), dtype=torch.float32, device=like.device)
    sizes = data.bags.sizes
    mask = (torch.arange(sizes.max()) < torch.tensor(sizes)[:, None]).to(like.device)
    rng = np.random.default_rng(like.random_state)
    torch.manual_seed(like.random_state)
    scores = np.empty(len(data))
    for train, test in splits:
        scaled = Scaler.fit(data.bags[train].x, "standard")(data.bags).to(like.device, torch.float32)
        x = torch.nn.utils.rnn.pad_sequence(list(scaled), batch_first=True)  # once, which is faster than its loader
        encoder = torch.nn.Sequential(*milgpu.nn.MLPEncoder(scaled.n_features, like.hidden, like.dropout))
        model = Peer((scaled.n_features,), like.attention_width, gated=True, feat_ext=encoder).to(like.device)
        optimizer = torch.optim.Adam(model.parameters(), like.lr, weight_decay=like.weight_decay, fused=True)
        for _ in range(like.epochs):
            for batch in np.split(rng.permutation(train), range(like.batch_size, len(train), like.batch_size)):
                longest = sizes[batch].max()
                optimizer.zero_grad()
                (loss,) = model.compute_loss(y[batch], x[batch, :longest], mask[batch, :longest])[1].values()
                loss.backward()
                optimizer.step()
        with torch.no_grad():
            scores[test] = model.eval()(x[test], mask[test]).cpu().numpy()
    return scores


def _accuracy(result: Any) -> str:
    return f"bag AUC {result.metrics['bag_auc']:.3f}"


def _cross_validation(name: str, data: milgpu.Dataset, learner: str, settings: Settings) -> Iterator[Row]:
    assert data.labels is not None
    workload = f"{FOLDS} folds of {learner}, {name}"
    splits = make_splits(FOLDS, data.labels, random_state=settings.seed)
    options: dict[str, Any] = {"device": settings.device, "random_state": settings.seed} | PLAIN
    kind = LEARNERS[learner]
    for warm_up in (kind, looped(kind)):
        milgpu.cross_validate(warm_up(epochs=1, **options), data, splits[:2])

    ours, result = timed(partial(milgpu.cross_validate, kind(**options), data, splits))
    yield Row(workload, "milgpu", ours, ours, _accuracy(result))
    seconds, _ = timed(partial(milgpu.cross_validate, looped(kind)(**options), data, splits[:LOOPED_FOLDS]))
    yield Row(workload, "milgpu's loop", seconds * FOLDS / LOOPED_FOLDS, ours, f"from {LOOPED_FOLDS} folds")
    if kind is ABMIL and not settings.quick and importlib.util.find_spec("torchmil"):
        torchmil_scores(data, splits[:1], ABMIL(epochs=1, **options))
        seconds, scores = timed(partial(torchmil_scores, data, splits, ABMIL(**options)))
        yield Row(workload, "torchmil", seconds, ours, f"bag AUC {roc_auc_score(data.labels, scores):.3f}")


def _nested_search(name: str, data: milgpu.Dataset, learner: str, settings: Settings) -> Iterator[Row]:
    ours = None
    for contender, kind in (("milgpu", LEARNERS[learner]), ("milgpu's loop", looped(LEARNERS[learner]))):
        estimator = kind(device=settings.device, random_state=settings.seed, **PLAIN)
        search = milgpu.BagSearchCV(estimator, 4, cv=3, random_state=settings.seed)
        seconds, result = timed(partial(milgpu.cross_validate, search, data, 3, random_state=settings.seed))
        ours = ours or seconds
        yield Row(f"nested search of {learner}, {name}", contender, seconds, ours, _accuracy(result))


def run(settings: Settings) -> Iterator[Row]:
    sets = [load("musk1"), load("elephant"), ("digits", milgpu.fetch("digits"))]
    for learner in LEARNERS:
        for name, data in sets:
            yield from _cross_validation(name, data, learner, settings)
        yield from _nested_search(*sets[0], learner, settings)
