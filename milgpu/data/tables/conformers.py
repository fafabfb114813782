"""Knowing a table of conformers from `milgpu.extract` by its columns, where an edit has lost its metadata."""

import re
import warnings
from dataclasses import replace

from milgpu.data.options import Options
from milgpu.data.tables.layout import Layout
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import DataWarning, listed

ROLES = {"bag": "molecule", "instance_id": "conformer", "group": "scaffold"}
KEY = "structure_key"  # the column that all the spellings and salts of one compound share
DESCRIPTOR = re.compile(r"shape_[A-Z]\w+|(usrcat|autocorr3d|rdf|morse|whim)_\d+")
FEWEST_DESCRIPTORS = 9  # that an extraction gives


def as_extracted(source: Source, options: Options) -> tuple[Source, Options]:
    """If it is such a table, only its descriptors are features, and its columns have their usual roles."""
    if source.stated_features is not None or not {*ROLES.values(), "energy"} <= set(source.columns):
        return source, options
    descriptors = list(filter(DESCRIPTOR.fullmatch, source.columns))
    if len(descriptors) < FEWEST_DESCRIPTORS:
        return source, options
    named = (*options.ignore, *options.keep, *options.categorical)
    free = {role: name for role, name in ROLES.items() if not getattr(options, role) and name not in named}
    source = replace(source, stated_features=descriptors)
    options = replace(options, **free)  # type: ignore[arg-type]
    left_out = Layout(source, options).ignored - source.find_all(["energy", "scaffold", KEY, *options.ignore])
    if left_out and options.like is None:
        names = listed(source.columns[index] for index in sorted(left_out))
        message = f"this looks like a table from milgpu.extract, so column {names} is no feature"
        warnings.warn(f"{message}; name it under keep= to use it, or under ignore=", DataWarning, stacklevel=2)
    return source, options
