"""Weka's relational ARFF: a bag id, a relational attribute that holds the instances, and a class."""

import re
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd

from milgpu.core.dataset import Dataset
from milgpu.data.opening import numbered_lines
from milgpu.data.options import Options
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError

_QUOTED = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
# A value, then a separator, a comment or the end. The separator is a comma, or else any white space too.
_VALUE = re.compile(rf"""\s*({_QUOTED}|[^,'"%]*)\s*(,|%.*|$)""")
_SPACED_VALUE = re.compile(rf"""\s*({_QUOTED}|[^,'"%\s]*)(\s*,|\s*%.*|\s*$|\s)""")
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_WEIGHT = re.compile(r"[,\s]\s*\{\s*[\d.eE+-]+\s*\}\s*$")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_Line = tuple[int, str]  # a line number from 1, and the text there


@dataclass
class _Header:
    outer: list[str] = field(default_factory=list)  # the attributes of a bag, the relational one among them
    inner: list[str] = field(default_factory=list)  # the attributes of an instance
    nominal: list[str] = field(default_factory=list)
    relational: int | None = None  # its index in `outer`


def read(path: Path, options: Options) -> Dataset:
    """Read an ARFF file. It is read as a table with one row to an instance."""
    header_lines, data_lines = _sections(path, options)
    header = _parse_header(header_lines)
    bag_columns = [name for index, name in enumerate(header.outer) if index != header.relational]
    if len(bag_columns) < 2:
        raise InputError("it needs a bag id as its first attribute and a class as its last")
    source = _source(data_lines, header, [*bag_columns, *header.inner], merges=options.bag is not None)
    return read_table(source, options.with_declared(bag_columns[0], bag_columns[-1], header.nominal))


def _sections(path: Path, options: Options) -> tuple[list[_Line], list[_Line]]:
    """The lines above `@data` and those below it, without comments and blank lines."""
    lines = list(numbered_lines(path, options.encoding, "%"))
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


def _source(data_lines: list[_Line], header: _Header, columns: list[str], merges: bool) -> Source:
    """The instances as a table. Each row is numbered by its bag's line, so that messages point into the file."""
    all_rows = []
    line_numbers = []
    first_lines: dict[str, int] = {}
    for number, line in data_lines:
        rows = _rows(number, line, header)
        bag = rows[0][0].strip()
        if first_lines.setdefault(bag, number) != number and header.relational is not None and not merges:
            raise InputError(
                f"rows {first_lines[bag]} and {number} both have the id {bag!r}; rename one, "
                f"or make one bag of them with bag={columns[0]}"
            )
        all_rows += rows
        line_numbers += [number] * len(rows)
    frame = pd.DataFrame(all_rows, line_numbers, range(len(columns)), dtype=object)
    return Source(columns, lambda *_: frame)


def _rows(number: int, line: str, header: _Header) -> list[list[str]]:
    """A data line as rows: the bag's values, then one instance's. A file without bags has one row a line."""
    bag_values = _split_values(number, line, len(header.outer))
    if header.relational is None:
        return [bag_values]
    instances = bag_values.pop(header.relational).strip()
    if instances in ("", "?"):
        raise InputError(f"row {number}: bag {bag_values[0]} is empty; every bag needs an instance")
    filled = filter(str.strip, instances.splitlines())
    return [bag_values + _split_values(number, instance, len(header.inner)) for instance in filled]


def _split_values(number: int, line: str, count: int) -> list[str]:
    """The `count` values of a bag or of an instance, without quotes. A trailing weight is dropped."""
    line = _WEIGHT.sub("", line.strip())
    if line.startswith("{"):
        raise InputError(f"row {number} is sparse; apply Weka's SparseToNonSparse filter, and save it again")
    has_quote_or_comment = any(mark in line for mark in "'\"%")
    by_commas = _split_quoted(line, _VALUE) if has_quote_or_comment else line.split(",")
    values = _without_trailing_comma(by_commas, count)
    if len(values) != count:
        values = _without_trailing_comma(_split_quoted(line, _SPACED_VALUE), count)
    if len(values) == count:
        return values
    if not values and not by_commas:
        raise InputError(f"row {number} has an unclosed or misplaced quote")
    raise InputError(f"row {number} has {len(values or by_commas)} values where the header declares {count}")


def _without_trailing_comma(values: list[str], count: int) -> list[str]:
    return values[:-1] if len(values) == count + 1 and not values[-1].strip() else values


def _split_quoted(line: str, pattern: re.Pattern[str]) -> list[str]:
    """The values, or none if a quote is unclosed or misplaced."""
    values = []
    position = 0
    while match := pattern.match(line, position):
        value, separator = match.groups()
        values.append(_unquoted(value.strip()))
        position = match.end()
        if position == len(line) and separator.strip() != ",":
            return values
    return []


def _unquoted(value: str) -> str:
    if not value.startswith(("'", '"')):
        return value
    return re.sub(r"\\(.)", lambda match: _ESCAPES.get(match[1], match[1]), value[1:-1])
