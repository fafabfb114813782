"""The text formats of the classic benchmarks.

- Weka's relational ARFF has a bag id, a relational attribute that holds the instances, and a class.
- C4.5 has a pair of files. A row of `.data` is the bag, the instance's name, the features and the class.
- Vanwinckelen's has `%` comments, then `bag bag_label instance instance_label features...`, split by spaces.
- That of the MILL toolkit is sparse: `instance,bag,label,index:value,...`, with indices from 1.
"""

import re
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd

from milgpu.core.dataset import Dataset
from milgpu.data.assembly import from_row_labels, group_rows, typed_labels
from milgpu.data.formats.delimited import Delimited
from milgpu.data.numbers import AUTO, dtype_for, sample_blocks
from milgpu.data.opening import COMPRESSIONS, content_name, content_suffix, find_encoding, numbered_lines, open_text
from milgpu.data.options import Options
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source
from milgpu.runtime.errors import InputError
from milgpu.runtime.files import existing_file
from milgpu.runtime.limits import MOST_FEATURES, check_fits

_QUOTED = r"""'[^'\\]*(?:\\.[^'\\]*)*'|"[^"\\]*(?:\\.[^"\\]*)*\""""
# A value, then a separator, a comment or the end. The separator is a comma, or else any white space too.
_VALUE = re.compile(rf"""\s*({_QUOTED}|[^,'"%]*)\s*(,|%.*|$)""")
_SPACED_VALUE = re.compile(rf"""\s*({_QUOTED}|[^,'"%\s]*)(\s*,|\s*%.*|\s*$|\s)""")
_ATTRIBUTE = re.compile(rf"@attribute\s+({_QUOTED}|[^\s{{]+)\s*(.*)", re.IGNORECASE)
_WEIGHT = re.compile(r"[,\s]\s*\{\s*[\d.eE+-]+\s*\}\s*$")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"}
_Line = tuple[int, str]  # a line number from 1, and the text there
_MILL_ROW = re.compile(r"([^,]*,){2}[^,:]*(?P<pair>,\s*-?\d+:[^,:]+)*,?")  # instance,bag,label,index:value,...
_UCI_MI_ROW = re.compile(r"[^\s,;]+\s+-?[01]\s+[^\s,;]+\s+-?[01](\s+[^\s,;]+)+")  # bag label instance label ...
_LEADING_COLUMNS = ("bag", "bag_label", "instance", "instance_label")


@dataclass
class _ArffHeader:
    outer: list[str] = field(default_factory=list)  # the attributes of a bag, the relational one among them
    inner: list[str] = field(default_factory=list)  # the attributes of an instance
    nominal: list[str] = field(default_factory=list)
    relational: int | None = None  # its index in `outer`


def read_arff(path: Path, options: Options) -> Dataset:
    """Read an ARFF file. It is read as a table with one row to an instance."""
    header_lines, data_lines = _sections(path, options)
    header = _parse_header(header_lines)
    bag_columns = [name for index, name in enumerate(header.outer) if index != header.relational]
    if len(bag_columns) < 2:
        raise InputError("it needs a bag id as its first attribute and a class as its last")
    source = _arff_source(data_lines, header, [*bag_columns, *header.inner], merges=options.bag is not None)
    return read_table(source, options.with_declared(bag_columns[0], bag_columns[-1], header.nominal))


def _sections(path: Path, options: Options) -> tuple[list[_Line], list[_Line]]:
    """The lines above `@data` and those below it, without comments and blank lines."""
    lines = list(numbered_lines(path, options.encoding, "%"))
    for index, (_, line) in enumerate(lines):
        if line.lower().startswith("@data"):
            return lines[:index], lines[index + 1 :]
    raise InputError("it has no @data line, so it is not ARFF")


def _parse_header(lines: list[_Line]) -> _ArffHeader:
    header = _ArffHeader()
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


def _arff_source(data_lines: list[_Line], header: _ArffHeader, columns: list[str], merges: bool) -> Source:
    """The instances as a table. Each row is numbered by its bag's line, so that messages point into the file."""
    all_rows = []
    line_numbers = []
    first_lines: dict[str, int] = {}
    for number, line in data_lines:
        rows = _arff_rows(number, line, header)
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


def _arff_rows(number: int, line: str, header: _ArffHeader) -> list[list[str]]:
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


def _beside(path: Path, suffix: str) -> Path:
    """The file in the same folder with another suffix, compressed or not: `musk.names` for `musk.data.gz`."""
    plain = content_name(path).with_suffix(suffix)
    return next(filter(Path.is_file, (Path(f"{plain}{ending}") for ending in ("", *COMPRESSIONS))), plain)


def read_c45(path: Path, options: Options) -> Dataset:
    """Read a C4.5 data set, given either its `.data` file or its `.names` file."""
    if content_suffix(path) == ".names":
        names_file = path
        data_file = _beside(path, ".data")
        if not data_file.is_file():
            raise InputError(f"it is a C4.5 schema, and {data_file.name} is not beside it; read the rows, with names=")
    else:
        names_file = Path(options.names or _beside(path, ".names"))
        data_file = path
    attributes = _attributes(existing_file(names_file), options)
    class_column = "(class)" if "class" in attributes else "class"
    columns = [*attributes, class_column]
    source = _c45_source(data_file, columns, options)
    discrete = [name for name, kind in attributes.items() if not kind.startswith(("continuous", "ignore"))]
    unused = [name for name, kind in attributes.items() if kind.startswith("ignore")]
    if options.bag is None and columns[1] in discrete:  # the instance's name
        unused.append(columns[1])
    unused = [name for name in unused if name not in (options.bag or columns[0], *options.keep)]
    options = replace(options, ignore=(*options.ignore, *unused))
    return read_table(source, options.with_declared(columns[0], class_column, discrete), row_labels=True)


def _c45_source(path: Path, columns: list[str], options: Options) -> Source:
    """The rows of a `.data` file, without the full stop that may follow the class."""
    file = Delimited(path, find_encoding(path, options.encoding), ",", 0, len(columns), comment="|")
    last = len(columns) - 1

    def load(text: set[int], decimal: str, dtype: str) -> pd.DataFrame:
        frame = file.load(text, decimal, dtype)
        short = (frame[last] == "") & (frame[1] != "")
        if short.any():
            raise InputError(f"row {short.idxmax()} has fewer than the {len(columns)} values that the schema names")
        frame[last] = frame[last].str.strip().str.removesuffix(".")
        return frame

    return Source(columns, load)


def _attributes(path: Path, options: Options) -> dict[str, str]:
    """The kind of each attribute in a `.names` file, by name."""
    with open_text(path, options.encoding) as file:
        text = re.sub(r"\|.*", "", file.read())  # `|` begins a comment
    # An entry ends at a full stop before white space, or where a line begins with the next `name:`.
    entries = re.split(r"\.(?:\s+|$)|\n(?=[^\n,:]+:)", text)
    attributes = {}
    for entry in filter(str.strip, entries[1:]):  # the first lists the classes
        name, colon, kind = entry.partition(":")
        name = name.strip()
        if not colon or name in attributes:
            raise InputError(f"{path.name} is not a C4.5 schema: {entry.strip()[:40]!r} is no new `name: kind.`")
        attributes[name] = kind.strip().lower()
    if len(attributes) < 2:
        raise InputError(f"{path.name} is not a C4.5 schema of bags: it needs a bag attribute and a feature")
    return attributes


def read_uci_mi(path: Path, options: Options) -> Dataset:
    """Read a file in Vanwinckelen's layout. The features are named `f1`, `f2`, and so on."""
    encoding = find_encoding(path, options.encoding)
    number, first_row = next(numbered_lines(path, encoding, "%"), (1, ""))
    n_features = len(first_row.split()) - len(_LEADING_COLUMNS)
    if n_features < 1:
        raise InputError(f"row {number} needs a bag, its label, an instance, its label and at least one feature")
    features = [f"f{index}" for index in range(1, n_features + 1)]
    columns = [*_LEADING_COLUMNS, *features]
    source = Source(columns, Delimited(path, encoding, " ", number - 1, len(columns)).load)
    return read_table(source, replace(options, ignore=(*options.ignore, "instance")))


def read_mill(path: Path, options: Options) -> Dataset:
    """Read a MILL file into dense bags. Labels that differ within a bag are taken as instance labels."""
    bag_ids = []
    labels = []
    rows = []
    for number, line in numbered_lines(path, options.encoding):
        cells = [cell.strip() for cell in line.removesuffix(",").split(",")]
        if len(cells) < 3 or not cells[1] or ":" in cells[2]:
            raise InputError(f"row {number} must begin with an instance name, a bag name and a label")
        _, bag_id, label, *pairs = cells
        bag_ids.append(bag_id)
        labels.append(None if label in ("", "?") else label)
        rows.append(_sparse_row(number, pairs))
    x = _dense_matrix(rows, options)
    bags = group_rows(x, np.array(bag_ids), options.schema(width=x.shape[1], dtype=x.dtype.name))
    return from_row_labels(bags, typed_labels(labels)[bags.source_rows])


def _sparse_row(number: int, pairs: list[str]) -> tuple[np.ndarray, np.ndarray]:
    """The indices, from 1, and the values of a row's `index:value` cells."""
    values = {}
    for pair in pairs:
        index_text, _, value_text = pair.partition(":")
        try:
            index = int(index_text)
            value = float(value_text)
        except ValueError as error:
            raise InputError(f"row {number}: {pair[:40]!r} is not `index:value`") from error
        if not 1 <= index <= MOST_FEATURES or index in values:
            raise InputError(f"row {number}: the index {index} must be new to its row, and from 1 to {MOST_FEATURES:,}")
        values[index] = value
    return np.array(list(values), dtype=np.int64), np.array(list(values.values()))


def _dense_matrix(rows: list[tuple[np.ndarray, np.ndarray]], options: Options) -> np.ndarray:
    highest_index = max((int(indices.max(initial=0)) for indices, _ in rows), default=0)
    # Trailing features that are zero throughout leave no trace, so new data take the training data's width.
    width = max(options.remembered("width", 0), highest_index)
    dtype = options.dtype
    if dtype == AUTO:
        sample = [row for block in sample_blocks(len(rows)) for row in rows[block]]
        dtype = dtype_for(_filled(sample, width, "float64"))
    return _filled(rows, width, dtype)


def _filled(rows: list[tuple[np.ndarray, np.ndarray]], width: int, dtype: str) -> np.ndarray:
    check_fits("the features", (len(rows), width), np.dtype(dtype).itemsize)
    x = np.zeros((len(rows), width), dtype)
    with np.errstate(over="ignore"):  # `Bags` reports what becomes infinite
        for row, (indices, values) in zip(x, rows, strict=True):
            row[indices - 1] = values
    return x


def find_text_format(path: Path, options: Options) -> str:
    """The one of these formats that a file's first lines show, or else "csv"."""
    rows = [line for _, line in islice(numbered_lines(path, options.encoding, "%"), 20)]
    if rows and rows[0].lower().startswith("@relation"):
        return "arff"
    if options.names or (content_suffix(path) in (".data", ".test") and _beside(path, ".names").is_file()):
        return "c45"
    matches = [_MILL_ROW.fullmatch(row) for row in rows]
    if all(matches) and any(match and match["pair"] for match in matches):
        return "mill"
    if rows and _UCI_MI_ROW.fullmatch(rows[0]):
        return "uci_mi"
    return "csv"
