"""What all plots share. They are drawn without pyplot, so they need no display and leave no global state."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from milgpu.runtime.files import replacing

STYLE: Any = {"pdf.fonttype": 42, "svg.hashsalt": "milgpu"}  # many journals refuse Type 3 fonts
UNDATED = {"png": {"Software": None}, "pdf": {"CreationDate": None}, "svg": {"Date": None}}


def literal(text: object) -> str:
    """A user's text with its dollar signs escaped, so that matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")


def save_figure(figure: Figure, path: Path) -> None:
    """Write a figure as a PDF or SVG file if its suffix says so, and else as a PNG file, whole or not at all."""
    kind = path.suffix[1:] if path.suffix in (".pdf", ".svg") else "png"
    with replacing(path) as temporary, rc_context(STYLE):
        figure.savefig(temporary, format=kind, dpi=110, metadata=UNDATED[kind])
