"""NumPy's `.npz`, without pickles."""

import re
import zipfile
from pathlib import Path

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.data.formats.variables import from_variables
from milgpu.data.opening import seekable
from milgpu.data.options import Options
from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import check_fits, check_unpacked

EXPORT = "save it as np.savez(path, x=rows, bag_ids=id_of_each_row, labels=label_of_each_row)"


def read(path: Path, options: Options) -> Dataset:
    """Read bags from the arrays of an `.npz` file."""
    variables = {}
    with zipfile.ZipFile(seekable(path)) as archive:
        size = sum(member.file_size for member in archive.infolist())
        check_unpacked(path.stat().st_size, size, "save it again by np.savez, which does not compress")
        for member in archive.namelist():
            if member.endswith(".npy"):
                name = member.removesuffix(".npy")
                variables[name] = _read_array(archive, name)
    _gather_numbered_bags(variables)
    return from_variables(variables, options, EXPORT)


def _gather_numbered_bags(variables: dict[str, np.ndarray]) -> None:
    """Replace `arr_0`, `arr_1`, ..., which `np.savez(path, *bags)` writes, with one object array of the bags."""
    names = {}
    for name in variables:
        match = re.fullmatch(r"(?:arr|bag)_?(\d+)", name)
        if match:
            names[int(match[1])] = name
    if len(names) < 2 or any(variables[name].ndim != 2 for name in names.values()):
        return
    bags = np.empty(len(names), dtype=object)
    for index, number in enumerate(sorted(names)):
        bags[index] = variables.pop(names[number])
    variables["features"] = bags


def _read_array(archive: zipfile.ZipFile, name: str) -> np.ndarray:
    """One array. Its header is checked first, so that nothing is allocated for an array that is refused."""
    npy = np.lib.format
    member = f"{name}.npy"
    try:
        with archive.open(member) as file:
            version = npy.read_magic(file)
            read_header = npy.read_array_header_1_0 if version == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise InputError(f"{name!r} is a pickled object array, which could run code; {EXPORT}")
        check_fits(repr(name), shape, dtype.itemsize)
        with archive.open(member) as file:
            return npy.read_array(file, allow_pickle=False)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"its array {name!r} is damaged: {error}") from error
