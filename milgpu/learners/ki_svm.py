"""Li, Kwok, Tsang and Zhou, "A convex method for locating regions of interest with multi-instance learning" (2009).

A *choice* d names a key instance in each positive bag, and `K_d` is the kernel over those and the negative
instances. Minimising the SVM's dual value over d is relaxed to the convex problem

    min over mu in the simplex of   J(mu) = max over beta of  y' beta - mu.q / 2,    q_d = beta' K_d beta.

Cutting planes add the choice with the largest q; multiple-kernel learning weighs the choices so far. Whatever beta
is, J cannot fall by more than `(max q - mu.q) / 2`, which bounds what is left to gain.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import ClassVar

import numpy as np
import scipy.sparse
import torch

from milgpu.core.bags import Bags
from milgpu.core.rules import POSITIVE, Rule
from milgpu.learners.alternation import AlternatingLearner, Examples, Round, Run
from milgpu.learners.base import Task, with_parameters
from milgpu.learners.threshold import most_accurate_threshold
from milgpu.runtime.device import memory_budget
from milgpu.solvers.kernels import Gram
from milgpu.solvers.mixtures import MixedGram

MOST_SWAPS = 8
WINDOW = 3  # rounds over which the objective must fall
LEAST_WEIGHT = 1e-4


class _PositiveKernel:
    """The kernel among the instances of positive bags, on the host: stored if `store`, else computed as needed."""

    def __init__(self, gram: Gram, rows: np.ndarray, store: bool) -> None:
        self.kernel, self.x = gram.kernel, gram.x[torch.from_numpy(rows).to(gram.x.device)]
        self.diagonal = self.kernel.paired(self.x, self.x).cpu().numpy()
        self.stored = self.kernel(self.x, self.x).cpu().numpy() if store else None

    def blocks(self, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        for start in range(0, len(rows), 256):
            some = slice(start, start + 256)
            if self.stored is not None:
                yield some, self.stored[rows[some]]
            else:
                yield some, self.kernel(self.x[torch.from_numpy(rows[some]).to(self.x.device)], self.x).cpu().numpy()

    def among(self, rows: np.ndarray) -> np.ndarray:
        return np.concatenate([block[:, rows] for _, block in self.blocks(rows)])

    def product(self, rows: np.ndarray, coef: np.ndarray) -> np.ndarray:
        total, rows, coef = np.zeros(len(self.x)), rows[coef != 0], coef[coef != 0]
        for some, block in self.blocks(rows):
            total += coef[some] @ block
        return total

    def to_key(self, keys: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Each instance's kernel value with the key instance of its own bag."""
        own = np.repeat(keys, sizes)
        if self.stored is not None:
            return self.stored[own, np.arange(len(own))]
        return self.kernel.paired(self.x[torch.from_numpy(own).to(self.x.device)], self.x).cpu().numpy()


class _CuttingPlanes(Run):
    """Its first SVM, on the bags' means, only proposes the first choice."""

    def __init__(self, gram: Gram, examples: Examples, kernel: _PositiveKernel, task: Task) -> None:
        self.examples, self.kernel, self.gap, self.task = examples, kernel, task.learner.gap, task
        self.best: Round | None = None
        self.choices = np.empty((0, len(examples.positive)), np.int64)  # places in `examples.rows`
        self.blocks: list[np.ndarray] = []  # each choice's kernel among its key instances
        self.mu, self.boldness = np.empty(0), 0.2  # scales a new choice's first weight; halved when J rises
        self.weights = examples.weights(np.ones(len(examples.rows)))
        super().__init__(MixedGram(gram, examples.owner, self.weights), 2.0 * examples.labels - 1, examples.costs(task))

    def revise(self, solved: Round) -> bool:
        examples, kernel = self.examples, self.kernel
        beta, scores = solved.beta[: len(examples.positive)], solved.scores[examples.rows] - solved.bias
        if not self.blocks:
            self._add(examples.best(scores), 1.0)
            return self._set_kernel()
        if self.best is None or solved.objective < self.best.objective:
            self.best = solved
        # q_d = beta_+' K[d, d] beta_+ + 2 beta_+ . pull[d] + a constant, which is known because mu.q is.
        coef = solved.gram.expand(solved.beta)[examples.rows]
        pull = scores - kernel.product(np.arange(len(coef)), coef)
        q = np.array([beta @ block @ beta for block in self.blocks]) + 2 * pull[self.choices] @ beta
        mean = 2 * (np.abs(solved.beta).sum() - solved.objective)
        constant = mean - self.mu @ q
        starts = (examples.best(scores), self.choices[q.argmax()])
        value, choice = max((self._most_violated(start, beta, pull, scores) for start in starts), key=lambda r: r[0])
        q, value = q + constant, value + constant
        history = self.objectives[1:]
        stalled = len(history) > WINDOW and min(history[-WINDOW:]) > (1 - self.gap) * min(history[:-WINDOW])
        if (value - mean) / 2 <= self.gap * solved.objective or mean <= 0 or stalled:
            return False
        if len(history) > 1:
            self.boldness = self.boldness / 2 if history[-1] > history[-2] else min(1.2 * self.boldness, 1.0)
        self.mu = self.mu * np.sqrt(np.maximum(q, 0) / mean)  # the closed form of Xu et al. (ICML 2010)
        kept = np.flatnonzero(self.mu > LEAST_WEIGHT * self.mu.max())
        self.choices, self.blocks = self.choices[kept], [self.blocks[place] for place in kept]
        self.mu = self.mu[kept] / self.mu[kept].sum()
        if value > q.max() + (value - mean) / 10:  # else the choices so far are not yet weighed well
            self._add(choice, self.boldness * (1 - np.sqrt(mean / value)))
        return self._set_kernel()

    def model(self) -> Round:
        solved, bags, train = self.best or self.last, self.examples.bags, self.task.train
        positive = np.isin(train, self.examples.positive)
        weights = self.task.learner._costs(positive.astype(np.int64), np.ones(len(train)))
        shift = most_accurate_threshold(np.maximum.reduceat(solved.scores, bags.starts)[train], positive, weights)
        return replace(solved, bias=solved.bias - shift, scores=solved.scores - shift)

    def _most_violated(
        self, keys: np.ndarray, beta: np.ndarray, pull: np.ndarray, scores: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """A choice with a large q, and that q less the constant. The largest is NP-hard to find, so this climbs.

        Every bag takes the key that is best given the others' keys; if that overshoots, only the one that gains most.
        """
        examples, kernel, weight = self.examples, self.kernel, np.repeat(beta, self.examples.sizes)
        keys = np.where(beta > 0, keys, examples.best(scores))
        field = kernel.product(keys, beta)
        value = beta @ (field + 2 * pull)[keys]
        for _ in range(MOST_SWAPS):
            worth = weight * (
                2 * (field + pull - weight * kernel.to_key(keys, examples.sizes)) + weight * kernel.diagonal
            )
            best = examples.best(worth)
            gains = worth[best] - worth[keys]
            if gains.max() <= 1e-9 * abs(value):
                break
            for swapped in (gains > 0, np.arange(len(keys)) == gains.argmax()):
                new = np.where(swapped, best, keys)
                new_field = field + kernel.product(new, beta * swapped) - kernel.product(keys, beta * swapped)
                if (new_value := beta @ (new_field + 2 * pull)[new]) > value:
                    break
            keys, field, value = new, new_field, new_value
        return float(value), keys

    def _add(self, choice: np.ndarray, weight: float) -> None:
        self.choices, self.mu = np.vstack([self.choices, choice]), np.append((1 - weight) * self.mu, weight)
        self.blocks.append(self.kernel.among(choice))

    def _set_kernel(self) -> bool:
        """`sum mu_d K_d` is the kernel of the mu-weighted key instances, plus a correction among positive bags."""
        examples, count = self.examples, len(self.examples.positive)
        shares = np.bincount(self.choices.ravel(), np.repeat(self.mu, count), len(examples.rows))
        used = np.flatnonzero(shares)
        mixing = scipy.sparse.csc_array(
            (shares[used], (examples.owner[examples.rows[used]], used)), (count, len(shares))
        )
        extra = np.zeros((count, count))
        for weight, block in zip(self.mu, self.blocks, strict=True):
            extra += weight * block
        for some, block in self.kernel.blocks(used):
            extra -= mixing[:, used[some]] @ (mixing @ block.T).T
        self.gram = MixedGram(self.gram.base, examples.owner, examples.weights(shares), extra)
        return True


@with_parameters
class KISVM(AlternatingLearner):
    """The key-instance SVM, instance variant: a convex relaxation over the choice of key instances.

    The paper has a squared slack and no bias. This has the hinge and the bias of the other kernel learners, so that
    `C` means the same in all of them, and it finds a violated choice by local search, which works for any kernel.

    The relaxation credits a positive bag with more than any one of its instances scores, so its own bias would call
    nearly every bag negative. The model keeps its w, and takes the bias that labels the training bags best.

    Parameters
    ----------
    gap : stop once the bound, or the last three rounds, show a gain of less than this share of the objective.
    """

    gap: float = 0.02
    _rules: ClassVar[dict[str, Rule]] = AlternatingLearner._rules | {"gap": POSITIVE}

    def _runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[list[Run]]:
        examples, grams = Examples(bags, y), self._grams(bags, tasks)
        room = memory_budget(torch.device("cpu")) // 2 // (8 * len(examples.rows) ** 2)
        kernels = {g: _PositiveKernel(g, examples.rows, place < room) for place, g in enumerate(dict.fromkeys(grams))}
        return [[_CuttingPlanes(gram, examples, kernels[gram], task)] for gram, task in zip(grams, tasks, strict=True)]
