"""Citation-kNN: nearest neighbours among bags, in both directions."""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags, micro_batches
from milgpu.core.rules import at_least, one_of
from milgpu.learners.base import Learner, parameter, with_parameters
from milgpu.runtime import monitor
from milgpu.solvers.distances import at_most, nearest_in_sets, row_blocks


@with_parameters
class CitationKNN(Learner):
    """A bag's references and citers vote, and its score is `log((positive votes + 1) / (negative votes + 1))`.

    Two bags are as far apart as their nearest instances. The references are the `k` nearest training bags, and the
    citers those that would have this bag among their `citers` nearest. Bags at the same distance all count.
    Bag weights have no meaning for it.

    Attributes
    ----------
    instances_ : ndarray of shape (instances, features)
        All the training instances, scaled.
    sizes_, labels_ : ndarray of shape (bags,)
    reach_ : ndarray of shape (bags,)
        The squared distance within which each training bag cites a query.

    References
    ----------
    Wang and Zucker, "Solving the multiple-instance problem: a lazy learning approach", ICML 2000.
    """

    k: int = parameter(
        default=3, kw_only=False, allowed=at_least(1), search=[1, 3, 5, 7], help="The number of references."
    )
    citers: int | None = parameter(
        default=None, allowed=at_least(0) | one_of(None), help="How many bags each training bag cites; None is `k`."
    )
    scale: str | None = parameter(default="auto_minmax")

    def _cut_folds(self, sizes: np.ndarray) -> tuple[int, int]:
        """Half of the bags, since scoring costs as much as the fit."""
        return 2, 1

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        self.instances_ = bags.x.cpu().numpy().copy()
        self.sizes_ = bags.sizes
        self.labels_ = y
        cited = min(self.k if self.citers is None else self.citers, len(bags) - 1)
        if cited == 0:
            self.reach_ = np.full(len(bags), -1.0)
        else:  # the nearest bag is the bag itself
            reach = [_kth_smallest(distances, cited + 1) for distances in self._distances(bags)]
            self.reach_ = torch.cat(reach).cpu().numpy()

    def compute_scores(self, bags: Bags, levels: Sequence[str]) -> dict[str, Tensor]:
        """An instance scores as a bag of one. Both levels come from one pass over the distances."""
        if "bag" not in levels:
            return {"instance": self.compute_scores(bags.singletons(), ["bag"])["bag"]}
        of_instances: list[Tensor] = []
        on_instances = (lambda block: of_instances.append(self._vote(block))) if "instance" in levels else None
        scores = {"bag": torch.cat([self._vote(distances) for distances in self._distances(bags, on_instances)])}
        return scores | {"instance": torch.cat(of_instances)} if of_instances else scores

    def _vote(self, distances: Tensor) -> Tensor:
        """The scores of some queries, from their squared distances of shape (queries, training bags)."""
        reach = torch.tensor(self.reach_).to(distances.device)
        one_hot = torch.tensor(np.eye(2)[self.labels_]).to(distances.device)
        references = at_most(distances, _kth_smallest(distances, min(self.k, len(reach)))[:, None])
        citers = at_most(distances, reach)
        votes = (references.double() + citers) @ one_hot
        return ((votes[:, 1] + 1) / (votes[:, 0] + 1)).log()

    def _distances(self, bags: Bags, on_instances: Callable[[Tensor], None] | None = None) -> Iterator[Tensor]:
        """Squared distances of shape (some of these bags, training bags), until all these bags have been covered.

        `on_instances` is called with those of the instances, a block of rows at a time.
        """
        train = Bags(self.instances_, self.sizes_).to(bags.device)
        rows_in_a_block = next(row_blocks(len(bags.x), len(train.x), bags.device)).stop
        with monitor.progress("distances", bags.n_instances) as advance:
            for chosen in micro_batches(np.arange(len(bags)), bags.sizes, 16 * rows_in_a_block):
                queries = bags[chosen]
                least = queries.x.new_full((len(queries), len(train)), torch.inf)
                for rows, block in nearest_in_sets(queries.x, train.x, train.index, len(train)):
                    least.scatter_reduce_(0, queries.index[rows, None].expand_as(block), block, "amin")
                    if on_instances is not None:
                        on_instances(block)
                    advance(len(block))
                yield least


def _kth_smallest(distances: Tensor, k: int) -> Tensor:
    return distances.topk(k, dim=1, largest=False).values[:, -1]
