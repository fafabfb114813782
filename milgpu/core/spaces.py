"""Candidates from a search space: for each parameter a list of values, or a range `{low, high, log}`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from sklearn.model_selection import ParameterGrid

from milgpu.core.rules import NUMBER, at_least
from milgpu.runtime.errors import InputError


def random_candidates(space: Mapping[str, Any], count: int, seed: int | None = 0) -> list[dict[str, Any]]:
    """Independent draws, uniform over each list or range (or over its logarithm), less any repeated ones."""
    at_least(1).check("the number of candidates", count)
    rng, space = np.random.default_rng(seed), _checked(space)

    def draw(values: Any) -> Any:
        return values[rng.integers(len(values))] if isinstance(values, list) else _along(values, rng.random())

    drawn = [{name: draw(values) for name, values in space.items()} for _ in range(count)]
    return list({repr(candidate): candidate for candidate in drawn}.values())


def grid_candidates(space: Mapping[str, Any], points: int) -> list[dict[str, Any]]:
    """Every combination, with `points` evenly spaced values for a range."""
    at_least(2).check("the number of grid points", points)
    shares = np.linspace(0, 1, points)
    axes = {k: v if isinstance(v, list) else [_along(v, share) for share in shares] for k, v in _checked(space).items()}
    return list(ParameterGrid(axes))


def _along(span: Mapping[str, Any], share: float) -> float:
    low, high = span["low"], span["high"]
    return float(low * (high / low) ** share if span.get("log") else low + share * (high - low))


def _checked(space: Mapping[str, Any]) -> dict[str, Any]:
    """The space without its parameters that are set to None."""
    space = {name: values for name, values in space.items() if values is not None}
    if not space:
        raise InputError("the search space is empty; give the learner's configuration a `space`")
    for name, values in space.items():
        is_range = (
            isinstance(values, Mapping)
            and {"low", "high"} <= set(values) <= {"low", "high", "log"}
            and NUMBER.holds(values["low"])
            and NUMBER.holds(values["high"])
            and values["low"] <= values["high"]
            and (values["low"] > 0 or not values.get("log"))
        )
        if not is_range and not (isinstance(values, list) and values):
            raise InputError(
                f"the space of {name} must be a list or {{low, high, log}}, with low <= high and, for log, low > 0; "
                f"got {values!r}"
            )
    return space
