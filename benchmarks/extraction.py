"""Extraction, beside the time that RDKit or the encoder takes by itself on the same cores.

molecules  160 of the CHEMBL1862 set for each seed. The peer embeds, minimises and describes every conformer, on
           threads, and neither prunes nor writes.
images     the whole slide at two sizes of tile, and 10 colon images. The peer is the model alone, on tiles that are
           in memory already. Neither time has the loading of the model.
tiles      reading the tiles of a generated JPEG pyramid, with an encoder that does next to nothing. The peer is bare
           OpenSlide, in as many processes as there are cores, which have started already.
overview   the picture in which tissue is found, of a generated JPEG slide without a pyramid. The peer is bare
           OpenSlide, in as many processes, which only read the slide.
precision  the default encoder on real tiles, in float32 and in bfloat16.
memory     the peak of a process that extracts a generated slide, at 1 and at 16 times the area, with a tiny encoder.

It needs `MILGPU_DATA`, the extras `molecules` and `images`, and the default encoder.
"""

import itertools
import os
import shutil
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import h5py
import numpy as np
import pandas as pd
import torch
from joblib import Parallel, delayed

from benchmarks.tiled_tiff import write_slide
from benchmarks.tools import Row, Settings, in_new_process, threads, timed
from milgpu.data import extract_images, extract_molecules
from milgpu.data.raw.encoders import DEFAULT_ENCODER, Encoder
from milgpu.data.raw.pictures import BLOCK, open_picture
from milgpu.data.raw.tiles import OVERVIEW
from milgpu.runtime.device import multiplies_bfloat16

MOLECULES = 160
SEEDS = 2
BATCH = 32
SIDES = (8192, 32768)


def run(settings: Settings) -> Iterator[Row]:
    if "MILGPU_DATA" not in os.environ:
        yield Row("extraction", "", None, None, "not run: it needs MILGPU_DATA")
        return
    for part in (molecules, images, tiles, overview, precision, memory):
        if settings.task in part.__name__:
            with TemporaryDirectory() as scratch:
                yield from part(Path(os.environ["MILGPU_DATA"]), Path(scratch), settings)


def molecules(data: Path, scratch: Path, settings: Settings) -> Iterator[Row]:
    table = pd.read_csv(data / "molecules/moleculeace_CHEMBL1862_Ki.csv")
    for seed in range(settings.seed, settings.seed + SEEDS):
        some = table.sample(MOLECULES, random_state=seed)
        title = f"{MOLECULES} molecules, seed {seed}"
        ours, _ = timed(partial(extract_molecules, some, scratch / f"{seed}.parquet", random_state=seed))
        yield Row(title, "milgpu", ours, ours)
        theirs, _ = timed(partial(_rdkit, some.smiles.tolist(), seed))
        yield Row(title, "RDKit alone", theirs, ours, f"milgpu takes {ours / theirs:.2f} times this")


def _rdkit(all_smiles: list[str], seed: int) -> None:
    from milgpu.data.raw.conformers import DESCRIPTORS, STEPS, AllChem, Chem

    def one(smiles: str) -> None:
        mol = Chem.AddHs(Chem.MolFromSmiles(smiles))
        parameters = AllChem.ETKDGv3()
        parameters.randomSeed = seed + 1
        numbers = AllChem.EmbedMultipleConfs(mol, 5, parameters)
        AllChem.MMFFOptimizeMoleculeConfs(mol, maxIters=STEPS)
        for number in numbers:
            for kind in ("shape", "usrcat", "autocorr3d", "rdf"):
                DESCRIPTORS[kind](mol, number)

    with ThreadPoolExecutor(threads()) as pool:
        list(pool.map(one, all_smiles))


def images(data: Path, scratch: Path, settings: Settings) -> Iterator[Row]:
    (scratch / "colon").mkdir()
    for image in sorted(data.glob("colon/images/*"))[:10]:
        shutil.copy(image, scratch / "colon")
    for folder, tile in ((data / "wsi", 224), (data / "wsi", 112), (scratch / "colon", 50)):
        title = f"{folder.name}, tiles of {tile}"
        encoder = Encoder.of(DEFAULT_ENCODER, tile, None, torch.device(settings.device))
        batch = np.random.default_rng(0).integers(256, size=(BATCH, encoder.pixels, encoder.pixels, 3), dtype=np.uint8)
        encoder(batch)
        options: dict[str, Any] = {
            "encoder": encoder.module,
            "tile": tile,
            "pixels": encoder.pixels,
            "device": settings.device,
        }
        ours, report = timed(partial(extract_images, folder, scratch / title, **options))
        yield Row(title, "milgpu", ours, ours, f"{report.instances:,} tiles")
        theirs, _ = timed(partial(_encode, encoder, batch, report.instances))
        yield Row(title, "the encoder alone", theirs, ours, f"milgpu takes {ours / theirs:.2f} times this")


def _encode(encoder: Encoder, batch: np.ndarray, count: int) -> None:
    for start in range(0, count, BATCH):
        encoder(batch[: count - start], mixed=multiplies_bfloat16(encoder.device))


class _FirstPixel(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x[:, :, 0, 0]


def tiles(data: Path, scratch: Path, settings: Settings) -> Iterator[Row]:
    path = scratch / "slide.tiff"
    write_slide(path, 65536, 32768, jpeg_levels=3)
    options: dict[str, Any] = {"encoder": _FirstPixel(), "mpp": None, "pixels": 224, "device": "cpu"}
    ours, report = timed(partial(extract_images, path, scratch / "out", **options))
    title = f"{report.instances:,} tiles of a JPEG pyramid"
    yield Row(title, "milgpu", ours, ours, f"{report.instances / ours:,.0f} a second")
    with h5py.File(scratch / "out/slide.h5") as file:
        corners = file["coords"][:]
    theirs = _bare_seconds(path, corners, 224)
    yield Row(title, "OpenSlide alone", theirs, ours, f"milgpu has {theirs / ours:.0%} of this rate")


def overview(data: Path, scratch: Path, settings: Settings) -> Iterator[Row]:
    path = scratch / "slide.tiff"
    write_slide(path, 65536, 32768, jpeg_levels=1)
    title = "the overview of a slide without a pyramid"
    with open_picture(path) as slide:
        ours, _ = timed(partial(slide.overview, OVERVIEW))
        corners = np.array(list(itertools.product(range(0, slide.width, BLOCK), range(0, slide.height, BLOCK))))
    yield Row(title, "milgpu", ours, ours)
    yield Row(title, "OpenSlide alone", _bare_seconds(path, corners, BLOCK), ours)


def _bare_seconds(path: Path, corners: np.ndarray, side: int) -> float:
    with Parallel(threads()) as pool:
        pool(delayed(_read_bare)(path, corners[:1], side) for _ in range(4 * threads()))
        parts = np.array_split(corners, threads())
        seconds, _ = timed(lambda: pool(delayed(_read_bare)(path, part, side) for part in parts))
    return seconds


def _read_bare(path: Path, corners: np.ndarray, side: int) -> None:
    import openslide

    with openslide.OpenSlide(path) as slide:
        for corner in corners.tolist():
            np.asarray(slide.read_region(corner, 0, (side, side)).convert("RGB"))


def precision(data: Path, scratch: Path, settings: Settings) -> Iterator[Row]:
    encoder = Encoder.of(DEFAULT_ENCODER, 224, None, torch.device(settings.device))
    with open_picture(next((data / "wsi").iterdir())) as slide:
        places = itertools.product(range(600, 1400, 100), range(800, 2400, 200))
        batch = np.stack([np.asarray(slide.tile(x, y, (224, 224), 224)) for x, y in places])
    encoder(batch[:BATCH], mixed=True)
    ours, mixed = timed(partial(encoder, batch, mixed=True), 3)
    theirs, exact = timed(partial(encoder, batch), 3)
    cosine = torch.cosine_similarity(torch.from_numpy(mixed), torch.from_numpy(exact)).min()
    yield Row(f"{len(batch)} tiles", "bfloat16", ours, ours, f"least cosine {cosine:.5f}")
    yield Row(f"{len(batch)} tiles", "float32", theirs, ours)


def memory(data: Path, scratch: Path, settings: Settings) -> Iterator[Row]:
    for side in SIDES:
        write_slide(scratch / f"{side}.tiff", side, side)
        (seconds, count), peak = in_new_process(_extract, scratch / f"{side}.tiff")
        yield Row(f"a slide of {side:,} by {side:,}", "milgpu", seconds, None, f"{count:,} tiles, {peak}")


def _extract(path: Path) -> tuple[float, int]:
    encoder = torch.nn.AdaptiveAvgPool2d(4)
    seconds, report = timed(partial(extract_images, path, path.with_suffix(""), encoder=encoder, mpp=None, pixels=32))
    return seconds, report.instances
