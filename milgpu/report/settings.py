"""A run's nested settings as dotted keys."""

from collections.abc import Iterator, Mapping
from typing import Any


def flattened(settings: Mapping[str, Any], prefix: str = "", with_space: bool = False) -> Iterator[tuple[str, Any]]:
    """Values are numbers or text, and those that are not set are left out."""
    for key, value in settings.items():
        if isinstance(value, Mapping):
            if with_space or key != "space":
                yield from flattened(value, f"{prefix}{key}.", with_space)
        elif value is not None:
            yield f"{prefix}{key}", value if isinstance(value, int | float) else str(value)
