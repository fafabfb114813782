"""What the learners share whose models can be read: trees, rules and boxes."""

import textwrap
from typing import Any

import numpy as np

from milgpu.core.parameters import with_parameters
from milgpu.learners.base.dense import Learner

DIGITS = 6  # of a threshold


@with_parameters
class ReadableLearner(Learner):
    """A learner whose model can be given as text. It is fitted on the CPU, whatever the device.

    A subclass defines `_as_text`.
    """

    def as_text(self) -> str:
        """The fitted model, in the features' own names and units. Thresholds have six significant digits."""
        self._check_fitted()
        if "columns_" not in vars(self):
            return self._as_text(*map(_in_words, self.classes_.tolist()))
        parts = []
        for name, column in zip(self.target_._outputs(), self.columns_, strict=True):
            is_constant = isinstance(column, float)
            text = (
                "the same for every bag" if is_constant else column._as_text(f"not {_in_words(name)}", _in_words(name))
            )
            parts.append(f"{name}:\n{textwrap.indent(text, '  ')}")
        return "\n\n".join(parts)

    def _as_text(self, negative: str, positive: str) -> str:
        """The model of two classes, which have these names."""
        raise NotImplementedError

    def _range_as_text(self, feature: int, low: float, high: float) -> str:
        """The condition `low < x <= high` on a scaled feature, as the user would say it. Either may be infinite."""
        low, high = np.array([low, high]) * self.scaler_.scale[feature] + self.scaler_.shift[feature]
        name, level = self._source_of(feature)
        if level is not None and (low < 0 <= high) != (low < 1 <= high):
            return f"{name} is {level}" if low < 1 <= high else f"{name} is not {level}"
        name = name if level is None else f"[{name} is {level}]"
        if np.isinf(low):
            return f"{name} <= {high:.{DIGITS}g}"
        if np.isinf(high):
            return f"{name} > {low:.{DIGITS}g}"
        return f"{low:.{DIGITS}g} < {name} <= {high:.{DIGITS}g}"

    def _source_of(self, feature: int) -> tuple[str, str | None]:
        """The name of a feature's column, and its level if that is text."""
        if not self.schema_.levels:
            return (self.schema_.names[feature] if self.schema_.names else f"feature {feature}"), None
        columns = self.schema_.features().items()
        return next((name, level) for name, own in columns for level, index in own.items() if index == feature)


def _in_words(label: Any) -> str:
    """A number would be taken for a count."""
    return label if isinstance(label, str) else f"class {label}"


def text_of(model: Any) -> str | None:
    """`as_text()` of a fitted model, or of the one inside its wrappers; None if that cannot be read."""
    while model is not None and not isinstance(model, ReadableLearner):
        model = getattr(model, "_inner", None)
    return None if model is None else model.as_text()
