"""The loop over epochs for many networks: dealing them into stacks and threads, early stopping and checkpoints."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import torch

from milgpu.runtime import monitor
from milgpu.runtime.threads import Workers, single_threaded_blas, single_threaded_torch
from milgpu.storage import checkpoints
from milgpu.training.stacked.device import DeviceStack
from milgpu.training.stacked.stack import Losses, Stack
from milgpu.training.trainer import Run

HOST_STACK = 10  # the most models in a stack on the CPU; more would gain little, and outgrow the cache
PYTHON_WORK = 8e6  # a forward pass of this many products makes a step whose arithmetic takes as long as its Python
SHARED_WORK = 4 * PYTHON_WORK  # from here on, threads gain by sharing the operations of one network

Epochs = Callable[[list[Stack]], list[Losses]]


def fit_together(runs: Sequence[Run], shapes: Sequence[Hashable]) -> None:
    """Do for each run what its `fit` would.

    Parameters
    ----------
    runs : sequence of Run
        On one device. See `Stack` for what else they must be like.
    shapes : sequence of hashable
        One for each run. Runs with equal ones may share a stack.
    """
    if runs[0].trainer.device.type != "cpu":
        _fit_stacks(runs, shapes, lambda stacks: [stack.epoch() for stack in stacks], threads=1, most=len(runs))
        return
    work = float(np.mean([_step_work(run) for run in runs]))
    if len(runs) < torch.get_num_threads() and work > len(runs) * SHARED_WORK:
        for run in runs:
            run.fit()
        return
    # Only one thread at a time can run Python. With more than this, they would wait for their turns.
    useful = math.ceil(math.sqrt(len(runs) * work / PYTHON_WORK))
    threads = min(torch.get_num_threads(), len(runs), useful)
    with _on_threads(threads) as run_epochs:
        _fit_stacks(runs, shapes, run_epochs, threads, HOST_STACK)


def _step_work(run: Run) -> float:
    """The multiplications in the forward pass of an average batch."""
    trainer = run.trainer
    rows = trainer.feed.bags.sizes.mean() * min(trainer.plan.batch_size, len(run.train))
    return rows * sum(parameter.numel() for parameter in trainer.network.parameters())


def _fit_stacks(runs: Sequence[Run], shapes: Sequence[Hashable], run_epochs: Epochs, threads: int, most: int) -> None:
    """When a stack has become wasteful, the models that have not stopped are dealt into new ones."""
    store = checkpoints.current()
    for run in runs:
        run.trainer.resume(run.name)
        run.trainer.update_baseline(run.train, run.validation)
    shapes = [(shape, _buffers(run)) for run, shape in zip(runs, shapes, strict=True)]
    at_a_time = None if runs[0].trainer.device.type == "cpu" else 1  # see `Graphs`
    stacks: list[Stack] = []
    unsaved: set[Run] = set()
    with monitor.progress("epochs", sum(run.trainer.plan.epochs for run in runs)) as advance, ExitStack() as alive:
        advance(sum(len(run.trainer.history) for run in runs))
        while not all(run.trainer.finished for run in runs):
            if not stacks or any(stack.is_wasteful for stack in stacks):
                alive.close()
                stacks.clear()  # before the new ones take their memory
                dealt = _deal(runs, shapes, threads, most)[:at_a_time]
                stacks += [alive.enter_context(closing(new_stack(alike))) for alike in dealt]
            for losses in run_epochs(stacks):
                for run, (training_loss, validation_loss) in losses.items():
                    with monitor.section(run.section):
                        run.trainer.record(training_loss, validation_loss, len(run.validation) > 0)
                unsaved.update(losses)
                advance(len(losses))
            if store and store.due():
                while unsaved:
                    run = unsaved.pop()
                    run.trainer.save(run.name)
    for run in runs:
        run.trainer.restore_best()


def new_stack(runs: Sequence[Run]) -> Stack:
    """The kind of stack that suits the runs' device."""
    if runs[0].trainer.device.type != "cpu":
        return DeviceStack(runs)
    from milgpu.training.stacked.host import HostStack

    return HostStack(runs)


def _buffers(run: Run) -> str:
    """A stack computes with its first network's buffers, so the others must have the same."""
    return repr([buffer.tolist() for buffer in run.trainer.network.buffers()])


def _deal(runs: Sequence[Run], shapes: Sequence[Hashable], threads: int, most: int) -> list[list[Run]]:
    """The unfinished runs as stacks of one shape and at most `most` models, as many for each thread."""
    by_shape: dict[Hashable, list[Run]] = {}
    for run, shape in zip(runs, shapes, strict=True):
        if not run.trainer.finished:
            by_shape.setdefault(shape, []).append(run)
    dealt = []
    for alike in by_shape.values():
        count = min(len(alike), threads * math.ceil(len(alike) / (threads * most)))
        dealt += [alike[first::count] for first in range(count)]
    return dealt


@contextmanager
def _on_threads(threads: int) -> Iterator[Epochs]:
    """A context that gives the function which runs an epoch of each stack on the CPU.

    A stack's operations are too small to share among threads, so each thread takes whole stacks. The caller's thread
    only waits: the others have floating-point settings of their own, which end with them.
    """

    def epoch(stack: Stack) -> Losses:
        # The moments and weights of dead units decay into subnormal numbers, on which some CPUs are very slow.
        torch.set_flush_denormal(True)
        with single_threaded_torch():
            return stack.epoch(workers.check)

    with single_threaded_blas(), single_threaded_torch(), Workers(threads) as workers:
        yield lambda stacks: workers.map_aside(epoch, stacks)
