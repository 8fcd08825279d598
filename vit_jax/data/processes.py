"""Decoding in processes, through grain. On a large host threads cannot feed the accelerators,
because each picture holds the interpreter's lock for a tenth of a millisecond or more."""

import contextlib
import itertools
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import threading
import types
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeVar

import numpy as np

from vit_jax.data.source import Source
from vit_jax.system import runtime
from vit_jax.system.errors import UserError

VARIABLE = "VIT_JAX_DECODER_PROCESSES"
_FEWEST_CORES = 16  # below it, the threads keep every core busy
_LARGEST_SOURCE = 2**28  # in bytes, since each process gets a copy
_PARTS_IN_FLIGHT = 6  # for each process, in grain's queues
_SHARED_MEMORY = Path("/dev/shm")

T = TypeVar("T")

log = logging.getLogger(__name__)


def process_count(source: Source, part_bytes: int, on_accelerator: bool) -> int:
    """0 means threads. So it is for a source that holds pixels, or cannot be sent to a process."""
    is_large = on_accelerator and runtime.cores() >= _FEWEST_CORES
    wanted = os.environ.get(VARIABLE, "").strip() or str((runtime.cores() - 2) * is_large)
    if not wanted.isdecimal() or int(wanted) > 1024:
        raise UserError(f"{VARIABLE} must be a whole number from 0 to 1,024, not {wanted!r}.")
    if not (count := int(wanted)) or not _can_travel(source):
        return 0
    needed = count * _PARTS_IN_FLIGHT * part_bytes
    if _SHARED_MEMORY.exists() and shutil.disk_usage(_SHARED_MEMORY).free < needed:
        log.warning(
            f"Decoding runs in threads, which is slower, because {_SHARED_MEMORY} has less than "
            f"{needed / 1e9:.1f} GB free. For Docker, raise --shm-size."
        )
        return 0
    return count


def in_processes(function: Callable[[int], T], items: range, count: int) -> Iterator[T]:
    """`map(function, items)`. Arrays come back through shared memory."""
    import grain

    numbers = grain.MapDataset.range(items.start, items.stop)
    parts = numbers.map(function).to_iter_dataset(grain.ReadOptions(0, 0))
    results = iter(parts.mp_prefetch(grain.MultiprocessingOptions(count, 2), _serve_the_parent))
    with contextlib.closing(results):
        with _without_main():
            first = list(itertools.islice(results, count))  # one from each: so all have started
        while first:
            yield first.pop(0)
        yield from results


def _can_travel(source: Source) -> bool:
    import cloudpickle

    if not isinstance(source.read(np.zeros(1, int))[0][0], bytes | str | os.PathLike):
        return False
    try:
        return len(cloudpickle.dumps(source)) <= _LARGEST_SOURCE
    except Exception:  # a user's source may hold a lock, a socket or anything else
        return False


@contextlib.contextmanager
def _without_main() -> Iterator[None]:
    """Or each new process would run the user's script again."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    try:
        yield
    finally:
        sys.modules["__main__"] = main


def _serve_the_parent(index: int, count: int) -> None:
    """A signal to the whole job must leave the parent time to save. Without a parent, exit."""

    def exit_with_parent() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(0)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()
