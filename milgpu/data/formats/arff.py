"""Weka's relational ARFF: a bag id, a relational attribute that holds the instances, and a class."""

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import pandas as pd

from milgpu.core.dataset import Dataset
from milgpu.data.options import Options
from milgpu.data.tables.blocks import chunks
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source
from milgpu.data.text import find_encoding, open_text
from milgpu.runtime.errors import InputError

OPTIONS = ("encoding",)
_QUOTED = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
_VALUE = re.compile(rf"""\s*({_QUOTED}|[^,'"%]*)\s*(,|%.*|$)""")
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_WEIGHT = re.compile(r",\s*\{\s*[\d.eE+-]+\s*\}\s*$")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}


@dataclass
class _Header:
    outer: list[str] = field(default_factory=list)
    inner: list[str] = field(default_factory=list)
    nominal: list[str] = field(default_factory=list)
    relational: int | None = None  # its place among the outer attributes


def read(path: Path, options: Options) -> Dataset:
    with open_text(path, find_encoding(path, options.encoding)) as file:
        lines = [(n, line) for n, raw in enumerate(file, 1) if (line := raw.strip()) and not line.startswith("%")]
    start = next((place for place, (_, line) in enumerate(lines) if line.lower().startswith("@data")), None)
    if start is None:
        raise InputError("it has no @data line, so it is not ARFF")
    header = _header(lines[:start])
    outer = [name for place, name in enumerate(header.outer) if place != header.relational]
    if len(outer) < 2:
        raise InputError("it needs a bag id as its first attribute and a class as its last")
    rows, numbers = [], []
    for number, line in lines[start + 1 :]:
        made = _rows(number, line, header)
        rows += made
        numbers += [number] * len(made)
    columns, text = [*outer, *header.inner], "".join(rows)

    def numbered(as_text: set[int], decimal: str) -> Iterator[pd.DataFrame]:
        for frame in chunks(partial(io.StringIO, text), ",", 0, len(columns), as_text, decimal):
            yield frame.set_axis([numbers[row - 1] for row in frame.index])

    bag, label = options.bag or outer[0], options.label or outer[-1]
    roles = (bag, label, options.instance_label, options.group, *options.ignore)
    categorical = (*options.categorical, *(name for name in header.nominal if name not in roles))
    return read_table(Source(columns, numbered), replace(options, bag=bag, label=label, categorical=categorical))


def _header(lines: list[tuple[int, str]]) -> _Header:
    header, inside = _Header(), False
    for number, line in lines:
        if match := _ATTRIBUTE.fullmatch(line):
            name, kind = _unquoted(match[1]), match[2].lower()
            if kind.startswith("relational"):
                if header.relational is not None:
                    raise InputError(f"row {number}: a second relational attribute; a bag has one")
                header.relational = len(header.outer)
            elif kind.startswith("{"):
                header.nominal.append(name)
            (header.inner if inside else header.outer).append(name)
            inside = inside or kind.startswith("relational")
        elif line.lower().startswith("@end"):
            inside = False
        elif not line.lower().startswith("@relation"):
            raise InputError(f"row {number}: {line[:40]!r} is not an ARFF declaration")
    if inside:
        raise InputError("its relational attribute has no @end line")
    return header


def _rows(number: int, line: str, header: _Header) -> list[str]:
    """A data line as CSV rows: the outer values, then one instance's. A file without bags has one row a line."""
    values = _values(number, line, len(header.outer))
    if header.relational is None:
        return [",".join(map(_as_csv, values)) + "\n"]
    content = values.pop(header.relational).strip()
    if content in ("", "?"):
        raise InputError(f"row {number}: bag {values[0]} is empty; every bag needs an instance")
    instances = (_values(number, row, len(header.inner)) for row in content.splitlines() if row.strip())
    return [",".join(map(_as_csv, [*values, *instance])) + "\n" for instance in instances]


def _values(number: int, line: str, count: int) -> list[str]:
    line = _WEIGHT.sub("", line.strip())
    if line.startswith("{"):
        raise InputError(f"row {number} is sparse; apply Weka's SparseToNonSparse filter, and save it again")
    if not any(mark in line for mark in "'\"%"):
        values = line.split(",")
    else:
        values, position, more = [], 0, True
        while more:
            if (match := _VALUE.match(line, position)) is None:
                raise InputError(f"row {number} has an unclosed or misplaced quote")
            values.append(_unquoted(match[1].strip()))
            position, more = match.end(), match[2] == ","
    if len(values) == count + 1 and not values[-1].strip():
        values.pop()
    if len(values) != count:
        raise InputError(f"row {number} has {len(values)} values where the header declares {count}")
    return values


def _unquoted(value: str) -> str:
    if value[:1] not in ("'", '"'):
        return value
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), value[1:-1])


def _as_csv(value: str) -> str:
    return '"' + value.replace('"', '""') + '"'
