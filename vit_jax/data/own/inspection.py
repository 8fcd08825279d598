"""Opens each file once, to learn whether it decodes and which picture it shows.

The findings are cached by path, size and modification time, so only new files cost anything.
"""

import contextlib
import hashlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from etils import epath
from PIL import Image

from vit_jax.data.decoding import Unreadable, decode
from vit_jax.data.preprocessing import decoders
from vit_jax.system import files, runtime, terminal

_CACHE_VERSION = 1


class Finding(NamedTuple):
    stamp: str  # the file's size and time, when it was read
    problem: str = ""
    digest: str = ""  # of the file's bytes
    look: str = ""  # the same for a resized or recompressed copy, mostly; empty for a plain picture


def inspect_all(root: Path, paths: Sequence[str], thorough: bool = False) -> list[Finding]:
    """`thorough` ignores the cache, and decodes JPEGs at their full size."""
    name = hashlib.sha256(os.fsencode(root)).hexdigest()[:16]
    cache = runtime.cache_dir() / "inspected" / f"{name}-{_CACHE_VERSION}.json"
    known = {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        stored = {} if thorough else json.loads(cache.read_bytes())
        known = {path: Finding(*fields) for path, fields in stored.items()}

    def look_at(path: str) -> Finding:
        old, stamp = known.get(path), _stamp(path)
        is_current = old and old.stamp == stamp and not old.problem
        return old if old and is_current else _inspect(path, stamp, thorough)

    findings: list[Finding] = []
    with terminal.counter("Checking images", len(paths), " images") as bar:
        for first in range(0, len(paths), 256):
            findings.extend(decoders().map(look_at, paths[first : first + 256]))
            bar.update(len(findings) - first)
    current = dict(zip(paths, findings, strict=True))
    if current != known:
        with contextlib.suppress(OSError):  # without a cache, the next start is only slower
            cache.parent.mkdir(parents=True, exist_ok=True)
            with files.atomic_write(epath.Path(cache)) as file:
                file.write(json.dumps(current).encode())
    return findings


def _stamp(path: str) -> str:
    try:
        status = Path(path).stat()
    except OSError:
        return ""
    return f"{status.st_size} {status.st_mtime_ns}"


def _inspect(path: str, stamp: str, thorough: bool) -> Finding:
    try:
        image = decode(path, at_least=None if thorough else 32)
    except Unreadable as error:
        return Finding(stamp, problem=str(error))
    with Path(path).open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return Finding(stamp, digest=digest, look=_look(image))


def _look(image: Image.Image) -> str:
    """A difference hash: where a 9x8 grey thumbnail brightens from left to right."""
    grey = np.asarray(image.convert("L").resize((9, 8), Image.Resampling.BOX), np.int16)
    rises = np.diff(grey) > 0
    is_telling = 16 <= rises.sum() <= 48 and len(np.unique(rises, axis=0)) >= 6
    return np.packbits(rises).tobytes().hex() if is_telling else ""
