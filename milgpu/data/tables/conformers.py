"""Knowing a table of conformers from `milgpu.extract` by its columns, where an edit has lost its metadata."""

import re
from dataclasses import replace

from milgpu.data.options import Options
from milgpu.data.tables.source import Source

ROLES = {"bag": "molecule", "instance_id": "conformer", "group": "scaffold"}
DESCRIPTOR = re.compile(r"shape_[A-Z]\w+|(usrcat|autocorr3d|rdf|morse|whim)_\d+")


def as_extracted(source: Source, options: Options) -> tuple[Source, Options]:
    """If it is such a table, only its descriptors are features, and its columns have their usual roles."""
    if source.stated_features is not None or not set(ROLES.values()) <= set(source.columns):
        return source, options
    descriptors = list(filter(DESCRIPTOR.fullmatch, source.columns))
    if not descriptors:
        return source, options
    free = {role: name for role, name in ROLES.items() if not getattr(options, role) and name not in options.ignore}
    return replace(source, stated_features=descriptors), replace(options, **free)  # type: ignore[arg-type]
