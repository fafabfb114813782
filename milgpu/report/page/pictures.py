"""Small pictures for the page, each as an address that holds its bytes: tiles, patches, molecules and maps."""

import base64
import io
import logging
from collections.abc import Collection, Sequence
from importlib.util import find_spec
from typing import Any, NamedTuple

import numpy as np

from milgpu.core.dataset import Dataset
from milgpu.core.schema import Tiling
from milgpu.report.scored_slides import grid_step
from milgpu.runtime.errors import InputError

log = logging.getLogger(__name__)
PIXELS = 160
MOST_CELLS = 120  # along a side of a map
LOW, NEUTRAL, HIGH = (59, 76, 192), (226, 226, 226), (200, 30, 40)


class Map(NamedTuple):
    """The scores of a bag's instances by their positions.

    Attributes
    ----------
    address : str
    aspect : float
        Its width over its height.
    places : ndarray of shape (instances, 2)
        Where each lies, as shares of the width and the height.
    """

    address: str
    aspect: float
    places: np.ndarray


def data_address(content: bytes, kind: str) -> str:
    """The address of an image of a kind such as "png"."""
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def _encoded(pixels: Any, kind: str) -> str:
    from PIL import Image

    file = io.BytesIO()
    Image.fromarray(np.asarray(pixels)).save(file, kind, quality=85)
    return data_address(file.getvalue(), kind)


def score_map(coords: np.ndarray, scores: np.ndarray, neutral: float) -> Map:
    """Of positions along a line or in a plane. Where several instances share a cell, the highest score shows."""
    is_line = coords.shape[1] == 1
    offsets = np.column_stack([coords, np.zeros(len(coords))])[:, :2].astype(np.float64)
    offsets -= offsets.min(0)
    span = float(offsets.max()) or 1.0
    spacing = span / max(len(coords) - 1, 1) if is_line else grid_step(offsets) or span / np.sqrt(2 * len(coords))
    cells = (offsets / max(spacing, span / (MOST_CELLS - 1))).round().astype(np.int64)
    width, height = (cells.max(0) + 1).tolist()
    highest = np.full((height, width), -np.inf)
    np.maximum.at(highest, (cells[:, 1], cells[:, 0]), scores)

    limit = float(np.abs(scores - neutral).max()) or 1.0
    ends = [neutral - limit, neutral, neutral + max(scores.max() - neutral, limit / 4)]
    colours = [np.interp(highest, ends, channel) for channel in zip(LOW, NEUTRAL, HIGH, strict=True)]
    pixels = np.stack([*colours, 255 * np.isfinite(highest)], -1).astype(np.uint8)
    return Map(_encoded(pixels, "png"), 12.0 if is_line else width / height, (cells + 0.5) / (width, height))


def tiles(name: str, tiling: Tiling | None, corners: np.ndarray) -> list[str] | None:
    """Some tiles of one slide; None if its image is not known, has moved, or cannot be read."""
    if tiling is None or tiling.image is None or not tiling.size or not tiling.image.is_file():
        return None
    from milgpu.data.raw.pictures import open_picture

    size = (round(tiling.size), round(tiling.height or tiling.size))
    try:
        with open_picture(tiling.image) as picture:
            return [_encoded(picture.tile(x, y, size, PIXELS), "jpeg") for x, y in corners.round().astype(int).tolist()]
    except InputError as error:
        log.warning("warning: the page shows no tiles of %s, since %s", name, error)
        return None


def patches(x: np.ndarray, shape: Sequence[int]) -> list[str]:
    """Instances that are raw pixels, on one scale of brightness. Only three channels are taken for colours."""
    images = x.reshape(len(x), shape[0], shape[1], -1).astype(np.float64)
    images = images if images.shape[-1] == 3 else images.mean(-1)
    images = (255 * (images - images.min()) / (np.ptp(images) or 1.0)).astype(np.uint8)
    return [_encoded(image[:: -(-shape[0] // PIXELS), :: -(-shape[1] // PIXELS)], "png") for image in images]


def molecules(data: Dataset, instances: Collection[int]) -> dict[int, tuple[str, str]]:
    """For each of some conformers, its molecule's formula and its own shape. It is empty without the SDF or RDKit."""
    if data.conformers is None or data.instance_ids is None or not data.conformers.is_file() or not find_spec("rdkit"):
        return {}
    from rdkit import Chem
    from rdkit.Chem import rdDepictor, rdMolTransforms

    from milgpu.data.numbers import one_line
    from milgpu.data.raw.molecules import records

    wanted = {one_line(data.instance_ids[instance]): instance for instance in instances}
    drawn = {}
    for title, text in records(data.conformers):
        if title in wanted and (molecule := Chem.MolFromMolBlock(text)) is not None:
            formula = Chem.Mol(molecule)
            rdDepictor.Compute2DCoords(formula)
            rdMolTransforms.CanonicalizeConformer(molecule.GetConformer())  # so that its broadest side faces us
            drawn[wanted[title]] = (_drawing(formula, 2 * PIXELS), _drawing(molecule, PIXELS))
    return drawn


def _drawing(molecule: Any, width: int) -> str:
    from rdkit.Chem.Draw import rdMolDraw2D

    drawer: Any = rdMolDraw2D.MolDraw2DSVG(width, PIXELS)
    drawer.drawOptions().bondLineWidth = 1
    drawer.DrawMolecule(molecule)
    drawer.FinishDrawing()
    return data_address(drawer.GetDrawingText().encode(), "svg+xml")
