"""What a learner's parameters may be, as a table that `fit` checks."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

from milgpu.runtime.errors import InputError


@dataclass(frozen=True)
class Rule:
    wanted: str
    holds: Callable[[Any], bool]

    def __or__(self, other: "Rule") -> "Rule":
        return Rule(f"{self.wanted}, or {other.wanted}", lambda value: self.holds(value) or other.holds(value))

    def check(self, name: str, value: Any) -> None:
        if not self.holds(value):
            raise InputError(f"{name} must be {self.wanted}; got {value!r}")


def one_of(*choices: Any) -> Rule:
    return Rule(
        " or ".join(map(repr, choices)),
        lambda value: any(isinstance(value, type(choice)) and value == choice for choice in choices),
    )


def at_least(least: int) -> Rule:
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
