"""Training on 4 GB of generated slide files, in a process of its own, for its peak memory."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import h5py
import numpy as np

import milgpu
from benchmarks.tools import Row, Settings, in_new_process, timed
from milgpu.core.metrics import auc
from milgpu.learners import ABMIL

EPOCHS = 2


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
    train, learner = data[:-10], ABMIL(epochs=EPOCHS, batch_size=1, device=device)
    assert train.labels is not None
    labels = train.labels
    seconds, model = timed(lambda: learner.fit(train.bags, labels, train.groups))
    return seconds, model.instance_scores(data.bags[-10:])


def run(settings: Settings) -> Iterator[Row]:
    with tempfile.TemporaryDirectory() as name:
        regions = write_slides(folder := Path(name))
        size = sum(path.stat().st_size for path in folder.rglob("*.h5"))
        (seconds, scores), peak = in_new_process(_train, folder, settings.device)
    note = f"{peak}, held-out patch AUC {auc(np.concatenate(list(regions.values())[-10:]) * 1, scores):.3f}"
    yield Row(
        f"ABMIL, {EPOCHS} epochs, {size / 1e9:.1f} GB of slides", f"milgpu, {settings.device}", seconds, None, note
    )
