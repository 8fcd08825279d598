"""The workdir of one run. docs/runs.md describes its files."""

import contextlib
import dataclasses
import logging
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from vit_jax.config.loading import with_fields
from vit_jax.config.parsing import flatten, parse
from vit_jax.config.schema import FREE_FIELDS, Config
from vit_jax.data import label_preserving
from vit_jax.data.photos.manifest import Manifest
from vit_jax.data.source import checksum
from vit_jax.models.card import Card
from vit_jax.models.tracing import Tree
from vit_jax.storage import arrays, manifest, migrate, operating_point
from vit_jax.storage.arrays import Calibration
from vit_jax.storage.card import VOCABULARY, as_record, canonical, read_card, write_card
from vit_jax.storage.checkpoints import Checkpoints
from vit_jax.storage.formats import Damaged, require_version
from vit_jax.system import files, hosts, runtime
from vit_jax.system.errors import UserError

FORMAT_VERSION = 4
_TRAINED_ON = ("train", "val")
# These follow from the last checkpoint.
_DERIVED = ("result.json", "report.html", "inside.safetensors", arrays.CALIBRATION_FILE)
_OWN_FILES = (
    *("config.json", "model.json", VOCABULARY, "metrics.jsonl", "parameters.txt", "checkpoints"),
    *(
        "answers.safetensors",
        arrays.Panels.FILE,
        operating_point.FILE,
        manifest.RECORD,
        manifest.TABLE,
        *_DERIVED,
    ),
)

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a run begins with besides its config. run.json records it, and resuming checks it."""

    data: Mapping[str, str]  # the fingerprint of each split, and of any teacher
    code: Mapping[str, str]  # the fingerprint of each argument that brings the user's own code
    precision: str  # of the matrix products in training
    augmentations_off: Sequence[str] = ()  # fields of `config.augment` that would change labels
    keeps_leaks: bool = False  # whether examples that are in two splits stay in both


class Run:
    def __init__(self, workdir: str | os.PathLike[str], step: int | None = None) -> None:
        self.folder, self._step = files.resolve(workdir), step
        self.checkpoints = Checkpoints(self.folder / "checkpoints")

    @classmethod
    def of_model(cls, model: str | os.PathLike[str]) -> "Run":
        """Returns the run that a model's path names.

        The path is a workdir, or `WORKDIR/checkpoints/STEP` for the weights of that step. The step
        may be `best` or `last`.
        """
        path = files.resolve(model)
        if path.parent.name != "checkpoints" or cls(path).exists():
            return cls(path)
        run = cls(path.parent.parent)
        return cls(run.folder, run._kept_step(path.name)) if run.exists() else cls(path)

    def _kept_step(self, name: str) -> int:
        steps, word = self.checkpoints.steps(), name.lower().replace(",", "")
        known: dict[str, int | None] = {str(step): step for step in steps}
        if steps and word not in known:
            known |= {
                "last": steps[-1],
                "best": self.checkpoints.progress(steps[-1]).get("best_step"),
            }
        if (step := known.get(word)) not in steps or step is None:
            kept = ", ".join(name for name, step in known.items() if step in steps) or "none"
            raise UserError(f"{self.folder} has no checkpoint {name!r}. It keeps: {kept}.")
        return step

    def exists(self) -> bool:
        return self.folder.is_dir() and (self.folder / "run.json").exists()

    def record(self) -> dict[str, Any]:
        path = self.folder / "run.json"
        record = files.read_json(path)
        require_version(record, FORMAT_VERSION, path)
        record = migrate.run_record(record)
        data = record.get("data")
        if not isinstance(data, dict) or not data.keys() >= {"train", "val", "test"}:
            raise Damaged(f"{path} is damaged: its `data` is missing. Restore it from a copy.")
        if record["precision"] not in ("float32", "bfloat16", "int16", "int8"):
            raise Damaged(f"{path} is damaged: its `precision` is unknown. Restore it from a copy.")
        return record

    def card(self) -> Card:
        """Returns the model card, verified against the checksum that the run began with."""
        wanted, card = self.record().get("card_crc32"), read_card(self.folder)
        if wanted not in (None, self._card_checksum()):
            raise Damaged(
                f"{self.folder / 'model.json'} has been edited or damaged. Restore it from a copy, "
                "or run the training command again to rebuild it."
            )
        return card

    def given_config(self) -> Config:
        """Returns the config as the user gave it."""
        path = self.folder / "config.json"
        return parse(Config, files.read_json(path), f"{path}: config")

    def config(self) -> Config:
        """Returns the config that the run trains with."""
        return self.resumed(self.given_config())

    def resumed(self, config: Config) -> Config:
        """Returns `config` with the values that the run chose as it began.

        An example is an augmentation that it turned off. A field that the user has changed since
        then is left alone, so that the change can be detected.
        """
        if not self.has_begun():
            return config
        record, stored = self.record(), files.read_json(self.folder / "config.json")
        settled = migrate.config_fields(record, stored, (self.folder / manifest.RECORD).exists())
        settled |= label_preserving.turned_off(record["augmentations_off"])
        then, now = (flatten(dataclasses.asdict(x)) for x in (self.given_config(), config))
        unchanged = (name for name in settled if then[name] == now[name])
        usable = (name for name in unchanged if name not in config.model.unused_fields)
        return with_fields(config, {name: settled[name] for name in usable})

    def result(self) -> dict[str, Any] | None:
        """Returns the content of result.json, or None until the run has finished."""
        path = self.folder / "result.json"
        return files.read_json(path) if path.exists() else None

    def calibration(self) -> Calibration:
        """Returns the calibration, which is empty except at the last step of a finished run."""
        result = self.result() or {}
        if not result.get("calibration_crc32") or self._step not in (None, result["steps"]):
            return Calibration()
        try:
            calibration = Calibration.read(self.folder)
        except Damaged as error:
            raise Damaged(f"{error} Run the training command again to rebuild it.") from None
        return operating_point.added_to(calibration, self.folder)

    def manifest(self) -> Manifest | None:
        """Returns the manifest, or None unless the run has begun on a folder or table of photos."""
        has_one = self.has_begun() and (self.folder / manifest.RECORD).exists()
        return manifest.read(self.folder) if has_one else None

    def weights(self, module: Any = None) -> tuple[Card, Tree]:
        """Returns the card and the verified variables, without the optimizer's state.

        A damaged checkpoint raises an error, and no earlier one is used in its place.

        Args:
          module: the user's own Flax module, if the run trained one.
        """
        card = self.card().with_module(module)
        return card, self.variables(card)

    def variables(self, card: Card) -> Tree:
        steps = [self._step] if self._step else self.checkpoints.steps()
        if not steps:
            raise UserError(f"{self.folder} has no checkpoint yet. Run its training command.")
        if self.result() is None:
            log.warning(f"{self.folder} is unfinished: this is its checkpoint of step {steps[-1]}.")
        shapes = card.shapes
        model_state = {name: tree for name, tree in shapes.items() if name != "params"}
        current = {"params": shapes["params"], "model_state": model_state}
        try:
            wanted = {"ema": shapes} if self.config().ema else current
            items = self.checkpoints.load(steps[-1], wanted).items
        except Damaged as error:
            raise Damaged(f"{error} Run the training command again to rebuild it.") from None
        return items.get("ema") or {"params": items["params"], **items["model_state"]}

    @contextlib.contextmanager
    def claimed(self, config: Config, card: Card, inputs: Inputs) -> Iterator[None]:
        """Locks the workdir while the block runs, and starts a new run or checks a resumed one."""
        with contextlib.ExitStack() as stack:
            with hosts.together():
                if hosts.is_first():
                    stack.enter_context(files.locked(self.folder))
                    self.require_config(config)
                    self._begin(config, card, inputs)
            with hosts.together():
                if not hosts.is_first():
                    self._require_same_as_first_host(config, inputs.data)
            yield

    def _require_same_as_first_host(self, config: Config, data: Mapping[str, str]) -> None:
        if not self.exists():
            raise UserError(
                f"{self.folder} is not the folder that the first host writes to. All hosts need "
                "one --workdir, on a shared file system or at gs://."
            )
        if changes := self.changes_in(data) or self.differences_from(config, ()):
            raise UserError(f"It differs from the first host: {changes}. Start all of them alike.")

    def require_free(self) -> None:
        """Raises if another process holds the workdir. Call it before any long preparation."""
        with files.locked(self.folder):
            pass

    def began(self) -> int:
        """Returns when the run began, in seconds, which tells it from an earlier run here."""
        return (self.folder / "run.json").stat().mtime

    def has_begun(self) -> bool:
        """Whether the run has any metrics, checkpoint or result that could be lost.

        It has none if, for example, the first step ran out of memory.
        """
        if not self.exists():
            return False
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
            return
        self.record()
        free = FREE_FIELDS | ({"test_split", "val_split"} if self._gets_new_test(config) else set())
        if self.has_begun() and (changes := self.differences_from(config, free)):
            raise UserError(
                f"{self.folder} holds a run with another config: {changes}. "
                "Choose another --workdir, or undo the change to resume. "
                f"--config={self.folder / 'config.json'} is the config that it began with."
            )

    def differences_from(self, config: Config, ignored: Collection[str] = FREE_FIELDS) -> str:
        """Describes each field in which `config` differs from the run's, if there is any."""
        old, new = (flatten(dataclasses.asdict(x)) for x in (self.config(), self.resumed(config)))
        names = [n for n in old if new.get(n, old[n]) != old[n] and n not in ignored]
        return "; ".join(f"{n} is {old[n]!r} there and {new[n]!r} here" for n in names)

    def _gets_new_test(self, config: Config) -> bool:
        """Whether `config` changes the test split of a run that has not been scored yet.

        That is allowed if the training and validation splits stay the same.
        """
        is_open = self.has_begun() and self.result() is None
        return is_open and self.config().test_split != config.test_split

    def changes_in(self, data: Mapping[str, str]) -> str:
        """Describes how these splits' fingerprints differ from the run's, or returns ""."""
        old = self.record()["data"]
        return "; ".join(f"{n} was {old[n]}, and is {data[n]}" for n in data if old[n] != data[n])

    def _begin(self, config: Config, card: Card, inputs: Inputs) -> None:
        crc32 = checksum(canonical(as_record(card)))
        data, path = inputs.data, self.folder / "run.json"
        if self._gets_new_test(config) and not self.changes_in({n: data[n] for n in _TRAINED_ON}):
            record = files.read_json(path)
            record["data"]["test"] = data["test"]
            files.write_json(path, record)
        fields = dataclasses.asdict(config)
        if not self.has_begun():
            record = dataclasses.asdict(inputs) | {
                "card_crc32": crc32,
                "parameters": card.parameters,
            }
            files.write_json(path, {"format_version": FORMAT_VERSION, **record})
            write_card(self.folder, card)
        elif changes := self.changes_in(data):
            raise UserError(
                f"The dataset has changed since {self.folder} began: {changes}. "
                "Put the data back to resume, or choose another --workdir to start anew."
                + f" `{runtime.program()} refit {self.folder}` does so and compares the two."
                * (self.result() is not None and (self.folder / manifest.RECORD).exists())
            )
        else:
            self._require_code(inputs.code)
            self._restore_card(card, crc32)
            changeable = {name: fields[name] for name in (*FREE_FIELDS, "val_split", "test_split")}
            fields = files.read_json(self.folder / "config.json") | changeable
        files.write_json(self.folder / "config.json", fields)

    def _require_code(self, code: Mapping[str, str]) -> None:
        before = self.record()["code"]
        for name in sorted(before.keys() | code.keys()):
            old, new = before.get(name), code.get(name)
            if old != new:
                how = "another" if old and new else "its own" if old else "no"
                raise UserError(
                    f"{self.folder} holds a run that began with {how} {name}= argument. Pass the "
                    "same arguments to vit_jax.train to resume, or choose another workdir."
                )

    def _restore_card(self, card: Card, crc32: str) -> None:
        try:
            self.card()
        except UserError:
            if crc32 != self.record().get("card_crc32"):
                raise
            write_card(self.folder, card)
            log.warning(f"{self.folder / 'model.json'} was edited or damaged, and is rebuilt.")

    def _card_checksum(self) -> str:
        return checksum(canonical(files.read_json(self.folder / "model.json")))

    def reopen(self, card: Card) -> None:
        """Deletes the files derived from the last checkpoint, and writes parameters.txt.

        Training may have had to go back to an earlier checkpoint, which would make those stale.
        """
        from clu.parameter_overview import get_parameter_overview

        if hosts.is_first():
            for name in _DERIVED:
                (self.folder / name).unlink(missing_ok=True)
            table = get_parameter_overview(card.shapes["params"], include_stats=False)
            (self.folder / "parameters.txt").write_text(table + "\n")

    def withdraw_test(self) -> None:
        """Removes the test scores and the report, for a trial that no longer leads its sweep.

        Running its training command scores it again.
        """
        result = self.result() or {}
        if "test_examples" in result:
            self.finish({k: x for k, x in result.items() if not k.startswith(("test_", "teacher"))})
            for name in ("report.html", "answers.safetensors"):
                (self.folder / name).unlink(missing_ok=True)

    def finish(self, result: dict[str, Any]) -> dict[str, Any]:
        with hosts.together():
            if hosts.is_first():
                files.write_json(self.folder / "result.json", result)
        return result
