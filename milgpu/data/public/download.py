"""The catalogue's files: found under `MILGPU_DATA` or downloaded there, and checked either way."""

import hashlib
import logging
import os
import tomllib
from functools import cache
from pathlib import Path
from urllib.parse import quote

from milgpu.runtime.errors import InputError
from milgpu.runtime.files import replacing

log = logging.getLogger(__name__)
HOST = "https://raw.githubusercontent.com"


@cache
def sources() -> dict[str, tuple[str, str]]:
    """Each file's address below the host, and its checksum."""
    table = tomllib.loads(Path(__file__).with_name("sources.toml").read_text(encoding="utf-8"))
    return {
        name: (f"{commit}/{quote(path)}", checksum)
        for commit, files in table.items()
        for name, (path, checksum) in files.items()
    }


def data_folder() -> Path:
    if folder := os.environ.get("MILGPU_DATA"):
        return Path(folder).expanduser()
    import pooch

    return Path(pooch.os_cache("milgpu"))


def local_file(name: str) -> Path:
    address, checksum = sources()[name]
    url, path = f"{os.environ.get('MILGPU_MIRROR', HOST).rstrip('/')}/{address}", data_folder() / name
    by_hand = f"download {url} yourself, and save it as {path}"
    if path.is_file():
        if not _matches(path, checksum):
            raise InputError(f"{path} is not the expected file ({checksum}); delete it, or {by_hand}")
        return path
    if os.environ.get("MILGPU_OFFLINE", "0") not in ("", "0"):
        raise InputError(f"{name} is not here, and MILGPU_OFFLINE forbids downloads; unset it, or {by_hand}")
    import pooch
    import requests

    log.info("downloading %s", url)
    with replacing(path) as temporary:
        try:
            pooch.HTTPDownloader(timeout=30, chunk_size=2**16)(url, str(temporary), None)
        except requests.RequestException as error:
            reason = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
            raise InputError(f"the download of {name} failed ({reason}); {by_hand}") from error
        if not _matches(temporary, checksum):
            raise InputError(f"the download of {name} is corrupt (it fails its checksum); try again, or {by_hand}")
    return path


def _matches(path: Path, checksum: str) -> bool:
    kind, _, expected = checksum.partition(":")
    content = path.read_bytes()
    if kind == "git":
        return hashlib.sha1(b"blob %d\0" % len(content) + content, usedforsecurity=False).hexdigest() == expected
    return hashlib.sha256(content).hexdigest() == expected
