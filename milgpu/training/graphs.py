"""Steps as CUDA graphs. A small network's step is a hundred short kernels, and the host launches a graph as one."""

import threading
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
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


class Graphs:
    """Runs steps by replaying them, where the device can and a replay has been seen to do what the step does.

    A thread must `close` one before it makes the next. Its graphs all use one workspace of cuBLAS, which torch frees
    along with any of them.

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

    def close(self) -> None:
        """Free the graphs. Any further steps are eager."""
        self._record = None
        self._replays.clear()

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
        self.close()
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
    return _CudaRecorder(device) if device.type == "cuda" else None


class _CudaRecorder:
    """Its graphs share one pool of memory. That is safe in any order, since none reads what another has left there."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._pool = torch.cuda.graph_pool_handle()
        self._is_first = True

    def __call__(self, step: Step) -> Step:
        graph = torch.cuda.CUDAGraph()
        with _capturing:
            self._make_room()
            graph.capture_begin(self._pool, capture_error_mode="thread_local")  # the feed's readers go on meanwhile
            try:
                step()
            except BaseException:
                with suppress(RuntimeError):  # which would only say that there was an error
                    self._end(graph)
                raise
            self._end(graph)
        return graph.replay

    def _make_room(self) -> None:
        """A capture can neither use nor free what torch has cached: the eager step's memory, and earlier pools."""
        free, _ = torch.cuda.mem_get_info(self._device)
        cached = torch.cuda.memory_reserved(self._device) - torch.cuda.memory_allocated(self._device)
        if self._is_first or cached > free:
            torch.cuda.empty_cache()
        self._is_first = False

    def _end(self, graph: torch.cuda.CUDAGraph) -> None:
        """End a capture. After one that CUDA rejects, torch's allocator and generator may think that it goes on."""
        try:
            graph.capture_end()
        except RuntimeError:
            with suppress(RuntimeError):  # if this version of torch has told the allocator itself
                torch._C._cuda_endAllocateToPool(self._device.index, self._pool)
            trivial = torch.cuda.CUDAGraph()  # whose end releases the generator
            trivial.capture_begin(capture_error_mode="thread_local")
            torch.zeros(1, device=self._device)
            trivial.capture_end()
            raise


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
