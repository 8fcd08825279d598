"""Orbax checkpoints, one folder per step, with checksums: Orbax restores damaged data silently.

A checkpoint holds named items that can be read without each other, and a JSON record with every
array's shape, type and CRC-32. The weights are nested as Flax has them, and other items are flat.
In version 1 all items were flat, and the optimizer had state for frozen parameters too.
"""

import contextlib
import itertools
import json
import logging
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import jax
from etils import epath

from vit_jax.data.source import checksum
from vit_jax.models.tracing import Tree
from vit_jax.storage.formats import Damaged, by_path, require_version
from vit_jax.storage.trees import TreeWriter, brief, is_read_error, read_tree
from vit_jax.system import hosts, parallel
from vit_jax.system.errors import UserError

FORMAT_VERSION = 2
_NESTED = ("params", "model_state", "ema")

log = logging.getLogger(__name__)


class Checkpoint(NamedTuple):
    step: int
    items: dict[str, Tree]  # of NumPy arrays
    progress: dict[str, Any]


class Checkpoints:
    def __init__(self, folder: epath.Path) -> None:
        self.folder = folder
        self._writer: TreeWriter | None = None

    def steps(self) -> list[int]:
        try:  # `exists` would take a read error for an empty folder
            names = [path.name for path in self.folder.iterdir()]
        except (FileNotFoundError, NotADirectoryError):
            names = []
        return sorted(int(name) for name in names if name.isascii() and name.isdigit())

    def save(self, step: int, items: Mapping[str, Tree], progress: Mapping[str, Any]) -> None:
        """Returns once the arrays are copied. The write goes on until `wait` returns."""
        flat = {name: by_path(tree) for name, tree in items.items()}
        record = {
            "format_version": FORMAT_VERSION,
            "progress": progress,
            "arrays": {name: jax.tree.map(_describe, arrays) for name, arrays in flat.items()},
        }
        trees = {name: items[name] if name in _NESTED else x for name, x in flat.items() if x}
        with self._reporting_write_errors():
            self._writer = self._writer or TreeWriter()
            self._writer.save(self.folder / str(step), trees, record | {"checksum": _sign(record)})

    def wait(self) -> None:
        if self._writer:
            with self._reporting_write_errors():
                self._writer.wait()

    def load(self, step: int, templates: Mapping[str, Tree]) -> Checkpoint:
        """Reads and verifies some items, shaped like `templates`. Only a fault that shows on two
        reads counts as damage."""
        with contextlib.suppress(Damaged):
            return self._load(step, templates)
        return self._load(step, templates)

    def load_newest_whole(self, templates: Mapping[str, Tree]) -> Checkpoint | None:
        """Like `load`, but sets damaged checkpoints aside until one is whole."""
        found, damaged = None, {}
        with hosts.together():
            for step in reversed(self.steps()):
                try:
                    found = self.load(step, templates)
                    break
                except Damaged as error:
                    damaged[step] = error
        if len(set(steps := hosts.gathered(found.step if found else 0))) > 1:
            raise UserError(
                f"The hosts see different checkpoints in {self.folder}: of the steps {steps}. "
                "Nothing was changed. Check the shared file system, and start all of them again."
            )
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

    def _load(self, step: int, templates: Mapping[str, Tree]) -> Checkpoint:
        path = self.folder / str(step)
        try:
            record = json.loads((path / "record" / "metadata").read_bytes())
            if record.pop("checksum") != _sign(record):
                raise ValueError("its record does not match its checksum")
            require_version(record, FORMAT_VERSION, path)
            items = {name: _read_item(path / name, record, x) for name, x in templates.items()}
        except (UserError, MemoryError):
            raise
        except Exception as error:  # Orbax raises a bare Exception for a truncated file
            if is_read_error(error):
                raise UserError(
                    f"Cannot read the checkpoint {path}: {brief(error)}. Nothing was changed. "
                    "Check the disk or the connection, and run the command again."
                ) from None
            raise Damaged(f"The checkpoint {path} is damaged: {brief(error)}.") from None
        is_first = record["format_version"] == 1
        return Checkpoint(
            step, items, _migrated(record["notes"]) if is_first else record["progress"]
        )

    @contextlib.contextmanager
    def _reporting_write_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._writer = None
            raise UserError(
                f"Cannot write a checkpoint in {self.folder}: {brief(error)}. Earlier checkpoints "
                "are whole. Free some space or fix the permissions, and run the command again."
            ) from None


def _read_item(path: epath.Path, record: dict[str, Any], template: Tree) -> Tree:
    described, wanted = record["arrays"].get(path.name, {}), by_path(template)
    shapes = {name: tuple(entry["shape"]) for name, entry in described.items()}
    has_spare = record["format_version"] == 1 and path.name == "opt_state"
    for name in sorted(wanted.keys() | (() if has_spare else shapes.keys())):
        here = tuple(wanted[name].shape) if name in wanted else "missing"
        if shapes.get(name) != here:
            raise UserError(
                f"{path} does not belong to this model: {name} is {shapes.get(name, 'missing')} "
                f"there and {here} here. Use the run's own model, optimizer and files."
            )
    arrays = read_tree(path, shapes) if wanted else {}
    for name in wanted:
        if _describe(arrays[name]) != described[name]:
            raise ValueError(f"{name} does not match its checksum")
    return jax.tree.unflatten(jax.tree.structure(template), [arrays[name] for name in wanted])


def _migrated(notes: dict[str, Any]) -> dict[str, Any]:
    """A run's progress, from the `notes` of version 1."""
    names = {"val_accuracy": "val_score", "best_accuracy": "best_score"}
    progress = {names.get(name, name): value for name, value in notes.items()}
    pending = [{"train_loss": loss} for loss in progress.pop("losses", ())]
    return progress | {"pending": pending}


def _describe(array: Any) -> dict[str, Any]:
    values = parallel.to_host(array)
    return {"shape": list(values.shape), "dtype": values.dtype.name, "crc32": checksum(values)}


def _sign(record: Mapping[str, Any]) -> str:
    return checksum(json.dumps(record, sort_keys=True).encode())
