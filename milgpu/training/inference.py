"""Scoring and embedding bags with a trained network, a micro-batch at a time."""

from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.core.targets import Target
from milgpu.nn.network import MILNetwork, widened
from milgpu.runtime import monitor
from milgpu.runtime.randomness import Stream
from milgpu.storage.fingerprint import fingerprint
from milgpu.training.feed import Feed
from milgpu.training.pieces import in_pieces
from milgpu.training.structure import has_unknown_parts

ROUNDING = 1e-5  # how far apart the scores of two copies of a bag may be


def score(network: MILNetwork, feed: Feed, target: Target, bags_only: bool) -> dict[str, np.ndarray]:
    """Score all the bags of a feed. Copies of a bag get exactly the same scores.

    Parameters
    ----------
    network : MILNetwork
        In evaluation mode, on the feed's device.
    feed : Feed
    target : Target
        Turns logits into scores.
    bags_only : bool
        Whether to leave out the instances' scores and attention.

    Returns
    -------
    dict from str to ndarray
        Under "bag" of shape (bags, ...), and under "instance" and "attention" of shape (instances, ...).
    """
    bags = feed.bags
    scores = raw_scores(network, feed, target, bags_only)
    first = first_copies(bags, scores["bag"].reshape(len(bags), -1)[:, 0])
    return {name: values[first if name == "bag" else bags.rows_of(first)] for name, values in scores.items()}


@torch.no_grad()
def raw_scores(network: MILNetwork, feed: Feed, target: Target, bags_only: bool) -> dict[str, np.ndarray]:
    """`score`, where copies of a bag may differ by rounding."""
    with Stream(0).redirected() if has_unknown_parts(network) else nullcontext(), in_pieces(network):
        return feed.retry(lambda: _score_in_turn(network, feed, target, bags_only), feed.bags.sizes)


def _score_in_turn(network: MILNetwork, feed: Feed, target: Target, bags_only: bool) -> dict[str, np.ndarray]:
    bags = feed.bags
    parts: dict[str, list[Tensor]] = {}
    with monitor.progress("scoring", len(bags)) as advance:
        for some, _ in feed(feed.micro_batches(np.arange(len(bags)))):
            outputs = {"bag": network(some)} if bags_only else network.explain(some)._asdict()
            for name, values in outputs.items():
                if values is not None:
                    values = values.double() if name == "attention" else target.scores(values.double())
                    parts.setdefault(name, []).append(values.cpu())
            advance(len(some))
    return {name: torch.cat(values).numpy() for name, values in parts.items()}


@torch.no_grad()
def embed(network: MILNetwork, feed: Feed, level: str) -> np.ndarray:
    """The embeddings of all a feed's bags, or of their instances: the `level` is "bag" or "instance"."""
    bags = feed.bags

    def in_turn() -> np.ndarray:
        parts = []
        with monitor.progress("embedding", len(bags)) as advance:
            for some, _ in feed(feed.micro_batches(np.arange(len(bags)))):
                parts.append(widened(getattr(network.embed(some), level)).cpu())
                advance(len(some))
        return torch.cat(parts).numpy()

    with Stream(0).redirected() if has_unknown_parts(network) else nullcontext(), in_pieces(network):
        return feed.retry(in_turn, bags.sizes)


def first_copies(bags: Bags, scores: np.ndarray) -> np.ndarray:
    """For each bag, the index of the first bag with the same rows, and the same attributes of those.

    A matrix product may round a row by its position in the matrix. Left so, copies would be ranked by where they
    stand, and a model that has learnt nothing would not have an AUC of one half.

    Parameters
    ----------
    bags : Bags
    scores : ndarray of shape (bags,)
        Only bags whose sizes agree and whose scores nearly do are read.

    Returns
    -------
    ndarray of shape (bags,)
    """
    order = np.lexsort((scores, bags.sizes))
    ranked = scores[order]
    same_size = np.diff(bags.sizes[order]) == 0
    near = same_size & np.isclose(ranked[:-1], ranked[1:], rtol=ROUNDING, atol=ROUNDING)
    first = np.arange(len(bags))
    seen: dict[str, int] = {}
    for bag in np.union1d(order[:-1][near], order[1:][near]).tolist():
        attrs = [values[bags.rows_of([bag])] for values in bags.stored_instance_attrs.values()]
        first[bag] = seen.setdefault(fingerprint(bags[bag], *attrs), bag)
    return first
