"""Reads what runs have left, and groups those that differ only in their seed."""

import dataclasses
import os
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from etils import epath

from vit_jax.config.parsing import flatten
from vit_jax.config.schema import FREE_FIELDS
from vit_jax.models.card import Card
from vit_jax.storage.arrays import Analysis, Answers
from vit_jax.storage.metrics import Row, read_rows
from vit_jax.storage.run import Run
from vit_jax.system.errors import UserError
from vit_jax.tasks.task import Metric, task_named


@dataclasses.dataclass(frozen=True)
class Record:
    folder: epath.Path
    seed: int
    settings: dict[str, Any]  # by dotted path; only those that change the mathematics
    data: dict[str, str]  # the fingerprint of each split
    card: Card
    parameters: int
    rows: list[Row]
    result: dict[str, Any]  # empty while the run is unfinished
    answers: Answers | None
    analysis: Analysis | None

    @classmethod
    def read(cls, run: Run) -> "Record":
        record, card, result = run.record(), run.card(), run.result() or {}
        # The card knows the architecture of a pretrained model, and the config does not.
        fields = flatten(dataclasses.asdict(dataclasses.replace(run.config(), model=card.model)))
        seed = fields.pop("seed")
        hidden = FREE_FIELDS.union(card.model.unused_fields)
        settings = {k: v for k, v in fields.items() if k.partition(".")[0] not in hidden}
        for name, fingerprint in record.get("code", {}).items():
            settings[f"own {name}"] = fingerprint.partition(":")[2]
        parameters = record.get("parameters") or card.parameters  # version 1 has none
        arrays = (Answers.read(run.folder), Analysis.read(run.folder)) if result else (None, None)
        rows = read_rows(run.folder)
        return cls(
            run.folder, seed, settings, record["data"], card, parameters, rows, result, *arrays
        )

    @property
    def metric(self) -> Metric:
        return task_named(self.card.task).metric

    @property
    def validation_metric(self) -> Metric:
        return task_named(self.card.task).validation_metric


@dataclasses.dataclass(frozen=True)
class Group:
    name: str
    records: list[Record]

    @property
    def finished(self) -> list[Record]:
        return [record for record in self.records if record.result]

    @property
    def first(self) -> Record:
        """The run that stands for the group, where only one can be shown."""
        tested = [record for record in self.records if "test_examples" in record.result]
        return (tested or self.finished or self.records)[0]

    @property
    def answers(self) -> list[Answers]:
        return [record.answers for record in self.records if record.answers]

    @property
    def task(self) -> str:
        return self.first.card.task

    @property
    def has_classes(self) -> bool:
        """Whether it has answers, each of which is one class."""
        return bool(self.answers) and self.answers[0].labels.ndim == 1

    def values(self, field: str) -> list[float]:
        return [r.result[field] for r in self.finished if r.result.get(field) is not None]

    def mean(self, field: str) -> float | None:
        return statistics.fmean(values) if (values := self.values(field)) else None


def read_groups(paths: Iterable[str | os.PathLike[str]]) -> list[Group]:
    runs = {run.folder: run for path in paths for run in _runs_at(path)}
    groups: list[list[Record]] = []
    for record in map(Record.read, runs.values()):
        if home := next((group for group in groups if _belongs(record, group)), None):
            home.append(record)
        else:
            groups.append([record])
    return list(map(Group, _names(groups), groups))


def _runs_at(path: str | os.PathLike[str]) -> list[Run]:
    run = Run(path)
    inner = map(Run, sorted(run.folder.iterdir(), key=str)) if run.folder.is_dir() else ()
    if found := [run] if run.exists() else [run for run in inner if run.exists()]:
        return found
    raise UserError(f"{os.fspath(path)} holds no run. Give the workdir that training printed.")


def _belongs(record: Record, group: Sequence[Record]) -> bool:
    """A seed that is there already is a repeat, and would feign a spread of zero."""
    is_alike = (record.settings, record.data) == (group[0].settings, group[0].data)
    return is_alike and record.seed not in {other.seed for other in group}


def _names(groups: list[list[Record]]) -> list[str]:
    """What the folders' names have in common; with the parent's where that is not enough."""

    def common(group: list[Record]) -> str:
        names = [record.folder.name for record in group]
        shared = re.sub(r"[-_. ]*(seed)?[-_=]?\d*$", "", os.path.commonprefix(names))  # noqa: RUF071
        return names[0] if len(names) == 1 or not shared else shared

    short = [re.sub(r"(?<=.)-seed\d+$", "", common(group)) for group in groups]
    return [
        name if short.count(name) == 1 else "/".join(group[0].folder.parts[-2:])
        for name, group in zip(short, groups, strict=True)
    ]
