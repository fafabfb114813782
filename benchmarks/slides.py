"""Generated slide files: the rate at which the feed delivers them, and the peak memory of training on 4 GB of them.

The feed reads 1 GB in shuffled order, scales it and puts it on the device, with the default cache, which is too small
to hold it. Its time is the median of the epochs after the first, when the files are in the system's page cache. The
peer is `numpy.copyto` of as many bytes between two arrays in memory.
"""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import h5py
import numpy as np
import torch

import milgpu
from benchmarks.deep import new_trainer
from benchmarks.tools import PLAIN, Row, Settings, in_new_process, timed
from milgpu.core.metrics import auc
from milgpu.learners import ABMIL

EPOCHS = 2
FED_SLIDES = 20


def write_slides(folder: Path, count: int = 100, side: int = 112, features: int = 1024) -> dict[str, np.ndarray]:
    """In CLAM's layout: a disc of tissue, which in every second slide holds a smaller disc of shifted patches.

    Gives each slide's mask of those.
    """
    (folder / "h5_files").mkdir(parents=True)
    rng, grid = np.random.default_rng(0), np.indices((side, side)).reshape(2, -1).T
    tissue = grid[np.hypot(*(grid - (side - 1) / 2).T) <= side / 2]
    regions, lines = {}, ["case_id,slide_id,label"]
    for number in range(count):
        centre, name = rng.uniform(0.3, 0.7, 2) * side, f"slide_{number:03}"
        regions[name] = (np.hypot(*(tissue - centre).T) < side / 7) & bool(number % 2)
        x = rng.standard_normal((len(tissue), features), dtype=np.float32)
        x[regions[name], :32] += 5 / min(features, 32) ** 0.5
        with h5py.File(folder / "h5_files" / f"{name}.h5", "w") as file:
            file["features"], file["coords"] = x, (256 * tissue).astype(np.int32)
        lines.append(f"patient_{number // 2},{name},{'tumour' if number % 2 else 'normal'}")
    (folder / "labels.csv").write_text("\n".join(lines) + "\n")
    return regions


def _train(folder: Path, device: str) -> tuple[float, np.ndarray]:
    data = milgpu.read(folder, labels=folder / "labels.csv", positive="tumour")
    train, learner = data[:-10], ABMIL(epochs=EPOCHS, batch_size=1, device=device, **PLAIN)
    assert train.labels is not None
    labels = train.labels
    seconds, model = timed(lambda: learner.fit(train.bags, labels, groups=train.groups))
    return seconds, model.instance_scores(data.bags[-10:])


def append_rows(path: Path, arrays: dict[str, np.ndarray]) -> None:
    """Add rows to the datasets of an HDF5 file, in the layout of TRIDENT's files: a chunk for each row."""
    with h5py.File(path, "a") as file:
        for name, rows in arrays.items():
            if name not in file:
                width = rows.shape[1]
                file.create_dataset(name, (0, width), rows.dtype, chunks=(1, width), maxshape=(None, width))
            file[name].resize(len(file[name]) + len(rows), 0)
            file[name][-len(rows) :] = rows


def _write_in_one_row_chunks(stem: Path, x: np.ndarray) -> None:
    append_rows(stem.with_suffix(".h5"), {"features": x, "coords": np.zeros((len(x), 2), np.int64)})


def _write_contiguous(stem: Path, x: np.ndarray) -> None:
    with h5py.File(stem.with_suffix(".h5"), "w") as file:
        file["features"] = x


WRITERS: dict[str, Callable[[Path, np.ndarray], None]] = {
    "TRIDENT's .h5": _write_in_one_row_chunks,
    "contiguous .h5": _write_contiguous,
    "CLAM's .pt": lambda stem, x: torch.save(torch.tensor(x), stem.with_suffix(".pt")),
    ".npy": np.save,
}


def _copy_seconds(n_bytes: int) -> float:
    source = np.ones(n_bytes, np.uint8)
    target = source.copy()
    return timed(partial(np.copyto, target, source), 5)[0]


def _feed_rates(layout: str, settings: Settings) -> Iterator[Row]:
    rng = np.random.default_rng(settings.seed)
    sizes = rng.integers(5000, 20_000, FED_SLIDES)
    x = rng.standard_normal((sizes.max(), 1024), dtype=np.float32)
    with tempfile.TemporaryDirectory() as name:
        for number, size in enumerate(sizes):
            WRITERS[layout](Path(name) / str(number), x[:size])
        bags = milgpu.read(name).bags
        learner = ABMIL(batch_size=1, device=settings.device, **PLAIN)
        scaler_seconds, trainer = timed(partial(new_trainer, learner, bags, np.arange(FED_SLIDES) % 2))

        def epoch() -> float:
            corners = [some.x[0, 0].clone() for some, _ in trainer.feed(rng.permutation(FED_SLIDES)[:, None])]
            return float(torch.stack(corners).sum())  # which waits for a GPU

        epoch()
        seconds, _ = timed(epoch, 5)
    n_bytes = int(sizes.sum()) * x[0].nbytes
    title = f"an epoch's feed, {n_bytes / 1e9:.1f} GB, {layout}"
    note = f"{n_bytes / seconds / 1e9:.1f} GB/s; the first pass, for the scaler, took {scaler_seconds:.1f} s"
    yield Row(title, f"milgpu, {settings.device}", seconds, seconds, note)
    copying = _copy_seconds(n_bytes)
    yield Row(title, "a copy in memory", copying, seconds, f"{n_bytes / copying / 1e9:.1f} GB/s")


def _training(settings: Settings) -> Row:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        regions = write_slides(folder)
        size = sum(path.stat().st_size for path in folder.rglob("*.h5"))
        (seconds, scores), peak = in_new_process(_train, folder, settings.device)
    truth = np.concatenate(list(regions.values())[-10:]) * 1
    title = f"ABMIL, {EPOCHS} epochs, {size / 1e9:.1f} GB of slides"
    return Row(
        title, f"milgpu, {settings.device}", seconds, None, f"{peak}, held-out patch AUC {auc(truth, scores):.3f}"
    )


def run(settings: Settings) -> Iterator[Row]:
    for layout in WRITERS:
        yield from _feed_rates(layout, settings)
    if not settings.quick:
        yield _training(settings)
