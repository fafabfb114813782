"""The key-instance SVM.

A *choice* d names a key instance in each positive bag, and `K_d` is the kernel over those and the negative
instances. Minimising the SVM's dual value over d is relaxed to the convex problem

    min over mu in the simplex of   J(mu) = max over beta of  y' beta - mu.q / 2,    q_d = beta' K_d beta.

Cutting planes add the choice with the largest q; multiple-kernel learning weighs the choices so far. Whatever beta
is, J cannot fall by more than `(max q - mu.q) / 2`, which bounds what is left to gain.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.metrics import most_accurate_threshold
from milgpu.core.rules import POSITIVE
from milgpu.learners.base import Task, parameter, with_parameters
from milgpu.learners.svm.alternation import AlternatingLearner, Examples, Round, Run
from milgpu.runtime.device import memory_budget
from milgpu.solvers.kernels import Gram
from milgpu.solvers.mixtures import MixedGram

MOST_SWAPS = 8  # steps of the local search for a violated choice
WINDOW = 3  # rounds over which the objective must fall
LEAST_WEIGHT = 1e-4  # a choice whose mu falls below this share of the largest is dropped
BLOCK_ROWS = 256


@with_parameters
class KISVM(AlternatingLearner):
    """The key-instance SVM, instance variant: a convex relaxation over the choice of key instances.

    The paper has a squared slack and no bias. This has the hinge and the bias of the other kernel learners, so that
    `C` means the same in all of them, and it finds a violated choice by local search, which works for any kernel.

    The relaxation credits a positive bag with more than any one of its instances scores, so its own bias would call
    nearly every bag negative. The model keeps its w, and takes the bias that labels the training bags best.

    References
    ----------
    Li, Kwok, Tsang and Zhou, "A convex method for locating regions of interest with multi-instance learning",
    ECML PKDD 2009.
    """

    gap: float = parameter(
        default=0.02,
        allowed=POSITIVE,
        help="Stop once the bound, or the last three rounds, show a gain of less than this share of the objective.",
    )

    def _runs(self, bags: Bags, y: np.ndarray, tasks: Sequence[Task]) -> list[list[Run]]:
        examples = Examples(bags, y)
        grams = self._grams(bags, tasks)
        n_stored = memory_budget(torch.device("cpu")) // 2 // (8 * len(examples.rows) ** 2)
        kernels = {
            gram: _PositiveKernel(gram, examples.rows, store=index < n_stored)
            for index, gram in enumerate(dict.fromkeys(grams))
        }
        return [[_CuttingPlanes(gram, examples, kernels[gram], task)] for gram, task in zip(grams, tasks, strict=True)]


class _PositiveKernel:
    """The kernel among the instances of positive bags, on the host: stored if `store`, else computed as needed."""

    def __init__(self, gram: Gram, rows: np.ndarray, store: bool) -> None:
        self.kernel = gram.kernel
        self.x = gram.x[torch.from_numpy(rows).to(gram.x.device)]
        self.diagonal = self.kernel.paired(self.x, self.x).cpu().numpy()
        self.stored = self.kernel(self.x, self.x).cpu().numpy() if store else None

    def _points(self, rows: np.ndarray) -> Tensor:
        return self.x[torch.from_numpy(rows).to(self.x.device)]

    def blocks(self, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """`K[rows]` a block at a time, each with the slice of `rows` that it covers."""
        for start in range(0, len(rows), BLOCK_ROWS):
            some = slice(start, start + BLOCK_ROWS)
            if self.stored is not None:
                yield some, self.stored[rows[some]]
            else:
                yield some, self.kernel(self._points(rows[some]), self.x).cpu().numpy()

    def among(self, rows: np.ndarray) -> np.ndarray:
        """`K[rows][:, rows]`."""
        return np.concatenate([block[:, rows] for _, block in self.blocks(rows)])

    def product(self, rows: np.ndarray, coef: np.ndarray) -> np.ndarray:
        """`coef @ K[rows]`."""
        nonzero = np.flatnonzero(coef)
        total = np.zeros(len(self.x))
        for some, block in self.blocks(rows[nonzero]):
            total += coef[nonzero[some]] @ block
        return total

    def to_key(self, keys: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Each instance's kernel value with the key instance of its own bag."""
        own_key = np.repeat(keys, sizes)
        if self.stored is not None:
            return self.stored[own_key, np.arange(len(own_key))]
        return self.kernel.paired(self._points(own_key), self.x).cpu().numpy()


class _CuttingPlanes(Run):
    """Its first SVM, on the bags' means, only proposes the first choice."""

    def __init__(self, gram: Gram, examples: Examples, kernel: _PositiveKernel, task: Task) -> None:
        self.examples = examples
        self.kernel = kernel
        self.task = task
        self.gap = task.learner.gap
        self.best: Round | None = None
        self.choices = np.empty((0, len(examples.positive)), np.int64)  # indices into `examples.rows`
        self.key_kernels: list[np.ndarray] = []  # each choice's kernel among its key instances
        self.mu = np.empty(0)
        self.step_size = 0.2  # scales a new choice's first weight; halved when J rises
        means = MixedGram(gram, examples.owner, examples.weights(np.ones(len(examples.rows))))
        super().__init__(means, 2.0 * examples.labels - 1, examples.costs(task))

    def revise(self, solved: Round) -> bool:
        examples = self.examples
        beta = solved.beta[: len(examples.positive)]
        scores = solved.scores[examples.rows] - solved.bias
        if not self.key_kernels:
            self._add(examples.best(scores), 1.0)
            self._set_kernel()
            return True
        if self.best is None or solved.objective < self.best.objective:
            self.best = solved

        # q_d = beta' K[d, d] beta + 2 beta . from_negatives[d] + a constant, which is known because mu.q is.
        coef = solved.gram.expand(solved.beta)[examples.rows]
        from_negatives = scores - self.kernel.product(np.arange(len(coef)), coef)
        q = np.array([beta @ block @ beta for block in self.key_kernels]) + 2 * from_negatives[self.choices] @ beta
        mean_q = 2 * (np.abs(solved.beta).sum() - solved.objective)
        constant = mean_q - self.mu @ q
        starts = (examples.best(scores), self.choices[q.argmax()])
        found = [self._most_violated(start, beta, from_negatives, scores) for start in starts]
        new_q, new_choice = max(found, key=lambda pair: pair[0])
        q += constant
        new_q += constant

        if (new_q - mean_q) / 2 <= self.gap * solved.objective or mean_q <= 0 or self._stalled():
            return False
        self._adapt_step_size()
        self._reweigh(q, mean_q)
        if new_q > q.max() + (new_q - mean_q) / 10:  # else the choices so far are not yet weighed well
            self._add(new_choice, self.step_size * (1 - np.sqrt(mean_q / new_q)))
        self._set_kernel()
        return True

    def model(self) -> Round:
        solved = self.best or self.last
        bags = self.examples.bags
        counts = self.task.counts(bags)
        train = np.flatnonzero(counts)
        positive = np.isin(train, self.examples.positive)
        weights = self.task.learner._costs(positive.astype(np.int64), counts[train])
        bag_scores = np.maximum.reduceat(solved.scores, bags.starts)
        shift = most_accurate_threshold(bag_scores[train], positive, weights)
        return replace(solved, bias=solved.bias - shift, scores=solved.scores - shift)

    def _stalled(self) -> bool:
        history = self.objectives[1:]
        return len(history) > WINDOW and min(history[-WINDOW:]) > (1 - self.gap) * min(history[:-WINDOW])

    def _adapt_step_size(self) -> None:
        history = self.objectives[1:]
        if len(history) > 1:
            self.step_size = self.step_size / 2 if history[-1] > history[-2] else min(1.2 * self.step_size, 1.0)

    def _reweigh(self, q: np.ndarray, mean_q: float) -> None:
        """The closed-form update of multiple-kernel learning (Xu et al., ICML 2010)."""
        mu = self.mu * np.sqrt(np.maximum(q, 0) / mean_q)
        kept = np.flatnonzero(mu > LEAST_WEIGHT * mu.max())
        self.choices = self.choices[kept]
        self.key_kernels = [self.key_kernels[index] for index in kept]
        self.mu = mu[kept] / mu[kept].sum()

    def _most_violated(
        self, keys: np.ndarray, beta: np.ndarray, from_negatives: np.ndarray, scores: np.ndarray
    ) -> tuple[float, np.ndarray]:
        """A large q, less the constant, and its choice. The largest is NP-hard to find, so this climbs from `keys`.

        Every bag takes the key that is best given the others' keys; if that overshoots, only the one that gains most.
        """
        examples = self.examples
        kernel = self.kernel
        bag_beta = np.repeat(beta, examples.sizes)
        keys = np.where(beta > 0, keys, examples.best(scores))
        from_keys = kernel.product(keys, beta)
        q = beta @ (from_keys + 2 * from_negatives)[keys]
        for _ in range(MOST_SWAPS):
            from_others = from_keys + from_negatives - bag_beta * kernel.to_key(keys, examples.sizes)
            worth = bag_beta * (2 * from_others + bag_beta * kernel.diagonal)  # what each instance would add as a key
            best = examples.best(worth)
            gains = worth[best] - worth[keys]
            if gains.max() <= 1e-9 * abs(q):
                break
            for swapped in (gains > 0, np.arange(len(keys)) == gains.argmax()):
                new_keys = np.where(swapped, best, keys)
                moved = beta * swapped
                from_new_keys = from_keys + kernel.product(new_keys, moved) - kernel.product(keys, moved)
                new_q = beta @ (from_new_keys + 2 * from_negatives)[new_keys]
                if new_q > q:
                    break
            keys = new_keys
            from_keys = from_new_keys
            q = new_q
        return float(q), keys

    def _add(self, choice: np.ndarray, weight: float) -> None:
        self.choices = np.vstack([self.choices, choice])
        self.mu = np.append((1 - weight) * self.mu, weight)
        self.key_kernels.append(self.kernel.among(choice))

    def _set_kernel(self) -> None:
        """`sum mu_d K_d` is the kernel of the mu-weighted key instances, plus a correction among positive bags."""
        examples = self.examples
        n_positive = len(examples.positive)
        shares = np.bincount(self.choices.ravel(), np.repeat(self.mu, n_positive), len(examples.rows))
        used = np.flatnonzero(shares)
        owners = examples.owner[examples.rows[used]]
        mixing = scipy.sparse.csc_array((shares[used], (owners, used)), (n_positive, len(shares)))
        correction = np.zeros((n_positive, n_positive))
        for weight, block in zip(self.mu, self.key_kernels, strict=True):
            correction += weight * block
        for some, block in self.kernel.blocks(used):
            correction -= mixing[:, used[some]] @ (mixing @ block.T).T
        self.gram = MixedGram(self.gram.base, examples.owner, examples.weights(shares), correction)
