"""How far each instance lies from all that the negative bags hold.

In a large bag, a learner that starts from nothing sees its few positive instances only through the bag's mean. It then
learns whatever else tells the bags apart, such as their patients. The most novel instances are a better first guess.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from milgpu.core.annotations import true_bags
from milgpu.core.bags import Bags
from milgpu.core.blocks import in_blocks
from milgpu.core.metrics import BINARY_METRICS
from milgpu.core.segments import bag_argmax

Scaling = Callable[[Tensor], Tensor]

LARGE_BAG = 50  # instances. In smaller ones the usual start finds the positive instances.
CENTRES = 32
REFERENCE_ROWS = 4096  # of the negative bags, to which the centres are fitted
STEPS = 8  # of Lloyd's algorithm
WITNESSES = 5  # the most that are guessed in a bag
BAG_FOR_WITNESS = 20  # instances, for each of those
LEAST_Z = 1.0  # of the evidence that novelty goes with the label


def are_large(sizes: np.ndarray) -> bool:
    """Whether bags of these sizes may need a start from their novel instances."""
    return bool(len(sizes) and np.median(sizes) >= LARGE_BAG)


def reference_rows(bags: Bags, negative: np.ndarray) -> np.ndarray:
    """The indices of a sample of the rows of some bags, in a random order that is the same every time."""
    rows = bags.rows_of(negative)
    return rows[np.random.default_rng(0).choice(len(rows), min(len(rows), REFERENCE_ROWS), replace=False)]


def novelty(x: Tensor, reference_rows: np.ndarray, scaled: Scaling = lambda x: x) -> Tensor:
    """Each row's squared distance from the nearest k-means centre of some of the rows. A gap counts as zero.

    Parameters
    ----------
    x : tensor of shape (rows, features)
    reference_rows : int ndarray
        In a random order, since the first are the first centres.
    scaled : callable, optional
        Scales some of the rows, if they are not scaled yet.

    Returns
    -------
    tensor of shape (rows,)
    """
    x = x.detach()
    reference = scaled(x[torch.from_numpy(reference_rows).to(x.device)]).nan_to_num()
    centres = reference[:CENTRES]
    for _ in range(STEPS):
        nearest = torch.cdist(reference, centres).argmin(1, keepdim=True)
        members = (nearest == torch.arange(len(centres), device=x.device)).to(reference.dtype)
        counts = members.sum(0)[:, None]
        centres = torch.where(counts > 0, members.T @ reference / counts.clamp_min(1), centres)
    return in_blocks(lambda block: torch.cdist(scaled(block).nan_to_num(), centres).amin(1).square(), x)


class Guesses(NamedTuple):
    """The indices of some rows, and whether each is a novel one of a positive bag, or any one of a negative bag."""

    rows: np.ndarray
    is_novel: np.ndarray


def guess_instances(bags: Bags, y: np.ndarray, train: np.ndarray, scaled: Scaling = lambda x: x) -> Guesses | None:
    """Guess that each positive bag's few most novel instances are positive.

    Parameters
    ----------
    bags : Bags
    y : ndarray of shape (bags,)
        1 or 0.
    train : ndarray
        The indices of the bags to draw on.
    scaled : callable, optional
        Scales some of the rows, if they are not scaled yet.

    Returns
    -------
    Guesses or None
        None if the bags are small, or if those instances are no more novel than the negative bags' most novel.
    """
    train = true_bags(bags, train)
    is_positive = y[train] == 1
    if not are_large(bags.sizes[train]) or is_positive.all() or not is_positive.any():
        return None
    ordinary = reference_rows(bags, train[~is_positive])
    most_novel, distances = _highest_of_bags(novelty(bags.x, ordinary, scaled), bags, train)
    is_guessed = np.arange(WITNESSES) < np.maximum(bags.sizes[train, None] // BAG_FOR_WITNESS, 1)
    if _rank_sum_z(distances.cpu().numpy().mean(1, where=is_guessed), is_positive) < LEAST_Z:
        return None
    rows = np.concatenate([ordinary, most_novel.cpu().numpy()[is_guessed & is_positive[:, None]]])
    return Guesses(rows, np.arange(len(rows)) >= len(ordinary))


def _highest_of_bags(values: Tensor, bags: Bags, chosen: np.ndarray) -> tuple[Tensor, Tensor]:
    """The rows of some bags' highest values, and those values, of shape (chosen, `WITNESSES`). It overwrites them."""
    rows = []
    highest = []
    for _ in range(WITNESSES):
        rows.append(bag_argmax(values, bags))
        highest.append(values[rows[-1]])
        values.index_fill_(0, rows[-1], -1.0)
    index = torch.from_numpy(chosen).to(values.device)
    return torch.stack(rows, 1)[index], torch.stack(highest, 1)[index].float()


def _rank_sum_z(values: np.ndarray, is_positive: np.ndarray) -> float:
    """By how many standard errors the positives' values rank above the others', in Mann and Whitney's test."""
    n_positive, n_negative = is_positive.sum(), (~is_positive).sum()
    auc = BINARY_METRICS["auc"](is_positive.astype(np.int64), values)
    return float((auc - 0.5) * np.sqrt(12 * n_positive * n_negative / (len(values) + 1)))
