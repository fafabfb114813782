"""Wang and Zucker, "Solving the multiple-instance problem: a lazy learning approach" (ICML 2000)."""

from collections.abc import Iterator
from dataclasses import field
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags, micro_batches
from milgpu.core.rules import Rule, at_least, one_of
from milgpu.learners.base import Learner, with_parameters
from milgpu.solvers.distances import at_most, nearest_in_sets, row_blocks


@with_parameters
class CitationKNN(Learner):
    """A bag's references and citers vote, and its score is `log((positive votes + 1) / (negative votes + 1))`.

    Two bags are as far apart as their nearest instances. The references are the `k` nearest training bags, and the
    citers those that would have this bag among their `citers` nearest. Bags at the same distance all count.

    Parameters
    ----------
    k : the number of references.
    citers : None for as many as `k`.
    """

    k: int = field(default=3, kw_only=False)
    citers: int | None = None
    scale: str | None = "minmax"
    _rules: ClassVar[dict[str, Rule]] = Learner._rules | {"k": at_least(1), "citers": at_least(0) | one_of(None)}
    _batched = frozenset({"k", "citers"})

    def _fit(self, bags: Bags, y: np.ndarray) -> None:
        self.instances_, self.sizes_, self.labels_ = bags.x.cpu().numpy(), bags.sizes, y
        # A bag's distance of 0 from itself takes the first place.
        place = min(self.k if self.citers is None else self.citers, len(bags) - 1) + 1
        reach = torch.cat([_smallest(distances, place) for distances in self._distances(bags)])
        self.reach_ = reach.cpu().numpy() if place > 1 else np.full(len(bags), -1.0)

    def _score_bags(self, bags: Bags) -> Tensor:
        reach = torch.tensor(self.reach_).to(bags.device)
        classes, scores = torch.tensor(np.eye(2)[self.labels_]).to(bags.device), []
        for distances in self._distances(bags):
            references = at_most(distances, _smallest(distances, min(self.k, len(reach)))[:, None])
            votes = (references.double() + at_most(distances, reach)) @ classes
            scores.append(((votes[:, 1] + 1) / (votes[:, 0] + 1)).log())
        return torch.cat(scores)

    def _distances(self, bags: Bags) -> Iterator[Tensor]:
        """Squared, from some of these bags at a time to every training bag."""
        train = Bags(self.instances_, self.sizes_).to(bags.device)
        budget = 16 * next(row_blocks(len(bags.x), len(train.x), bags.device)).stop
        for chosen in micro_batches(np.arange(len(bags)), bags.sizes, budget):
            some = bags[chosen]
            least = some.x.new_full((len(some), len(train)), torch.inf)
            for rows, block in nearest_in_sets(some.x, train.x, train.index, len(train)):
                least.scatter_reduce_(0, some.index[rows, None].expand_as(block), block, "amin")
            yield least


def _smallest(distances: Tensor, place: int) -> Tensor:
    return distances.topk(place, dim=1, largest=False).values[:, -1]
