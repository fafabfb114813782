"""Fits that run side by side, each in a thread, and whose calls of a solver are answered as one batch.

A learner need not know: it calls the solver as it would alone, and the call returns when the batch is solved.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import Any, TypeVar

import torch

from milgpu.runtime.device import is_out_of_memory

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class _Call:
    solver: Callable[[list[Any]], None]
    request: Any
    reply: Future[str | None] = field(default_factory=Future)  # the message, if the GPU ran out of memory


_inbox: ContextVar[SimpleQueue[_Call | None] | None] = ContextVar("inbox", default=None)  # None says "I have ended"


def solve_with_others(solver: Callable[[list[Item]], None], request: Item) -> None:
    """Call `solver([request])`. Inside `gathered`, the list has the requests of the other threads too."""
    inbox = _inbox.get()
    if inbox is None:
        solver([request])
        return
    call = _Call(solver, request)
    inbox.put(call)
    lack_of_memory = call.reply.result()
    if lack_of_memory is not None:
        raise torch.OutOfMemoryError(lack_of_memory)


def gathered(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """`function(item)` for all items at once. Whenever all wait in `solve_with_others`, this thread calls the solver.

    An error of the solver is raised in each thread that waited for it.
    """
    inbox: SimpleQueue[_Call | None] = SimpleQueue()
    all_started: Future[None] = Future()

    def member(item: Item) -> Result:
        all_started.result()
        _inbox.set(inbox)
        try:
            return function(item)
        finally:
            inbox.put(None)

    with ThreadPoolExecutor(len(items), "milgpu-fit") as threads:
        waiting: list[_Call] = []
        running = len(items)
        try:
            outcomes = [threads.submit(copy_context().run, member, item) for item in items]
            all_started.set_result(None)
            while running:
                call = inbox.get()
                if call is None:
                    running -= 1
                else:
                    waiting.append(call)
                if len(waiting) == running:
                    _answer(waiting)
                    waiting = []
        finally:  # after Ctrl-C, each thread ends at its next call
            if not all_started.cancel():
                _cancel(waiting, inbox, running)
    return [outcome.result() for outcome in outcomes]


def _answer(calls: list[_Call]) -> None:
    for solver in dict.fromkeys(call.solver for call in calls):
        own = [call for call in calls if call.solver == solver]
        try:
            solver([call.request for call in own])
        except Exception as error:  # noqa: BLE001  (the callers raise it)
            for call in own:
                if is_out_of_memory(error):  # the error itself would keep the failed call's tensors alive
                    call.reply.set_result(str(error))
                else:
                    call.reply.set_exception(error)
        else:
            for call in own:
                call.reply.set_result(None)


def _cancel(waiting: list[_Call], inbox: SimpleQueue[_Call | None], running: int) -> None:
    for unanswered in waiting:
        unanswered.reply.cancel()
    while running:
        call = inbox.get()
        if call is None:
            running -= 1
        else:
            call.reply.cancel()
