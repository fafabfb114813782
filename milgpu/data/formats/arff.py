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
_VALUE = re.compile(rf"""\s*({_QUOTED}|[^,'"%]*)\s*(,|%.*|$)""")  # a value, then a comma, a comment or the end
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_WEIGHT = re.compile(r",\s*\{\s*[\d.eE+-]+\s*\}\s*$")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_Line = tuple[int, str]  # a line number from 1, and the text there


@dataclass
class _Header:
    outer: list[str] = field(default_factory=list)  # the attributes of a bag, the relational one among them
    inner: list[str] = field(default_factory=list)  # the attributes of an instance
    nominal: list[str] = field(default_factory=list)
    relational: int | None = None  # its index in `outer`


def read(path: Path, options: Options) -> Dataset:
    """Read an ARFF file. Its data lines are rewritten as CSV, one row to an instance, and read as a table."""
    header_lines, data_lines = _sections(path, options)
    header = _parse_header(header_lines)
    bag_columns = [name for index, name in enumerate(header.outer) if index != header.relational]
    if len(bag_columns) < 2:
        raise InputError("it needs a bag id as its first attribute and a class as its last")
    source = _source(data_lines, header, [*bag_columns, *header.inner])

    bag = options.bag or bag_columns[0]
    label = options.label or bag_columns[-1]
    not_features = (bag, label, options.instance_label, options.group, *options.ignore)
    nominal_features = [name for name in header.nominal if name not in not_features]
    options = replace(options, bag=bag, label=label, categorical=(*options.categorical, *nominal_features))
    return read_table(source, options)


def _sections(path: Path, options: Options) -> tuple[list[_Line], list[_Line]]:
    """The lines above `@data` and those below it, without comments and blank lines."""
    lines = []
    with open_text(path, find_encoding(path, options.encoding)) as file:
        for number, raw in enumerate(file, 1):
            line = raw.strip()
            if line and not line.startswith("%"):
                lines.append((number, line))
    for index, (_, line) in enumerate(lines):
        if line.lower().startswith("@data"):
            return lines[:index], lines[index + 1 :]
    raise InputError("it has no @data line, so it is not ARFF")


def _parse_header(lines: list[_Line]) -> _Header:
    header = _Header()
    in_relational = False
    for number, line in lines:
        attribute = _ATTRIBUTE.fullmatch(line)
        if attribute:
            name = _unquoted(attribute[1])
            kind = attribute[2].lower()
            names = header.inner if in_relational else header.outer
            if kind.startswith("relational"):
                if header.relational is not None:
                    raise InputError(f"row {number}: a second relational attribute; a bag has one")
                header.relational = len(header.outer)
                in_relational = True
            elif kind.startswith("{"):
                header.nominal.append(name)
            names.append(name)
        elif line.lower().startswith("@end"):
            in_relational = False
        elif not line.lower().startswith("@relation"):
            raise InputError(f"row {number}: {line[:40]!r} is not an ARFF declaration")
    if in_relational:
        raise InputError("its relational attribute has no @end line")
    return header


def _source(data_lines: list[_Line], header: _Header, columns: list[str]) -> Source:
    """The instances as a table. Each row is numbered by its bag's line, so that messages point into the file."""
    csv_rows = []
    line_numbers = []
    for number, line in data_lines:
        rows = _csv_rows(number, line, header)
        csv_rows += rows
        line_numbers += [number] * len(rows)
    opener = partial(io.StringIO, "".join(csv_rows))

    def renumbered_chunks(text_columns: set[int], decimal: str) -> Iterator[pd.DataFrame]:
        for frame in chunks(opener, ",", 0, len(columns), text_columns, decimal):
            yield frame.set_axis([line_numbers[row - 1] for row in frame.index])

    return Source(columns, renumbered_chunks)


def _csv_rows(number: int, line: str, header: _Header) -> list[str]:
    """A data line as CSV rows: the bag's values, then one instance's. A file without bags has one row a line."""
    bag_values = _split_values(number, line, len(header.outer))
    if header.relational is None:
        return [_csv_row(bag_values)]
    instances = bag_values.pop(header.relational).strip()
    if instances in ("", "?"):
        raise InputError(f"row {number}: bag {bag_values[0]} is empty; every bag needs an instance")
    rows = []
    for instance in instances.splitlines():
        if instance.strip():
            instance_values = _split_values(number, instance, len(header.inner))
            rows.append(_csv_row(bag_values + instance_values))
    return rows


def _split_values(number: int, line: str, count: int) -> list[str]:
    """The `count` values of a bag or of an instance, without quotes. A trailing weight is dropped."""
    line = _WEIGHT.sub("", line.strip())
    if line.startswith("{"):
        raise InputError(f"row {number} is sparse; apply Weka's SparseToNonSparse filter, and save it again")
    has_quote_or_comment = any(mark in line for mark in "'\"%")
    values = _split_quoted(number, line) if has_quote_or_comment else line.split(",")
    if len(values) == count + 1 and not values[-1].strip():  # a trailing comma
        values.pop()
    if len(values) != count:
        raise InputError(f"row {number} has {len(values)} values where the header declares {count}")
    return values


def _split_quoted(number: int, line: str) -> list[str]:
    values = []
    position = 0
    while True:
        match = _VALUE.match(line, position)
        if match is None:
            raise InputError(f"row {number} has an unclosed or misplaced quote")
        value, separator = match.groups()
        values.append(_unquoted(value.strip()))
        if separator != ",":
            return values
        position = match.end()


def _unquoted(value: str) -> str:
    if not value.startswith(("'", '"')):
        return value
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), value[1:-1])


def _csv_row(values: list[str]) -> str:
    escaped = [value.replace('"', '""') for value in values]
    return ",".join(f'"{value}"' for value in escaped) + "\n"
