"""The values that a parameter may take, with the words for them that messages and docstrings use."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from milgpu.runtime.errors import InputError


@dataclass(frozen=True)
class Rule:
    """A set of allowed values. `a | b` allows what either does.

    Attributes
    ----------
    wanted : str
        Completes the sentence "C must be ...".
    holds : callable
        Whether a value is allowed.
    """

    wanted: str
    holds: Callable[[Any], bool]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(f"{self.wanted}, or {other.wanted}", lambda value: self.holds(value) or other.holds(value))

    def check(self, name: str, value: Any) -> None:
        """Raise an `InputError` that names the parameter, unless its value is allowed."""
        if not self.holds(value):
            raise InputError(f"{name} must be {self.wanted}; got {value!r}")


def one_of(*choices: Any) -> Rule:
    """The rule that allows these values, each of its own type only: 1 is not True."""
    return Rule(
        " or ".join(map(repr, choices)),
        lambda value: any(isinstance(value, _types_of(choice)) and value == choice for choice in choices),
    )


def _types_of(choice: Any) -> tuple[type, ...]:
    return (bool, np.bool_) if isinstance(choice, bool) else (type(choice),)


def at_least(least: int) -> Rule:
    """The rule that allows whole numbers from `least` up."""
    return Rule(f"a whole number from {least}", lambda value: isinstance(value, Integral) and int(value) >= least)


NUMBER = Rule("a finite number", lambda value: isinstance(value, Real) and math.isfinite(value))
POSITIVE = Rule("a positive number", lambda value: NUMBER.holds(value) and value > 0)
NOT_NEGATIVE = Rule("a number from 0", lambda value: NUMBER.holds(value) and value >= 0)
SHARE = Rule("a number from 0 to below 1", lambda value: NUMBER.holds(value) and 0 <= value < 1)
FRACTION = Rule("a number above 0 and at most 1", lambda value: NUMBER.holds(value) and 0 < value <= 1)
BOOLEAN = one_of(True, False)
SEED = at_least(0) | one_of(None)
CLASS_WEIGHT = one_of(None, "balanced") | Rule(
    "a dict from label to positive weight",
    lambda value: isinstance(value, Mapping) and all(POSITIVE.holds(weight) for weight in value.values()),
)
