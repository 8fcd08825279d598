"""Writing files so that a crash leaves the old content or the new, and never a part."""

import contextlib
import json
import logging
import os
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import IO, Any

from etils import epath

from vit_jax.system import signals
from vit_jax.system.errors import UserError

_SECONDS_BETWEEN_UPLOADS = 1.1

log = logging.getLogger(__name__)


def resolve(path: str | os.PathLike[str]) -> epath.Path:
    """An absolute local path, or a remote one such as `gs://bucket/run` as it is."""
    given = epath.Path(path)
    return given if is_remote(given) else given.expanduser().resolve()


def is_remote(path: epath.Path) -> bool:
    return "://" in os.fspath(path)


@contextlib.contextmanager
def atomic_write(path: epath.Path) -> Iterator[IO[bytes]]:
    """Yields a file that takes the name `path` only if the block ends without an error."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    with signals.cleaning_up(partial.unlink):
        with partial.open("wb") as file:
            yield file
            if not is_remote(path):
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)


@contextlib.contextmanager
def staging_folder(parent: Path) -> Iterator[Path]:
    """A hidden folder for files that are moved into `parent` once they are all whole."""
    folder = tempfile.TemporaryDirectory(dir=parent, prefix=".staging-")
    with signals.cleaning_up(folder.cleanup):
        yield Path(folder.name)


class GrowingFile:
    """Starts a file anew, and appends to it. An object store cannot append, and takes one write of
    an object per second: so there the content waits for `flush`, which uploads in the background.
    """

    def __init__(self, path: epath.Path, content: bytes) -> None:
        self._path, self._content = path, bytearray(content)
        self._uploader = ThreadPoolExecutor(1, "upload") if is_remote(path) else None
        self._uploads, self._uploaded = list[Future[None]](), (-1, 0.0)  # the length and the time
        if self._uploader:
            self.flush()
        else:
            with atomic_write(path) as file:
                file.write(content)

    def append(self, content: bytes) -> None:
        if self._uploader:
            self._content += content
            return
        with self._path.open("ab") as file:
            file.write(content)

    def flush(self) -> None:
        while self._uploads and self._uploads[0].done():
            self._uploads.pop(0).result()
        if self._uploader:
            self._uploads.append(self._uploader.submit(self._upload))

    def close(self) -> None:
        self.flush()
        for upload in self._uploads:
            upload.result()

    def _upload(self) -> None:
        length, when = self._uploaded
        if len(self._content) > length:
            time.sleep(max(0, when + _SECONDS_BETWEEN_UPLOADS - time.monotonic()))
            self._path.write_bytes(content := bytes(self._content))
            self._uploaded = len(content), time.monotonic()


def decode_text(content: bytes, origin: object) -> str:
    """Decodes UTF-8, UTF-16 with a byte order mark, or else what Excel writes on Windows."""
    from bs4 import UnicodeDammit

    decoded = UnicodeDammit(content, user_encodings=["utf-8", "windows-1252"])
    if not (decoded.original_encoding or "utf").startswith("utf"):
        log.warning(f"{origin} is not UTF-8, so it was read as {decoded.original_encoding}.")
    return decoded.unicode_markup or ""


def write_json(path: epath.Path, value: Any) -> None:
    with atomic_write(path) as file:
        file.write((json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode())


def read_json(path: epath.Path) -> dict[str, Any]:
    try:
        value = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise UserError(f"{path} is missing. Restore it from a copy.") from None
    except ValueError as error:
        raise UserError(f"{path} is damaged ({error}). Restore it from a copy.") from None
    if not isinstance(value, dict):
        raise UserError(f"{path} does not hold a JSON object. Restore it from a copy.")
    return value
