"""NumPy's `.npz`, without pickles."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.data.formats.variables import from_variables
from milgpu.data.options import Options
from milgpu.runtime.errors import InputError
from milgpu.runtime.limits import check_fits

OPTIONS = ("features",)
EXPORT = "save it as np.savez(path, x=rows, bag_ids=id_of_each_row, labels=label_of_each_row)"


def read(path: Path, options: Options) -> Dataset:
    with zipfile.ZipFile(path) as archive:
        variables = {name[:-4]: _array(archive, name) for name in archive.namelist() if name.endswith(".npy")}
    # np.savez(path, *bags) writes arr_0, arr_1, ...
    numbered = {int(m[2]): name for name in variables if (m := re.fullmatch(r"(arr|bag)_?(\d+)", name))}
    if len(numbered) > 1 and all(variables[name].ndim == 2 for name in numbered.values()):
        cells = np.empty(len(numbered), dtype=object)
        for place, number in enumerate(sorted(numbered)):
            cells[place] = variables.pop(numbered[number])
        variables["features"] = cells
    return from_variables(variables, options, EXPORT)


def _array(archive: zipfile.ZipFile, name: str) -> Any:
    npy = np.lib.format
    try:
        with archive.open(name) as file:
            header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
            shape, _, dtype = header(file)
        if dtype.hasobject:
            raise InputError(f"{name[:-4]!r} is a pickled object array, which could run code; {EXPORT}")
        check_fits(repr(name[:-4]), shape, dtype.itemsize)
        with archive.open(name) as file:
            return npy.read_array(file, allow_pickle=False)
    except InputError:
        raise
    except ValueError as error:
        raise InputError(f"its array {name[:-4]!r} is damaged: {error}") from error
