"""The error and the warnings that milgpu raises on purpose."""

from collections.abc import Iterable


class InputError(ValueError):
    """A mistake in the data or the settings. The message is one line: the cause, then the fix."""


class WriteError(InputError):
    """A file could not be written: the fault is the disk's or the folder's, not that of the data."""


class DataWarning(UserWarning):
    """The data could be used, but perhaps not as their owner meant."""


class CodeChangedWarning(UserWarning):
    """A class or a function of the user's is not as it was when a model that uses it was saved."""


class ConstantScoresWarning(UserWarning):
    """A fitted model gives every training instance the same score, so its ranking is rounding noise."""


def listed(items: Iterable[object], most: int = 5) -> str:
    """Quote the first `most` items for a message, and count the others: `'a', 'b' and 3 more`."""
    quoted = [repr(str(item)) for item in items]
    text = ", ".join(quoted[:most])
    if len(quoted) > most:
        text += f" and {len(quoted) - most} more"
    return text


def how_to_install(extra: str) -> str:
    """The end of a message that asks for one of milgpu's extras. The name milgpu is not ours on any package index."""
    return f"in milgpu's checkout, run scripts/setup {extra}, or in your own environment pip install '.[{extra}]'"
