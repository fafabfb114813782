"""A `MixedGram` as the CPU back end reads it: through the shared matrix of its points."""

import numpy as np

from milgpu.solvers.mixtures import MixedGram
from milgpu.solvers.svm import host_loops
from milgpu.solvers.svm.host_gram import HostGram
from milgpu.solvers.workers import Workers


class HostMixture:
    """Offers what `Descent` needs of a `HostGram`. Weights sum to 1, so centring the points centres the examples."""

    stored = None

    def __init__(self, base: HostGram, gram: MixedGram) -> None:
        self.base, self.gram, self.kernel, self.cheap_rows = base, gram, base.kernel, base.cheap_rows

    def centred(self, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
        result = np.zeros((len(rows), len(columns)))
        (points, places, weights), (others, *rest) = self.gram.members(rows), self.gram.members(columns)
        for start in range(0, len(points), 256):
            some = slice(start, start + 256)
            tile = self.base.centred(points[some], others)
            within = np.arange(len(tile)), places[some], weights[some]
            host_loops.add_mixed(result, tile, *within, np.arange(len(others)), *rest)
        self.gram.add_extra(result, rows, columns)
        return result

    def block(self, rows: np.ndarray, workers: Workers) -> np.ndarray:
        if self.base.stored is None:
            return self.centred(rows, rows).astype(np.float32)
        block, members = np.zeros((len(rows), len(rows)), np.float32), self.gram.members(rows)
        host_loops.add_mixed(block, self.base.stored, *members, *members)
        self.gram.add_extra(block, rows, rows)
        return block

    def subtract(self, f: np.ndarray, rows: np.ndarray, change: np.ndarray, workers: Workers, exact: bool) -> None:
        whole, lowered = np.zeros(len(f)), np.zeros(self.base.n)
        whole[rows] = change
        self.base.subtract(lowered, np.arange(self.base.n), self.gram.expand(whole), workers, exact)
        f -= self.gram.contract(-lowered, whole)
