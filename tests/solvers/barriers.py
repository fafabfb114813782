"""Finds missing barriers without a card, from a log of the loads and stores in Triton's interpreter.

The interpreter runs a program as one thread, so its barrier does nothing. On a card any thread may have any element.
So two accesses of one program to an address need a barrier between them, unless both are loads.
"""

import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from triton.runtime.interpreter import InterpreterBuilder

import milgpu

SOURCE = str(Path(milgpu.__file__).parent)


class Event(NamedTuple):
    kind: str  # "program", "barrier", "load" or "store"
    place: str  # the file and the line
    pointers: np.ndarray | None = None
    addresses: frozenset = frozenset()  # those of the pointers that are not masked


def logged_events(monkeypatch):
    """A list that takes the `Event`s of every later launch."""
    events = []

    def log(method, event_of):
        function = getattr(InterpreterBuilder, method)

        def logging(builder, *arguments, **options):
            events.append(event_of(*arguments))
            return function(builder, *arguments, **options)

        monkeypatch.setattr(InterpreterBuilder, method, logging)

    def access(kind, pointers, mask):
        return Event(kind, _place(), pointers.data, frozenset(pointers.data[mask.data].tolist()))

    log("set_grid_idx", lambda *_: Event("program", ""))
    log("create_barrier", lambda: Event("barrier", _place()))
    log("create_masked_load", lambda pointers, mask, *_: access("load", pointers, mask))
    log("create_masked_store", lambda pointers, values, mask, *_: access("store", pointers, mask))
    return events


def _place():
    frame = sys._getframe()
    while not frame.f_code.co_filename.startswith(SOURCE):
        frame = frame.f_back
    return f"{Path(frame.f_code.co_filename).name}:{frame.f_lineno}"


def barriers(events):
    """The places of the barriers that were passed."""
    return {event.place for event in events if event.kind == "barrier"}


def races(events, deleted=None):
    """The pairs of places whose accesses race; with the barrier at the place `deleted`, as if it were not there."""
    found = set()
    since_barrier = {"load": [], "store": []}
    previous = None
    for event in events:
        if event.kind in since_barrier:
            rivals = since_barrier["store"] + (since_barrier["load"] if event.kind == "store" else [])
            for rival in rivals:
                is_update = rival is previous and _is_update_in_place(rival, event)
                if not is_update and not rival.addresses.isdisjoint(event.addresses):
                    found.add((rival.place, event.place))
            since_barrier[event.kind].append(event)
            previous = event
        elif event.place != deleted:
            since_barrier = {"load": [], "store": []}
    return found


def _is_update_in_place(first, second):
    """Whether a store follows a load of the very same pointers. The thread that stores an element has read it."""
    return (first.kind, second.kind) == ("load", "store") and np.array_equal(first.pointers, second.pointers)
