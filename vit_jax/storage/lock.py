"""Keeps a second trainer out of a workdir. The system drops the lock when its process dies."""

import contextlib
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import filelock
from etils import epath

from vit_jax.system import files
from vit_jax.system.errors import UserError


@contextlib.contextmanager
def locked(workdir: epath.Path) -> Iterator[None]:
    if files.is_remote(workdir):  # object stores have no locks
        yield
        return
    folder = Path(workdir)
    lock, owner = filelock.FileLock(folder / ".lock", blocking=False), folder / ".owner"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout:
        who = owner.read_text() if owner.exists() else "another process"
        raise UserError(
            f"{folder} is in use by {who}. Stop that run, or choose another --workdir."
        ) from None
    except OSError as error:
        raise UserError(
            f"Cannot write to {folder}: {error.strerror}. Choose another --workdir."
        ) from None
    try:
        owner.write_text(f"process {os.getpid()} on {socket.gethostname()}")
        yield
    finally:
        with contextlib.suppress(OSError):
            owner.unlink()
        lock.release()
