"""Feature files as CLAM and TRIDENT write them: `.h5`, `.pt` and `.npy`."""

import pickle
import threading
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch import Tensor

from milgpu.core.bags import Bags
from milgpu.data.slides.extents import Extents, find_extents
from milgpu.runtime.errors import InputError, listed
from milgpu.runtime.limits import check_fits

SUFFIXES = (".h5", ".hdf5", ".pt", ".npy")  # of two files of one slide, the earlier kind is taken
# All that torch's weights-only loader needs for TRIDENT's `.pt`, which holds an array of floats.
_ARRAY_PARTS = [
    np.ndarray,
    np.dtype,
    *(type(np.dtype(kind)) for kind in "efd"),
    *((np.empty(0).__reduce__()[0], f"numpy.{core}.multiarray._reconstruct") for core in ("core", "_core")),
]
_safe_globals_lock = threading.Lock()  # torch keeps one list of allowed types for all threads


@dataclass(frozen=True)
class SlideFile:
    """One slide's file of features, which is read on demand.

    Attributes
    ----------
    path : Path
    shape : (patches, features)
    checksum : int
        Of the first and the last row.
    dtype : torch.dtype
        Of the tensor that `read` gives.
    """

    path: Path
    shape: tuple[int, int]
    checksum: int
    dtype: torch.dtype = torch.float32

    def read(self) -> Tensor:
        """Read the features, as a float tensor of shape (patches, features)."""
        with self._features() as features:
            x = _rows(features, slice(None))
        self.check_values(x)
        return x

    def decode_into(self, out: Tensor, rows: np.ndarray | None) -> None:
        """Fill `out` with all the rows, or with some, through the file's own library. No value is checked."""
        with self._features() as features:
            # A tensor is mapped into memory, so only the rows that are copied are read.
            x = features.detach().reshape(self.shape) if isinstance(features, Tensor) else _rows(features, slice(None))
            out.copy_(x if rows is None else x[rows])

    def extents(self) -> Extents | None:
        """Where the rows lie in the file, if they can be read as they are."""
        with self._features() as features:
            return find_extents(self.path, features)

    def stamp(self) -> tuple[int, int]:
        """The file's size, and the time of its last change."""
        with naming_faults(self.path):
            status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    def check_values(self, x: Tensor) -> None:
        """Raise `InputError` if one of the slide's features is not finite."""
        Bags(x, [len(x)], ids=[self.path.stem])

    def changed(self) -> InputError:
        """The error for a file that is no longer the one that was surveyed."""
        return InputError(f"{self.path.name} has changed since the run began; start it again")

    @contextmanager
    def _features(self) -> Iterator[Any]:
        with _opened(self.path) as (features, _):
            if tuple(features.shape) not in (self.shape, (1, *self.shape)):
                raise self.changed()
            yield features


def find_files(folder: Path) -> dict[str, Path]:
    """Find each slide's file of features.

    Parameters
    ----------
    folder : Path
        It holds the files, or else its `h5_files` and `pt_files` do, or else its one `features_*`.

    Returns
    -------
    dict of str to Path
        By slide id, sorted.
    """
    if not folder.is_dir():
        raise InputError(f"there is no folder {folder}")
    files = _files_in([folder]) or _files_in([folder / "h5_files", folder / "pt_files"])
    if not files:
        encoders = sorted(path for path in folder.glob("features_*") if path.is_dir())
        files = _files_in(encoders)
        if files and len(encoders) > 1:
            raise InputError(f"{folder} has the features {listed(path.name for path in encoders)}; name one's folder")
    if not files:
        raise InputError(f"{folder} has no .h5, .pt or .npy file; name the folder of the slides' features")
    files.sort(key=lambda path: -SUFFIXES.index(path.suffix.lower()))  # the preferred kind comes last, and wins
    by_slide = {path.stem: path for path in files}
    return dict(sorted(by_slide.items()))


def _files_in(folders: list[Path]) -> list[Path]:
    paths = []
    for folder in folders:
        if folder.is_dir():
            paths += sorted(folder.iterdir())
    return [path for path in paths if path.suffix.lower() in SUFFIXES and not path.name.startswith(".")]


def survey(path: Path) -> tuple[SlideFile | None, np.ndarray | None]:
    """Check a slide's file and find its shape, reading only two rows of its features.

    Parameters
    ----------
    path : Path

    Returns
    -------
    slide : SlideFile or None
        None for a slide without patches.
    coords : ndarray of shape (patches, 2) or None
    """
    with _opened(path) as (features, coords):
        shape = tuple(features.shape)
        if shape and shape[0] == 0:
            return None, None
        if len(shape) == 1:
            raise InputError(f"{path.name} holds one vector for the whole slide, not one for each patch")
        if len(shape) == 3 and shape[0] == 1:  # a batch of one slide
            shape = shape[1:]
        if len(shape) != 2 or 0 in shape:
            raise InputError(f"{path.name} holds an array of shape {shape}; expected (patches, features)")
        check_fits(path.name, shape, 4)
        n_patches, n_features = shape
        first = _rows(features, slice(0, 1))
        last = _rows(features, slice(n_patches - 1, None))
        coords = _coords_beside(path) if coords is None else np.asarray(coords)
    if coords is not None and coords.shape != (n_patches, 2):
        raise InputError(f"{path.name} has {n_patches} patches, but their coordinates have the shape {coords.shape}")
    return SlideFile(path, (n_patches, n_features), checksum_of_ends(first, last), first.dtype), coords


def checksum_of_ends(first: Tensor, last: Tensor) -> int:
    """A slide's checksum, from its first and its last row, each of shape (1, features)."""
    return zlib.crc32(torch.cat([first, last]).double().numpy().tobytes())


def _rows(features: Any, rows: slice) -> Tensor:
    """Some rows as a float tensor that owns its memory, and so outlives the file's memory map."""
    part = features[0, rows] if len(features.shape) == 3 else features[rows]
    if isinstance(part, Tensor):
        dtype = part.dtype if part.is_floating_point() else torch.float32
        return part.detach().to(dtype, copy=True)
    native = part.dtype.newbyteorder("=") if part.dtype.kind == "f" else np.float32
    return torch.from_numpy(np.require(part, native, ["C_CONTIGUOUS", "WRITEABLE", "OWNDATA", "ENSUREARRAY"]))


def _coords_beside(path: Path) -> np.ndarray | None:
    """A bare array's coordinates, from the HDF5 file that CLAM or TRIDENT keeps in a neighbouring folder."""
    for name in (f"h5_files/{path.stem}.h5", f"patches/{path.stem}.h5", f"patches/{path.stem}_patches.h5"):
        other = path.parent.parent / name
        if other.is_file():
            with h5py.File(other, "r") as file:
                return file["coords"][()] if "coords" in file else None
    return None


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Any]]:
    """The features and the coordinates (or None), as arrays that are read when they are sliced."""
    with naming_faults(path):
        if path.suffix.lower() == ".npy":
            yield _numeric(path, np.load(path, mmap_mode="r", allow_pickle=False)), None
        elif path.suffix.lower() == ".pt":
            yield _features_and_coords(path, _load_weights(path))
        else:
            with h5py.File(path, "r") as file:
                yield _features_and_coords(path, file)


@contextmanager
def naming_faults(path: Path) -> Iterator[None]:
    """Inside, a failure to read the file is an `InputError` that names it."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError as error:
        raise InputError(f"{path} is gone; start the run again") from error
    except pickle.UnpicklingError as error:
        raise InputError(f"{path.name} holds more than arrays, and could run code; save a bare tensor") from error
    except (OSError, EOFError, RuntimeError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{path.name} is cut short or damaged ({cause}); copy it again") from error


def _load_weights(path: Path) -> Any:
    with path.open("rb") as file:
        zipped = file.read(2) == b"PK"
    with _safe_globals_lock, torch.serialization.safe_globals(_ARRAY_PARTS):  # type: ignore[arg-type]
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipped)


def _features_and_coords(path: Path, content: Any) -> tuple[Any, Any]:
    """From an HDF5 file, a dict or a bare array."""
    if not hasattr(content, "keys"):
        return _numeric(path, content), None
    for name in ("features", "feats"):
        if name in content:
            return _numeric(path, content[name]), content.get("coords")
    if set(content.keys()) == {"coords"}:
        raise InputError(
            f"{path.name} holds only patch coordinates, as the patching step writes them; "
            "extract the features, and name their folder"
        )
    raise InputError(f"{path.name} has no 'features'; it has {listed(content.keys())}")


def _numeric(path: Path, features: Any) -> Any:
    dtype = getattr(features, "dtype", None)
    if isinstance(features, Tensor) or getattr(dtype, "kind", "O") in "biuf":
        return features
    raise InputError(f"{path.name} does not hold an array of numbers")
