"""How good each network is while it trains, at both levels. That goes to TensorBoard, and into no decision."""

import re
import time
from collections.abc import Mapping
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import entr

from milgpu.core.dataset import Dataset
from milgpu.core.targets import Target
from milgpu.evaluation.validation import label_codes
from milgpu.report.board import Board
from milgpu.report.terminal import Progress
from milgpu.runtime import monitor
from milgpu.training.feed import Feed
from milgpu.training.inference import raw_scores
from milgpu.training.trainer import TRAINING_LOSS, VALIDATION_LOSS, Trainer

# The networks whose models the run reports or keeps, unlike those of a search's inner folds and of the cuts.
REPORTED = re.compile(r"(/(?P<fold>fold_\d+)|/final)?(/member_\d+)?")
SHARE_OF_TIME = 0.015  # that scoring may take
GRACE = 0.1  # seconds that it may take besides, so that a short run has every epoch
N_PICTURES = 5  # stages of a fit, in each of which one epoch gets precision-recall curves and a histogram
FEWEST_SAMPLED = 40  # training bags that are scored, where there are no others; or a tenth of them


class _View(NamedTuple):
    """The bags on which one network is measured, and the codes of their labels at each level."""

    name: str
    feed: Feed
    codes: dict[str, np.ndarray]


class Watcher(Progress):
    """A monitor that writes curves to a board, and measures the networks of a run between their epochs.

    A network is measured on its validation bags. If it has none, it is measured on its fold's held-out bags; and
    outside a cross-validation, on some of its training bags. A separate test set is never looked at.

    Where that would slow the run, epochs are passed over, but never a network's first or last.

    Parameters
    ----------
    board : Board
    data : Dataset
        All the bags that the run trains on.
    """

    def __init__(self, board: Board, data: Dataset) -> None:
        super().__init__()
        self.board = board
        self.data = data
        self._views: WeakKeyDictionary[Trainer, _View | None] = WeakKeyDictionary()
        self._began = time.perf_counter()
        self._spent = 0.0
        self._of_round: set[str] = set()  # the sections that have ended an epoch since time was last looked at
        self._has_time = True
        self._stages: dict[str, int] = {}  # by section, that of its last pictures

    def scalar(self, tag: str, value: float, step: int) -> None:
        self.board.scalars({tag: value}, step)

    def scalars(self, values: Mapping[str, float], step: int, section: str) -> None:
        names = values if REPORTED.fullmatch(section) else (TRAINING_LOSS, VALIDATION_LOSS)
        self.board.scalars({name + section: values[name] for name in names}, step)

    def network(self, trainer: Trainer, section: str) -> None:
        if self.board.failed or not (match := REPORTED.fullmatch(section)):
            return
        started = time.perf_counter()
        if section in self._of_round:  # the networks of a stack are measured in the same epochs
            self._of_round.clear()
            self._has_time = self._spent <= GRACE + SHARE_OF_TIME * (started - self._began)
        self._of_round.add(section)
        if self._has_time or trainer.finished or len(trainer.history) == 1:
            with self.board.surviving(), monitor.watch(monitor.Monitor()):
                if trainer not in self._views:
                    self._views[trainer] = self._view(trainer, is_fold=bool(match["fold"]))
                if view := self._views[trainer]:
                    self._measure(trainer, view, section)
            self._spent += time.perf_counter() - started

    def _view(self, trainer: Trainer, is_fold: bool) -> _View | None:
        """None if the bags cannot be told by their ids, or are not those of the run, as inside a user's wrapper."""
        target = trainer.network.learner_target
        own = trainer.feed.bags
        ids = self.data.bags.ids.astype(str)
        is_own = np.isin(ids, own.ids.astype(str))
        if trainer.feed_for is None or target is None or own.n_features != self.data.bags.n_features:
            return None
        if len(trainer.validation):
            name, chosen = "validation", np.flatnonzero(np.isin(ids, own.ids[trainer.validation].astype(str)))
        elif is_fold:
            name, chosen = "held_out", np.flatnonzero(~is_own)
        else:
            n_sampled = max(FEWEST_SAMPLED, len(own) // 10)
            name, chosen = "training", np.sort(np.random.default_rng(0).permutation(np.flatnonzero(is_own))[:n_sampled])
        if not len(chosen) or not is_own.any():
            return None
        watched = self.data[chosen]
        return _View(name, trainer.feed_for(watched.bags), label_codes(watched, target))

    def _measure(self, trainer: Trainer, view: _View, section: str) -> None:
        network = trainer.network.eval()
        target = network.learner_target
        assert target is not None
        scores = raw_scores(network, view.feed, target, bags_only=False)
        epoch = len(trainer.history) - 1
        stage = epoch * N_PICTURES // trainer.recipe.epochs
        has_pictures = trainer.finished or stage != self._stages.get(section)
        self._stages[section] = stage
        values = {}
        for level, codes in view.codes.items():
            known = target.is_known(codes)
            if known.any() and np.isfinite(scores[level]).all():
                for name in _uncut_metrics(target):
                    values[f"{level}_{name}"] = target.metrics[name](codes[known], scores[level][known])
                if has_pictures and target.is_categorical:
                    tag = f"pr/{view.name}/{level}{section}"
                    self.board.pr_curve(tag, *target.against_the_rest(codes, scores[level]), epoch)
        if "attention" in scores:
            values["attention_spread"], over_even = _attention_spread(scores["attention"], view.feed.bags.sizes)
            if has_pictures:
                self.board.histogram(f"log2_attention_over_even{section}", over_even, epoch)
        self.board.scalars({f"{view.name}/{name}{section}": value for name, value in values.items()}, epoch)


def _uncut_metrics(target: Target) -> list[str]:
    """The metrics that need no cut. A model's cuts are fitted only after its training."""
    return [name for name, metric in target.metrics.items() if metric.within_folds or not target.is_categorical]


def _attention_spread(attention: np.ndarray, sizes: np.ndarray) -> tuple[float, np.ndarray]:
    """The mean share of a bag that gets attention, by its perplexity; and each instance's log2 ratio to an even one."""
    starts = sizes.cumsum() - sizes
    weights = attention.reshape(len(attention), -1).mean(1).clip(np.finfo(np.float32).tiny)
    shares = weights / np.add.reduceat(weights, starts).repeat(sizes)
    perplexities = np.exp(np.add.reduceat(entr(shares), starts))
    return float((perplexities / sizes).mean()), np.log2(shares * sizes.repeat(sizes)).clip(-20)
