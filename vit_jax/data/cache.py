"""Keeps an array per dataset in the user's cache folder. A damaged one counts as missing."""

import contextlib
import hashlib
import os
from pathlib import Path

import numpy as np
from etils import epath

from vit_jax.system import files, runtime

_SEAL_BYTES = hashlib.sha256().digest_size


def load(dataset: object, name: str, dtype: np.dtype, inputs: bytes = b"") -> np.ndarray | None:
    """Returns the array that was saved with the same dtype and `inputs`, or None."""
    try:
        content = memoryview(_path(dataset, name).read_bytes())
    except OSError:
        return None
    seal, values = content[:_SEAL_BYTES], content[_SEAL_BYTES:]
    return np.frombuffer(values, dtype) if seal == _seal(values, dtype, inputs) else None


def save(dataset: object, name: str, array: np.ndarray, inputs: bytes = b"") -> None:
    path, values = _path(dataset, name), array.tobytes()
    with contextlib.suppress(OSError):  # without a cache, the next start is only slower
        path.parent.mkdir(parents=True, exist_ok=True)
        with files.atomic_write(epath.Path(path)) as file:
            file.write(_seal(values, array.dtype, inputs))
            file.write(values)


def stamp(path: str) -> str:
    """Returns a key that changes whenever the file does, or nothing if it cannot be reached."""
    try:
        status = os.stat(path)  # noqa: PTH116 (a Path for each file would double the time)
    except OSError:
        return ""
    facts = f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return hashlib.sha256(os.fsencode(facts)).hexdigest()[:32]


def _path(dataset: object, name: str) -> Path:
    key = hashlib.sha256(os.fsencode(str(dataset))).hexdigest()[:16]
    return runtime.cache_dir() / "inspected" / f"{key}.{name}"


def _seal(values: bytes | memoryview, dtype: np.dtype, inputs: bytes) -> bytes:
    seal = hashlib.sha256(str(dtype).encode() + inputs)
    seal.update(values)
    return seal.digest()
