"""The catalogue's files: found under `MILGPU_DATA` or downloaded there, and checked either way."""

import hashlib
import logging
import os
import time
import tomllib
from functools import cache
from http import HTTPStatus
from pathlib import Path
from urllib.parse import quote

from milgpu.runtime.errors import InputError
from milgpu.runtime.files import is_offline, replacing

log = logging.getLogger(__name__)
HOST = "https://raw.githubusercontent.com"
PAUSES = (1, 4)  # seconds before the second and the third try


@cache
def sources() -> dict[str, tuple[str, str]]:
    """The address below `HOST` and the checksum of each file in `sources.toml`, by its path in the data folder."""
    text = Path(__file__).with_name("sources.toml").read_text(encoding="utf-8")
    found = {}
    for repository_at_commit, files in tomllib.loads(text).items():
        for name, (path, checksum) in files.items():
            found[name] = (f"{repository_at_commit}/{quote(path)}", checksum)
    return found


def data_folder() -> Path:
    """The folder of downloaded files: `MILGPU_DATA`, or else the user's cache folder."""
    folder = os.environ.get("MILGPU_DATA")
    if folder:
        return Path(folder).expanduser()
    import pooch

    return Path(pooch.os_cache("milgpu"))


def local_file(name: str) -> Path:
    """Find one of the catalogue's files in the data folder, or download it there.

    `MILGPU_MIRROR` replaces `HOST`, and `MILGPU_OFFLINE=1` forbids downloads.

    Parameters
    ----------
    name : str
        A key of `sources()`, such as "musk/clean1.data".

    Returns
    -------
    Path
        The file, which has passed its checksum.
    """
    address, checksum = sources()[name]
    host = os.environ.get("MILGPU_MIRROR", HOST).rstrip("/")
    url = f"{host}/{address}"
    path = data_folder() / name
    by_hand = f"download {url} yourself, and save it as {path}"
    if path.is_file():
        if not _matches(path, checksum):
            raise InputError(f"{path} is not the expected file ({checksum}); delete it, or {by_hand}")
        return path
    if is_offline():
        raise InputError(f"{name} is not here, and MILGPU_OFFLINE forbids downloads; unset it, or {by_hand}")
    log.info("downloading %s", url)
    with replacing(path) as temporary:
        for pause in (*PAUSES, None):
            fault, may_pass = _download(url, temporary, checksum)
            if not fault:
                break
            if pause is None or not may_pass:
                raise InputError(f"the download of {name} failed ({fault}); {by_hand}")
            log.info("that failed (%s); trying again", fault)
            time.sleep(pause)
    return path


def _download(url: str, path: Path, checksum: str) -> tuple[str, bool]:
    """Try once. Give what went wrong, or "", and whether another try may go better."""
    import pooch
    import requests

    try:
        pooch.HTTPDownloader(timeout=30, chunk_size=2**16)(url, str(path), None)
    except requests.RequestException as error:
        if error.response is None:
            return type(error).__name__, True
        status = error.response.status_code
        return f"HTTP {status}", status == HTTPStatus.TOO_MANY_REQUESTS or status >= HTTPStatus.INTERNAL_SERVER_ERROR
    return "" if _matches(path, checksum) else "it fails its checksum", True


def _matches(path: Path, checksum: str) -> bool:
    """Whether a file has a checksum, which is `sha256:HASH` or `git:BLOB_ID`."""
    kind, _, expected = checksum.partition(":")
    content = path.read_bytes()
    if kind == "git":
        blob = b"blob %d\0" % len(content) + content
        return hashlib.sha1(blob, usedforsecurity=False).hexdigest() == expected
    return hashlib.sha256(content).hexdigest() == expected
