"""How many instances a micro-batch may hold."""

import logging
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from milgpu.runtime import processes
from milgpu.runtime.device import is_out_of_memory

log = logging.getLogger(__name__)
Result = TypeVar("Result")


class Budget:
    """A limit on the instances of a micro-batch, which halves each time that the GPU runs out of memory.

    Parameters
    ----------
    instances : int
        The limit to begin with.
    release : callable
        The last resort. It takes the bags off the device, and says whether there were any.
    """

    def __init__(self, instances: int, release: Callable[[], bool]) -> None:
        self.instances = instances
        self.release = release

    def reduce(self, sizes: np.ndarray) -> bool:
        """Note that bags of these sizes did not fit, and say whether to try them again.

        Halving is no use once each bag goes alone. And one of several processes cannot go back, since the others would
        not.
        """
        if processes.count() > 1:
            return False
        largest = min(self.instances, int(sizes.sum()))
        if len(sizes) == 1 or largest < np.sort(sizes)[:2].sum():
            return self.release()
        self.instances = largest // 2
        log.warning("the GPU ran out of memory; going on with max_instances=%d", self.instances)
        return True

    def retry(self, function: Callable[[], Result], sizes: np.ndarray) -> Result:
        """Call `function`, which works on bags of these sizes within this budget, until the memory suffices."""
        while True:
            try:
                return function()
            except RuntimeError as error:
                if not (is_out_of_memory(error) and self.reduce(sizes)):
                    raise
