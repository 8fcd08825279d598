"""Fetches a dataset's files once, into the data folder."""

import dataclasses
import hashlib
import http.client
import os
import urllib.request
from concurrent.futures import Future
from pathlib import Path
from threading import Thread
from typing import IO

from etils import epath

from vit_jax.system import files, runtime, terminal
from vit_jax.system.errors import DataUnavailable

CONNECT_SECONDS = 6.0
STALL_SECONDS = 30.0


@dataclasses.dataclass(frozen=True)
class Remote:
    url: str
    size: int
    sha256: str

    @property
    def name(self) -> str:
        return self.url.rsplit("/", 1)[1]


def data_dir() -> Path:
    return Path(os.environ.get("VIT_JAX_DATA_DIR") or runtime.cache_dir() / "data").expanduser()


def fetch(remote: Remote, folder: Path) -> Path:
    """Returns the file in `folder`, downloading and verifying it first if it is not there."""
    path = folder / remote.name
    if path.exists():
        return path
    try:
        with _connect(remote.url) as response:
            folder.mkdir(parents=True, exist_ok=True)
            with files.atomic_write(epath.Path(path)) as file:
                _copy(remote, response, file)
    except (OSError, http.client.HTTPException) as error:
        raise DataUnavailable(
            f"Cannot download {remote.url}: {getattr(error, 'reason', error)}.\n"
            f"Try again, or fetch it elsewhere and save it as {path} "
            "(VIT_JAX_DATA_DIR moves that folder).\n"
            "The quick start needs no download: --config=configs/vit_quickstart.py"
        ) from None
    return path


def _connect(url: str) -> IO[bytes]:
    """Opens `url` under one deadline. A socket's timeout would not cover the name lookup."""
    opened: Future[IO[bytes]] = Future()

    def attempt() -> None:
        try:
            opened.set_result(urllib.request.urlopen(url, timeout=STALL_SECONDS))
        except Exception as error:
            opened.set_exception(error)

    thread = Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(CONNECT_SECONDS)
    if not opened.done():
        raise TimeoutError(f"no answer in {CONNECT_SECONDS:g} seconds")
    return opened.result()


def _copy(remote: Remote, response: IO[bytes], file: IO[bytes]) -> None:
    digest, received = hashlib.sha256(), 0
    with terminal.counter(remote.name, remote.size, "B", always=True) as bar:
        while received <= remote.size and (chunk := response.read(1 << 16)):
            digest.update(chunk)
            received += file.write(chunk)
            bar.update(len(chunk))
    if received != remote.size:
        raise OSError(f"received {received:,} bytes instead of {remote.size:,}")
    if digest.hexdigest() != remote.sha256:
        raise OSError("the file's SHA-256 checksum is wrong")
