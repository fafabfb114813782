"""The records of an SDF as text, for which RDKit is not needed."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

END = "$$$$\n"


def as_record(title: str, block: str, properties: Mapping[str, Any]) -> str:
    """A record from a mol block, which may have properties already, under a new title and with more properties."""
    _, _, body = block.partition("\n")
    fields = "".join(f">  <{one_line(key)}>\n{one_line(value)}\n\n" for key, value in properties.items())
    return f"{one_line(title)}\n{body}{fields}{END}"


def records(path: Path) -> Iterator[tuple[str, str]]:
    """Each record's title, and its text without the line that ends it."""
    lines: list[str] = []
    with path.open(encoding="utf-8") as file:
        for line in file:
            if line != END:
                lines.append(line)
            elif lines:
                yield lines[0].strip(), "".join(lines)
                lines = []


def one_line(value: Any) -> str:
    """A value as a title or a property has it."""
    return " ".join(str(value).split())
