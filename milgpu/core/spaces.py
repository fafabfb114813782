"""Search spaces, and the candidates drawn from them.

A space is a dict. For each parameter it has a list of values, a range `{low, high, log}`, or None to leave it out.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from sklearn.model_selection import ParameterGrid

from milgpu.core.rules import NUMBER, at_least
from milgpu.runtime.errors import InputError


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`. With `log`, they are spread evenly in their logarithm."""

    low: float
    high: float
    log: bool = False

    def at(self, share: float) -> float:
        """The number that lies `share` of the way from `low` to `high`."""
        if self.log:
            return float(self.low * (self.high / self.low) ** share)
        return float(self.low + share * (self.high - self.low))

    def as_dict(self) -> dict[str, Any]:
        """The range as a space has it."""
        return asdict(self)

    def __str__(self) -> str:
        return f"from {self.low:g} to {self.high:g}" + (" on a log scale" if self.log else "")


def random_candidates(space: Mapping[str, Any], count: int, seed: int | None = 0) -> list[dict[str, Any]]:
    """Independent draws, uniform over each list or range, less any repeated ones.

    Parameters
    ----------
    space : dict
    count : int
        The number of draws.
    seed : int or None

    Returns
    -------
    list of dict
        At most `count` settings of the parameters.
    """
    at_least(1).check("the number of candidates", count)
    axes = _axes(space)
    rng = np.random.default_rng(seed)

    def draw(axis: list[Any] | Range) -> Any:
        return axis.at(rng.random()) if isinstance(axis, Range) else axis[rng.integers(len(axis))]

    candidates: list[dict[str, Any]] = []
    seen = set()
    for _ in range(count):
        candidate = {name: draw(axis) for name, axis in axes.items()}
        # Two modules can print alike and differ, so only numbers are compared by value.
        key = tuple(value if isinstance(value, float) else id(value) for value in candidate.values())
        if key not in seen:
            seen.add(key)
            candidates.append(candidate)
    return candidates


def grid_candidates(space: Mapping[str, Any], points: int) -> list[dict[str, Any]]:
    """Every combination of the values in a space.

    Parameters
    ----------
    space : dict
    points : int
        The number of evenly spaced values that stand for a range.

    Returns
    -------
    list of dict
    """
    at_least(2).check("the number of grid points", points)
    grid = {}
    for name, axis in _axes(space).items():
        grid[name] = [axis.at(share) for share in np.linspace(0, 1, points)] if isinstance(axis, Range) else axis
    return list(ParameterGrid(grid))


def _axes(space: Mapping[str, Any]) -> dict[str, list[Any] | Range]:
    axes = {name: _axis(name, values) for name, values in space.items() if values is not None}
    if not axes:
        raise InputError("the search space is empty; give candidates, or give the learner's configuration a `space`")
    return axes


def _axis(name: str, values: Any) -> list[Any] | Range:
    if isinstance(values, list) and values:
        return values
    if isinstance(values, Mapping) and {"low", "high"} <= set(values) <= {"low", "high", "log"}:
        span = Range(**values)
        ordered = NUMBER.holds(span.low) and NUMBER.holds(span.high) and span.low <= span.high
        if ordered and (span.low > 0 or not span.log):
            return span
    raise InputError(
        f"the space of {name} must be a list or {{low, high, log}}, with low <= high and, for log, low > 0; "
        f"got {values!r}"
    )
