"""The workdir of one run. docs/runs.md describes its files."""

import contextlib
import dataclasses
import logging
import os
import socket
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import filelock

from vit_jax.config.parsing import flatten, parse
from vit_jax.config.schema import FREE_FIELDS, Config
from vit_jax.storage.card import Card, read_card
from vit_jax.storage.checkpoints import Checkpoints, Damaged, Tree, require_version
from vit_jax.system import files, hosts
from vit_jax.system.errors import UserError

FORMAT_VERSION = 1
_OWN_FILES = (
    "config.json",
    "model.json",
    "metrics.jsonl",
    "result.json",
    "report.html",
    "checkpoints",
)

log = logging.getLogger(__name__)


class Run:
    def __init__(self, workdir: str | os.PathLike[str], step: int | None = None) -> None:
        self.folder, self._step = files.resolve(workdir), step
        self.checkpoints = Checkpoints(self.folder / "checkpoints")

    @classmethod
    def of_model(cls, model: str | os.PathLike[str]) -> "Run":
        """`WORKDIR/checkpoints/STEP` names a run too, with the weights of that step."""
        path = files.resolve(model)
        is_step = path.parent.name == "checkpoints" and path.name.isdecimal() and path.exists()
        return cls(path.parent.parent, int(path.name)) if is_step else cls(path)

    def exists(self) -> bool:
        return self.folder.is_dir() and (self.folder / "run.json").exists()

    def record(self) -> dict[str, Any]:
        record = files.read_json(self.folder / "run.json")
        require_version(record, FORMAT_VERSION, self.folder)
        return record

    def holds_text(self) -> bool:
        return self.exists() and self.config().model.kind == "translator"

    def config(self) -> Config:
        path = self.folder / "config.json"
        return parse(Config, files.read_json(path), f"{path}: config")

    def result(self) -> dict[str, Any] | None:
        """None until the run has finished."""
        path = self.folder / "result.json"
        return files.read_json(path) if path.exists() else None

    def weights(self) -> tuple[Card, Tree]:
        """Verified, and without the optimizer's state. Damage is refused, not passed over."""
        self.record()
        card = read_card(self.folder)
        steps = [self._step] if self._step else self.checkpoints.steps()
        if not steps:
            raise UserError(f"{self.folder} has no checkpoint yet. Run its training command.")
        if self.result() is None:
            log.warning(f"{self.folder} is unfinished: this is its checkpoint of step {steps[-1]}.")
        shapes = card.shapes()
        model_state = {name: tree for name, tree in shapes.items() if name != "params"}
        current = {"params": shapes["params"], "model_state": model_state}
        try:
            items, _ = self.checkpoints.load(
                steps[-1], {"ema": shapes} if self.config().ema else current
            )
        except Damaged as error:
            raise Damaged(f"{error} Run the training command again to rebuild it.") from None
        return card, items.get("ema") or {"params": items["params"], **items["model_state"]}

    @contextlib.contextmanager
    def claimed(self, config: Config, card: Card, data: Mapping[str, str]) -> Iterator[None]:
        """Owns the folder while the block runs, for a new run or the same one again.

        Args:
          data: the fingerprint of each split.
        """
        with contextlib.ExitStack() as stack:
            with hosts.together():
                if hosts.is_lead():
                    stack.enter_context(self._locked())
                    self.require_config(config)
                    self._begin(config, card, data)
            with hosts.together():
                if not hosts.is_lead():
                    self._require_same_as_lead(config, data)
            yield

    def _require_same_as_lead(self, config: Config, data: Mapping[str, str]) -> None:
        if not self.exists():
            raise UserError(
                f"{self.folder} is not the folder that the first host writes to. All hosts need "
                "one --workdir, on a shared file system or at gs://."
            )
        if changes := self.changes_in(data) or _differences(self.config(), config, ()):
            raise UserError(f"It differs from the first host: {changes}. Start all of them alike.")

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        """Keeps other trainers out. The system drops the lock when its process dies."""
        if files.is_remote(self.folder):  # object stores have no locks
            yield
            return
        folder = Path(self.folder)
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

    def has_begun(self) -> bool:
        """False while there is nothing to lose, as when the first step ran out of memory."""
        metrics = self.folder / "metrics.jsonl"
        has_rows = metrics.exists() and metrics.stat().length > 0
        return has_rows or bool(self.checkpoints.steps()) or (self.folder / "result.json").exists()

    def require_config(self, config: Config) -> None:
        """Refuses a folder that holds anything but a run of this config."""
        if not self.exists():
            if taken := [name for name in _OWN_FILES if (self.folder / name).exists()]:
                raise UserError(
                    f"{self.folder} holds no run, but it has a {taken[0]} that training would "
                    "overwrite. Choose another --workdir."
                )
        elif self.has_begun():
            self.record()
            if changes := _differences(self.config(), config, FREE_FIELDS):
                raise UserError(
                    f"{self.folder} holds a run with another config: {changes}. "
                    "Choose another --workdir, or undo the change to resume."
                )

    def changes_in(self, data: Mapping[str, str]) -> str:
        """How some splits' fingerprints differ from those that the run began with, if at all."""
        old = self.record()["data"]
        return "; ".join(f"{n} was {old[n]}, and is {data[n]}" for n in data if old[n] != data[n])

    def _begin(self, config: Config, card: Card, data: Mapping[str, str]) -> None:
        if not self.has_begun():
            record = {"format_version": FORMAT_VERSION, "data": data}
            files.write_json(self.folder / "run.json", record)
            card.write(self.folder)
        elif changes := self.changes_in(data):
            raise UserError(
                f"The dataset has changed since {self.folder} began: {changes}. "
                "Put the data back to resume, or choose another --workdir to start anew."
            )
        files.write_json(self.folder / "config.json", dataclasses.asdict(config))

    def reopen(self, card: Card) -> None:
        """Withdraws the result, in case training has had to go back to an earlier checkpoint."""
        from clu.parameter_overview import get_parameter_overview

        if hosts.is_lead():
            for name in ("result.json", "report.html", "inside.safetensors"):
                (self.folder / name).unlink(missing_ok=True)
            table = get_parameter_overview(card.shapes()["params"], include_stats=False)
            (self.folder / "parameters.txt").write_text(table + "\n")

    def finish(self, result: dict[str, Any]) -> dict[str, Any]:
        with hosts.together():
            if hosts.is_lead():
                files.write_json(self.folder / "result.json", result)
        return result


def _differences(there: Config, here: Config, ignored: Collection[str]) -> str:
    old, new = (flatten(dataclasses.asdict(config)) for config in (there, here))
    names = [name for name in old if new.get(name, old[name]) != old[name] and name not in ignored]
    return "; ".join(f"{n} is {old[n]!r} there and {new[n]!r} here" for n in names)
