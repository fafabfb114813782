"""The neighbours of each instance by its `coords`.

An instance's neighbours are the 2 nearest of its bag on a line, the 8 nearest in a plane and the 26 nearest in space,
with any that are just as near as the last. None is much farther than is usual in the bag. A distance is the greatest
difference in any coordinate. So on a grid the neighbours are the cells that touch, nothing is joined across a gap, and
neither the unit nor the order of the rows matters.

An instance whose position is unknown has no neighbours. In a bag that was merged from several slides, each slide has
its own plane.
"""

from hashlib import blake2b
from typing import NamedTuple

import numpy as np
import scipy.sparse
from scipy.spatial import KDTree

from milgpu.core.bags import Bags
from milgpu.runtime.errors import InputError

REACH = 1.5  # times a bag's usual distance to the last neighbour. A grid's next cells are twice as far.
TIE = 1 + 1e-6  # distances within this ratio are equal
REMEMBERED_BYTES = 2**29  # of graphs
SOURCE = "source"  # the attribute that numbers the bags which were merged into one


class _Graph(NamedTuple):
    """Each instance's number of neighbours, and those of one instance after another, by their rows in the bag."""

    counts: np.ndarray
    neighbours: np.ndarray


def _graph(coords: np.ndarray) -> _Graph:
    """From one bag's coordinates, of shape (size, 1 to 3). An instance without a neighbour is its own."""
    size = len(coords)
    known = np.flatnonzero(np.isfinite(coords).all(1))
    if len(known) < size:
        return _with_unknown(_graph(coords[known]) if len(known) else None, known, size)
    n_wanted = min(3 ** int(np.count_nonzero(np.ptp(coords, axis=0))) - 1, size - 1)
    if not n_wanted:
        return _Graph(np.ones(size, np.int32), np.arange(size, dtype=np.int32))
    distances, rows = KDTree(coords).query(coords, min(2 * n_wanted + 1, size), p=np.inf)
    # On a small grid most cells lie at the border, where the last neighbour is farther than a cell that touches.
    usual = np.quantile(distances[:, n_wanted], 0.25, method="lower")
    radius = np.minimum(TIE * distances[:, n_wanted], REACH * usual)
    is_near = (distances <= radius[:, None]) & (rows != np.arange(size)[:, None])
    is_alone = ~is_near.any(1)
    rows[is_alone, 0] = np.flatnonzero(is_alone)
    is_near[is_alone, 0] = True
    return _Graph(is_near.sum(1, np.int32), rows[is_near].astype(np.int32))


def _with_unknown(of_known: _Graph | None, known: np.ndarray, size: int) -> _Graph:
    """The graph of a bag, from that of its rows whose positions are `known`."""
    counts = np.ones(size, np.int32)
    if of_known is None:
        return _Graph(counts, np.arange(size, dtype=np.int32))
    counts[known] = of_known.counts
    neighbours = np.arange(size, dtype=np.int32).repeat(counts)
    neighbours[np.isin(neighbours, known)] = known[of_known.neighbours]
    return _Graph(counts, neighbours)


def check_coords(bags: Bags, user: str) -> None:
    """Refuse bags without positions, in the name of whatever needs them."""
    if "coords" not in bags.stored_instance_attrs:
        raise InputError(
            f"{user} needs each instance's position, and these bags have none; name its columns with coords= "
            "(dataset.coords), or use bags.with_coords. An `augment` that changes a bag's size drops them"
        )


class Neighbours:
    """Finds the neighbours in bags. It can remember them for the bags that come again, as in every epoch."""

    def __init__(self) -> None:
        self._graphs: dict[bytes, _Graph] = {}
        self._n_bytes = 0

    def means(self, bags: Bags, remember: bool = False) -> scipy.sparse.csr_array:
        """The matrix of shape (instances, instances) that gives each instance the mean of its neighbours' values."""
        all_coords = bags.stored_instance_attrs["coords"].detach().cpu().double().numpy()
        starts = bags.starts
        if bags.has_instance_attr(SOURCE):
            starts = np.union1d(starts, np.flatnonzero(np.diff(bags.stored_instance_attrs[SOURCE].cpu().numpy())) + 1)
        graphs = [self._graph(coords, remember) for coords in np.split(all_coords, starts[1:])]
        counts = np.concatenate([graph.counts for graph in graphs])
        columns = np.concatenate([graph.neighbours + start for graph, start in zip(graphs, starts, strict=True)])
        shape = (len(counts), len(counts))
        return scipy.sparse.csr_array(((1 / counts).repeat(counts), columns, np.append(0, counts.cumsum())), shape)

    def _graph(self, coords: np.ndarray, remember: bool) -> _Graph:
        key = blake2b(coords.tobytes(), digest_size=16, person=bytes([coords.shape[1]])).digest()
        graph = self._graphs.get(key) or _graph(coords)
        if remember and key not in self._graphs and self._n_bytes < REMEMBERED_BYTES:
            self._graphs[key] = graph
            self._n_bytes += graph.counts.nbytes + graph.neighbours.nbytes
        return graph
