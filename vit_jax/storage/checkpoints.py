"""Orbax checkpoints, one folder a step, with checksums: Orbax restores damaged data silently.

A checkpoint holds named items, each a flat dict of arrays that can be read without the others,
and a JSON record with every array's shape, type and CRC-32.
"""

import contextlib
import functools
import itertools
import json
import logging
import sys
import traceback
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from etils import epath

from vit_jax.data.source import checksum
from vit_jax.system import hosts, parallel
from vit_jax.system.errors import UserError

FORMAT_VERSION = 1
Tree = Any

log = logging.getLogger(__name__)


class Damaged(UserError):
    pass


@functools.cache
def _orbax() -> Any:
    """Imports Orbax, and quietens it: it logs each failure, with tracebacks, before raising it."""
    import orbax.checkpoint

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        frames = traceback.extract_tb(record.exc_info[2]) if record.exc_info else []
        places = [record.pathname, str(record.msg), *(frame.filename for frame in frames)]
        return not any("orbax" in place or "tensorstore" in place for place in places)

    def on_unraisable(failure: Any, previous: Any = sys.unraisablehook) -> None:
        if str(failure.exc_value) != "Event loop is closed":  # reads that outlive a failed one
            previous(failure)

    for name in ("absl", "asyncio"):  # asyncio reports the writes that fail after the first
        logging.getLogger(name).addFilter(is_from_elsewhere)
    sys.unraisablehook = on_unraisable
    return orbax.checkpoint


class Checkpoints:
    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self._writer: Any = None

    def steps(self) -> list[int]:
        names = [path.name for path in self.folder.iterdir()] if self.folder.exists() else []
        return sorted(int(name) for name in names if name.isascii() and name.isdigit())

    def save(self, step: int, items: Mapping[str, Tree], notes: Mapping[str, Any]) -> None:
        """Returns once the arrays are copied. The write goes on until `wait` returns."""
        ocp = _orbax()
        flat = {name: by_path(tree) for name, tree in items.items()}
        record = {
            "format_version": FORMAT_VERSION,
            "notes": notes,
            "arrays": {name: jax.tree.map(_describe, arrays) for name, arrays in flat.items()},
        }
        parts = {name: ocp.args.PyTreeSave(arrays) for name, arrays in flat.items() if arrays}
        signed = ocp.args.JsonSave({**record, "checksum": _sign(record)})
        self._writer = self._writer or ocp.AsyncCheckpointer(ocp.CompositeCheckpointHandler())
        with self._reporting_write_errors():
            args = ocp.args.Composite(record=signed, **parts)
            self._writer.save(self.folder / str(step), args=args)

    def wait(self) -> None:
        if self._writer:
            with self._reporting_write_errors():
                self._writer.wait_until_finished()

    def load(self, step: int, templates: Mapping[str, Tree]) -> tuple[dict[str, Tree], dict]:
        """Reads and verifies some items as NumPy arrays, shaped like `templates`, and the notes."""
        path = self.folder / str(step)
        try:
            record = json.loads((path / "record" / "metadata").read_bytes())
            if record.pop("checksum") != _sign(record):
                raise ValueError("its record does not match its checksum")
            require_version(record, FORMAT_VERSION, path)
            items = {
                name: _read_item(path / name, record["arrays"][name], template)
                for name, template in templates.items()
            }
        except (UserError, PermissionError, MemoryError):
            raise
        except Exception as error:  # Orbax raises a bare Exception for a truncated file
            raise Damaged(f"The checkpoint {path} is damaged: {_brief(error)}.") from None
        return items, record["notes"]

    def load_newest_whole(
        self, templates: Mapping[str, Tree]
    ) -> tuple[dict[str, Tree], dict] | None:
        """Like `load`, but sets damaged checkpoints aside until one is whole."""
        found, damaged = None, {}
        with hosts.together():
            for step in reversed(self.steps()):
                try:
                    found = self.load(step, templates)
                    break
                except Damaged as error:
                    damaged[step] = error
        with hosts.together():
            for step, problem in damaged.items() if hosts.is_lead() else ():
                names = (self.folder / f"{step}.damaged-{n}" for n in itertools.count(1))
                aside = next(name for name in names if not name.exists())
                (self.folder / str(step)).rename(aside)
                log.warning(f"{problem} It is kept as {aside.name}; training goes back before it.")
        return found

    def prune(self, latest: int, also: Collection[int | None]) -> None:
        """Deletes all but the `latest` newest steps and `also`, and what a crash left behind."""
        self.wait()
        with hosts.together():  # or the lead could delete the next save as another host begins it
            if hosts.is_lead() and self.folder.exists():
                self._delete(latest, also)

    def _delete(self, latest: int, also: Collection[int | None]) -> None:
        for step in set(self.steps()[:-latest]) - set(also):
            # Renamed first, so that a crash cannot leave half a checkpoint under a step's name.
            (self.folder / str(step)).rename(self.folder / f"{step}.deleted")
        for path in list(self.folder.iterdir()):
            if path.name.endswith(".deleted") or ".orbax-checkpoint-tmp" in path.name:
                path.rmtree()

    @contextlib.contextmanager
    def _reporting_write_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._writer = None
            raise UserError(
                f"Cannot write a checkpoint in {self.folder}: {_brief(error)}. Earlier checkpoints "
                "are whole. Free some space or mend the permissions, and run the command again."
            ) from None


def require_version(record: Mapping[str, Any], known: int, path: epath.Path) -> None:
    version = record.get("format_version")
    if not isinstance(version, int) or version > known:
        raise UserError(
            f"{path} has format version {version}, and this vit_jax reads versions up to {known}. "
            "Upgrade vit_jax."
        )


def by_path(tree: Tree) -> dict[str, Any]:
    leaves = jax.tree.leaves_with_path(tree)
    return {jax.tree_util.keystr(path, simple=True, separator="."): leaf for path, leaf in leaves}


def _read_item(path: epath.Path, described: dict[str, Any], template: Tree) -> Tree:
    ocp = _orbax()
    wanted = by_path(template)
    shapes = {name: tuple(entry["shape"]) for name, entry in described.items()}
    if odd := set(shapes.items()) ^ {(name, tuple(x.shape)) for name, x in wanted.items()}:
        raise UserError(
            f"{path} does not belong to this run's model: they differ in {min(odd)[0]}. "
            "Put back the run's own config.json, model.json and checkpoints."
        )
    if not wanted:
        return template
    handler = ocp.PyTreeCheckpointHandler()  # unlike a checkpointer, it waits for no other host
    claimed = handler.metadata(path).tree  # Orbax takes memory for whatever this says
    if {name: tuple(entry.shape) for name, entry in claimed.items()} != shapes:
        raise ValueError("its arrays do not have the sizes in its record")
    as_numpy = {name: ocp.RestoreArgs(restore_type=np.ndarray) for name in wanted}
    arrays = handler.restore(path, args=ocp.args.PyTreeRestore(restore_args=as_numpy))
    for name in wanted:
        if _describe(arrays[name]) != described[name]:
            raise ValueError(f"{name} does not match its checksum")
    return jax.tree.unflatten(jax.tree.structure(template), [np.asarray(arrays[n]) for n in wanted])


def _describe(array: Any) -> dict[str, Any]:
    values = parallel.to_host(array)
    return {"shape": list(values.shape), "dtype": values.dtype.name, "crc32": checksum(values)}


def _sign(record: Mapping[str, Any]) -> str:
    return checksum(json.dumps(record, sort_keys=True).encode())


def _brief(error: BaseException) -> str:
    """The root cause in one line, without TensorStore's trail of source locations."""
    while error.__cause__:
        error = error.__cause__
    text = " ".join(str(error).split()) or type(error).__name__
    for cause in ("No space left on device", "File too large", "Disk quota exceeded"):
        if cause in text:
            return cause
    return text.split(" [source locations")[0][:200].rstrip(".")
