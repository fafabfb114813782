"""A few steps on small made-up bags, by which a new network learns to look at the novel instances of large ones."""

import numpy as np
import torch

from milgpu.core.bags import Bags
from milgpu.nn.network import MILNetwork

STEPS = 60
BAGS = 16  # in a step, of which half are positive
SIZE = 16
LR = 3e-3


@torch.enable_grad()
def train_on_guesses(network: MILNetwork, instances: Bags, is_novel: np.ndarray, seed: int) -> None:
    """Train a network in place, on bags of ordinary instances and on such bags with one novel instance.

    Parameters
    ----------
    network : MILNetwork
        For two classes, on the host.
    instances : Bags
        Of one instance each, as the network takes them.
    is_novel : bool ndarray of shape (instances,)
    seed : int
    """
    rng = np.random.default_rng(seed)
    y = torch.arange(BAGS) % 2
    optimizer = torch.optim.Adam(network.parameters(), LR, fused=True)
    network.eval()
    for _ in range(STEPS):
        rows = rng.choice(np.flatnonzero(~is_novel), (BAGS, SIZE))
        rows[1::2, 0] = rng.choice(np.flatnonzero(is_novel), BAGS // 2)
        bags = instances[rng.permuted(rows, axis=1).ravel()].regrouped(np.full(BAGS, SIZE), np.arange(BAGS))
        network.losses(bags, y).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    network.train()
