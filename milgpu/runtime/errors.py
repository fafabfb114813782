"""The error and the warnings that milgpu raises on purpose."""

from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in the data or the settings. The message is one line: the cause, then the mend."""


class DataWarning(UserWarning):
    """The data could be used, but perhaps not as their owner meant."""


class ConstantScoresWarning(UserWarning):
    """A fitted model gives every training instance the same score, so its ranking is rounding noise."""


def listed(items: Iterable[object], most: int = 6) -> str:
    """Quote the first few items, for a message."""
    shown = [repr(str(item)) for item in items]
    return ", ".join(shown[:most]) + (f" and {len(shown) - most} more" if len(shown) > most else "")
