"""What the learners share whose models can be read: trees, rules and boxes."""

import textwrap
from dataclasses import field
from typing import Any

import numpy as np

from milgpu.core.parameters import parameter, with_parameters
from milgpu.learners.base import Capabilities, Learner

DIGITS = 6  # of a threshold, after any that all the values of its feature share, as positions in a genome do
POINT = 2e-6  # a range of less than this share of a feature's span holds one value


@with_parameters
class ReadableLearner(Learner):
    """A learner whose model can be given as text. It is fitted on the CPU, whatever the device.

    The text says which instances are positive, and the scores follow it. So `threshold="auto"` leaves them as they
    are: a cut would part the predictions from the text, and on the whole it labels no better.

    A subclass defines `_as_text`.

    Attributes
    ----------
    span_ : ndarray of shape (features,)
        The range of each feature in training, in its own units. It decides how many digits a threshold is given.
    """

    scale: str | None = parameter(default=None)
    span_: np.ndarray = field(init=False)

    capabilities = Capabilities(weights=True, cuts=False, cpu_only=True)

    def _note_spans(self, ranges: np.ndarray) -> None:
        """Set `span_` from the ranges of the scaled training features, of shape (features,)."""
        self.span_ = ranges * self.scaler_.scale

    def as_text(self) -> str:
        """The fitted model, in the features' own names and units. Thresholds are rounded to six digits or more."""
        self._check_fitted()
        if not hasattr(self, "columns_"):
            return self._as_text(*map(_in_words, self.classes_.tolist()))
        parts = []
        for name, column in zip(self.target_.output_names, self.columns_, strict=True):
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
        scaler = self.scaler_
        low, high = scaler.unscaled(feature, np.array([low, high]))
        name, level = self._source_of(feature)
        takes_gaps = scaler.fill is not None and low < scaler.fill[feature] <= high
        if level is None:
            span = self.span_[feature] if hasattr(self, "span_") else 0.0
            condition = _interval(name, low, high, span)
            return f"{condition} or missing" if takes_gaps else condition
        takes_level = low < 1 <= high
        takes_others = low < 0 <= high
        if takes_level and takes_others:
            return f"any {name}"
        if not takes_level and not takes_others:
            return f"{name} is missing"
        condition = f"{name} is {level}" if takes_level else f"{name} is not {level}"
        return f"{condition}, or is missing" if takes_gaps else condition

    def _source_of(self, feature: int) -> tuple[str, str | None]:
        """The name of a feature's column, and its level if that is text."""
        schema = self.schema_
        columns = schema.features()
        sources = {index: (name, level) for name in schema.levels for level, index in columns[name].items()}
        return sources.get(feature, (schema.names[feature] if schema.names else f"feature {feature}", None))


def _interval(name: str, low: float, high: float, span: float) -> str:
    if np.isinf(low):
        return f"any {name}" if np.isinf(high) else f"{name} <= {_number(high, span)}"
    if np.isinf(high):
        return f"{name} > {_number(low, span)}"
    if high - low < POINT * span:
        middle = (low + high) / 2
        return f"{name} = {_number(0.0 if abs(middle) < high - low else middle, span)}"
    return f"{_number(low, span)} < {name} <= {_number(high, span)}"


def _number(value: float, span: float) -> str:
    shared_digits = int(np.log10(abs(value) / span)) if 0 < span < abs(value) else 0
    return f"{value:.{DIGITS + shared_digits}g}"


def _in_words(label: Any) -> str:
    """A number would be taken for a count."""
    return label if isinstance(label, str) else f"class {label}"


def text_of(model: Any) -> str | None:
    """`as_text()` of a fitted model, or of the one inside its wrappers; None if that cannot be read."""
    lines = []
    while model is not None and not isinstance(model, ReadableLearner):
        if getattr(model, "_moves_cut", False):
            lines.append(
                f"{type(model).__name__} has moved the cut between the classes. The model ranks as the text below "
                "says, but its predictions can differ."
            )
        model = getattr(model, "_inner", None)
    return None if model is None else "\n".join([*lines, model.as_text()])
