"""Vanwinckelen's layout: `%` comments, then `bag bag_label instance instance_label features...`, split by spaces."""

from dataclasses import replace
from functools import partial
from pathlib import Path

from milgpu.core.dataset import Dataset
from milgpu.data.options import Options
from milgpu.data.tables.blocks import chunks
from milgpu.data.tables.reader import read_table
from milgpu.data.tables.source import Source
from milgpu.data.text import find_encoding, open_text
from milgpu.runtime.errors import InputError

OPTIONS = ("encoding",)


def read(path: Path, options: Options) -> Dataset:
    opener = partial(open_text, path, find_encoding(path, options.encoding))
    with opener() as file:
        rows = ((number, line.split()) for number, line in enumerate(file) if line.strip()[:1] not in ("", "%"))
        skip, first = next(rows, (0, []))
    if len(first) < 5:
        raise InputError(f"row {skip + 1} needs a bag, its label, an instance, its label and at least one feature")
    features = [f"f{place}" for place in range(1, len(first) - 3)]
    columns = ["bag", "bag_label", "instance", "instance_label", *features]
    source = Source(columns, partial(chunks, opener, " ", skip, len(columns)))
    return read_table(source, replace(options, ignore=(*options.ignore, "instance")))
