"""A run's nested settings as dotted keys."""

from collections.abc import Iterator, Mapping
from typing import Any


def flattened(settings: Mapping[str, Any], prefix: str = "", with_space: bool = False) -> Iterator[tuple[str, Any]]:
    """The leaves of a nested config, except those that are None.

    Parameters
    ----------
    settings : dict
    prefix : str
        Put before every key.
    with_space : bool
        Whether to include a learner's search `space`.

    Yields
    ------
    key : str
        Such as "learner.C".
    value : number or str
    """
    for key, value in settings.items():
        if isinstance(value, Mapping):
            if with_space or key != "space":
                yield from flattened(value, f"{prefix}{key}.", with_space)
        elif isinstance(value, int | float):
            yield f"{prefix}{key}", value
        elif value is not None:
            yield f"{prefix}{key}", str(value)
