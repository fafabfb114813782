"""How many instances a micro-batch may hold."""

import logging
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch

from milgpu.runtime import processes

log = logging.getLogger(__name__)
Result = TypeVar("Result")


class Budget:
    """A limit on the instances of a micro-batch, which halves each time that the GPU runs out of memory.

    Parameters
    ----------
    instances : int
        The limit to begin with.
    """

    def __init__(self, instances: int) -> None:
        self.instances = instances

    def halve(self, sizes: np.ndarray) -> bool:
        """Note that bags of these sizes did not fit, and say whether to try them again.

        That is no use once each bag goes alone. Nor can one of several processes go back, since the others would not.
        """
        largest = min(self.instances, int(sizes.sum()))
        if len(sizes) == 1 or largest < np.sort(sizes)[:2].sum() or processes.count() > 1:
            return False
        self.instances = largest // 2
        log.warning("the GPU ran out of memory; going on with max_instances=%d", self.instances)
        return True

    def retry(self, function: Callable[[], Result], sizes: np.ndarray) -> Result:
        """Call `function`, which works on bags of these sizes within this budget, until the memory suffices."""
        while True:
            try:
                return function()
            except torch.OutOfMemoryError:
                if not self.halve(sizes):
                    raise
