"""`vit-jax predict`."""

import csv
import itertools
import json
import logging
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from vit_jax.api.models import Model
from vit_jax.data.decoding import Unreadable
from vit_jax.data.own.listing import expand
from vit_jax.data.preprocessing import decoders
from vit_jax.inference.runner import BATCH
from vit_jax.system import runtime, terminal

Row = dict[str, Any]

log = logging.getLogger(__name__)


def command(model: str, images: Sequence[str], top: int, style: str) -> int:
    """Returns 1 if some file could not be read, after predicting all the others."""
    paths, failures = expand(images), list[str]()
    runtime.configure()
    opened = Model.open(model)
    opened.image_task.require_head()
    rows = _rows(opened, paths, top, failures)
    {"table": _print_table, "csv": _print_csv, "json": _print_json}[style](rows)
    if failures:
        log.warning(f"{len(failures):,} of {len(paths):,} files could not be read.")
    return 1 if failures else 0


def _rows(model: Model, paths: list[str], top: int, failures: list[str]) -> Iterator[Row]:
    task = model.image_task

    def fit(path: str) -> np.ndarray | None:
        try:
            return task.runner.card.preprocessing.fit(path)
        except Unreadable as error:
            log.warning(error)
            failures.append(path)
            return None

    for first in range(0, len(paths), 4 * BATCH):
        group = paths[first : first + 4 * BATCH]
        fitted = zip(group, decoders().map(fit, group), strict=True)
        readable = [(path, pixels) for path, pixels in fitted if pixels is not None]
        if not readable:
            continue
        images = np.stack([pixels for _, pixels in readable])
        for (path, _), outputs in zip(readable, task.predict(model.variables, images), strict=True):
            yield {"path": path, **task.prediction(outputs, top)}


def _print_json(rows: Iterable[Row]) -> None:
    for row in rows:
        print(json.dumps(row))


def _print_csv(rows: Iterable[Row]) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(["path", "label", "index", "probability", "top"])
    for row in rows:
        top = "; ".join(f"{c['label']} {c['probability']:.4f}" for c in row["top"])
        path, label, top = map(terminal.spreadsheet_cell, (row["path"], row["label"], top))
        writer.writerow([path, label, row["index"], f"{row['probability']:.6f}", top])


def _print_table(rows: Iterable[Row]) -> None:
    def cells(row: Row) -> list[str]:
        others = ", ".join(f"{c['label']} {c['probability']:.1%}" for c in row["top"][1:])
        return [row["path"], row["label"], f"{row['probability']:11.1%}", others]

    heading = ["image", "class", "probability", "then"]
    print(terminal.table(list(itertools.chain([heading], map(cells, rows))), left=4))
