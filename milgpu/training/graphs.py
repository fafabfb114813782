"""Steps as CUDA graphs. A small network's step is a hundred short kernels, and the host launches a graph as one."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeAlias

import torch
from torch import Tensor

from milgpu.runtime.device import is_out_of_memory

Step: TypeAlias = Callable[[], None]
Recorder: TypeAlias = Callable[[Step], Step]  # from a step to its replay; the step has no effect

TOLERANCE = 0.05  # by what share of a step's change a replay may miss it. A fault misses it by about the whole.

_failed: set[torch.device] = set()
_capturing = threading.Lock()  # torch allows a process one capture at a time
_of_thread = threading.local()
_broken_graphs: list[torch.cuda.CUDAGraph] = []  # torch's allocator may still refer to one whose capture failed


class Graphs:
    """Runs steps by replaying them, where the device can and a replay has been seen to do what the step does.

    Parameters
    ----------
    device : torch.device
    state : sequence of tensors
        All that a step writes to and that outlives it.
    """

    def __init__(self, device: torch.device, state: Sequence[Tensor]) -> None:
        self.device = device
        self.state = state
        self._record = None if device in _failed else recorder_for(device)
        self._replays: dict[Hashable, Step] = {}

    @contextmanager
    def running(self) -> Iterator[None]:
        """The context of `run`. A capture needs a stream that is not the default one, and autograd on this thread."""
        with _on_side_stream(self.device), torch.autograd.set_multithreading_enabled(False):
            yield

    def run(self, key: Hashable, step: Step) -> None:
        """Take a step. Those with equal keys must be the same operations on the same tensors."""
        if key in self._replays:
            self._replays[key]()
        elif self._record is None:
            step()
        else:
            self._first_run(key, step, self._record)

    def _first_run(self, key: Hashable, step: Step, record: Recorder) -> None:
        """The real step comes first, since it loads the kernels. Then its replay is tried from the same start."""
        before = [values.clone() for values in self.state]
        step()
        after = [values.clone() for values in self.state]
        self._restore(before)
        try:
            replay = record(step)
            replay()
            if not _agree(self.state, after, before):
                raise RuntimeError("a replay differed from its step")
            self._replays[key] = replay
        except RuntimeError as error:
            self._give_up(error)
        self._restore(after)

    def _restore(self, saved: Sequence[Tensor]) -> None:
        for values, own in zip(self.state, saved, strict=True):
            values.copy_(own)

    def _give_up(self, error: RuntimeError) -> None:
        self._record = None
        self._replays.clear()
        if not is_out_of_memory(error):  # which need not happen to the next networks
            _failed.add(self.device)
        message = f"CUDA graphs cannot be used here ({error!r:.200}), so networks train more slowly"
        warnings.warn(message, stacklevel=1)


def _agree(found: Sequence[Tensor], expected: Sequence[Tensor], before: Sequence[Tensor]) -> bool:
    """Whether two runs of a step made the same changes. What the true step has left infinite or NaN does not count."""
    verdicts = []
    for replayed, stepped, start in zip(found, expected, before, strict=True):
        is_finite = stepped.isfinite() & start.isfinite()
        error, change = (torch.where(is_finite, other - stepped, 0).double().norm() for other in (replayed, start))
        verdicts.append(error <= TOLERANCE * change)
    return bool(torch.stack(verdicts).all())


def recorder_for(device: torch.device) -> Recorder | None:
    """What captures the steps of one `Graphs`, if the device has graphs."""
    return _CudaRecorder() if device.type == "cuda" else None


class _CudaRecorder:
    """Its graphs share one pool of memory. That is safe in any order, since none leaves a result there."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._is_first = True

    def __call__(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        with _capturing:
            if self._is_first:  # the pools of earlier graphs are not used again, and a capture cannot free them
                torch.cuda.empty_cache()
                self._is_first = False
            _broken_graphs.append(graph)
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # the feed's readers go on meanwhile
            try:
                step()
            finally:
                graph.capture_end()
                _broken_graphs.pop()
        return graph.replay


@contextmanager
def _on_side_stream(device: torch.device) -> Iterator[None]:
    """Inside, work follows that of the current stream, which follows it in turn.

    A thread keeps its side stream, since torch caches memory and a workspace for each.
    """
    if device.type != "cuda":
        yield
        return
    streams = vars(_of_thread).setdefault("streams", {})
    if device not in streams:
        streams[device] = torch.cuda.Stream(device)
    side = streams[device]
    current = torch.cuda.current_stream(device)
    side.wait_stream(current)
    try:
        with torch.cuda.device(device), torch.cuda.stream(side):
            yield
    finally:
        current.wait_stream(side)
