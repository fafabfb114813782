"""What all plots share. They are drawn without pyplot, so they need no display and leave no global state."""

from pathlib import Path

from matplotlib.figure import Figure

from milgpu.runtime.files import replacing


def literal(text: object) -> str:
    """A user's text with its dollar signs escaped, so that matplotlib does not read it as mathematics."""
    return str(text).replace("$", r"\$")


def save_figure(figure: Figure, path: Path) -> None:
    """Write a figure as a PNG file, whole or not at all."""
    with replacing(path) as temporary:
        figure.savefig(temporary, format="png", dpi=110, metadata={"Software": None})
