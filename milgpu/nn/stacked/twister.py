"""Torch's dropout masks on the CPU, from a Mersenne Twister (Matsumoto and Nishimura 1998) for each model.

Torch's own generator gives one number at a time, and its masks would add a quarter to a stacked step. Here a whole
state is advanced at once, in vector instructions.
"""

from collections.abc import Sequence

import numpy as np

from milgpu.runtime.compiling import compiled

WORDS = 624  # of 32 bits, in a state
LAG = 397
DRAWS = WORDS // 2  # of 64 bits, from a state
FRACTION = 2**53  # a uniform number is a draw modulo this, over this


class Twisters:
    """A generator for each model, as `torch.Generator().manual_seed(seed)` gives.

    Parameters
    ----------
    seeds : sequence of int
        Of 32 bits.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self.states = _first_states(np.array(seeds, np.int64))
        self.draws = np.empty((len(seeds), DRAWS), np.int64)
        self.used = np.full(len(seeds), DRAWS)

    def bernoulli(self, out: np.ndarray, bounds: np.ndarray, probabilities: np.ndarray) -> None:
        """Fill each model's rows of `out`, as `Tensor.bernoulli_` would.

        Parameters
        ----------
        out : bool ndarray of shape (rows, width)
        bounds : ndarray of shape (models + 1,)
            Of the models' rows.
        probabilities : ndarray of shape (models,)
            A model with a probability of 1 draws nothing.
        """
        _bernoulli(self.states, self.draws, self.used, out.reshape(-1), bounds * out.shape[1], probabilities)

    def integer(self, model: int) -> int:
        """A model's next 64 bits, as a signed integer."""
        if self.used[model] == DRAWS:
            _advance(self.states[model], self.draws[model])
            self.used[model] = 0
        self.used[model] += 1
        return int(self.draws[model, self.used[model] - 1])


@compiled()
def _first_states(seeds: np.ndarray) -> np.ndarray:
    states = np.empty((len(seeds), WORDS), np.uint32)
    for model in range(len(seeds)):
        word = seeds[model]
        for k in range(WORDS):
            states[model, k] = word
            word = (1812433253 * (word ^ (word >> 30)) + k + 1) & 0xFFFFFFFF
    return states


@compiled(inline=True)
def _twisted(word: np.uint32, following: np.uint32, lagged: np.uint32) -> np.uint32:
    joined = np.uint32((word & 0x80000000) | (following & 0x7FFFFFFF))
    return np.uint32(lagged ^ (joined >> 1) ^ (-(joined & 1) & 0x9908B0DF))


@compiled(inline=True)
def _tempered(word: np.uint32) -> np.uint32:
    word = np.uint32(word ^ (word >> 11))
    word = np.uint32(word ^ ((word << 7) & 0x9D2C5680))
    word = np.uint32(word ^ ((word << 15) & 0xEFC60000))
    return np.uint32(word ^ (word >> 18))


@compiled()
def _advance(state: np.ndarray, draws: np.ndarray) -> None:
    """Replace a state by the next, and `draws` by its outputs, joined in pairs."""
    for k in range(WORDS - LAG):
        state[k] = _twisted(state[k], state[k + 1], state[k + LAG])
    for k in range(WORDS - LAG, WORDS - 1):
        state[k] = _twisted(state[k], state[k + 1], state[k + LAG - WORDS])
    state[WORDS - 1] = _twisted(state[WORDS - 1], state[0], state[LAG - 1])
    for k in range(DRAWS):
        draws[k] = np.int64(_tempered(state[2 * k])) << 32 | np.int64(_tempered(state[2 * k + 1]))


@compiled()
def _bernoulli(
    states: np.ndarray,
    draws: np.ndarray,
    used: np.ndarray,
    out: np.ndarray,
    bounds: np.ndarray,
    probabilities: np.ndarray,
) -> None:
    for model in range(len(states)):
        rest = out[bounds[model] : bounds[model + 1]]
        if probabilities[model] == 1:
            rest[:] = True
            continue
        threshold = np.int64(np.ceil(probabilities[model] * FRACTION))
        while len(rest):
            if used[model] == DRAWS:
                _advance(states[model], draws[model])
                used[model] = 0
            fresh = draws[model, used[model] :]
            count = min(len(rest), len(fresh))
            for k in range(count):
                rest[k] = fresh[k] & (FRACTION - 1) < threshold
            used[model] += count
            rest = rest[count:]
