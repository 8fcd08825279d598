"""CSV files, in which users' names stay text."""

import csv
import io
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TextIO

from etils import epath

from vit_jax.system import files, terminal
from vit_jax.system.errors import UserError


def replaceable(name: str | os.PathLike[str], is_ours: Callable[[list[str]], bool]) -> epath.Path:
    """Refuses a file that exists, unless `is_ours` knows its headings."""
    path = files.resolve(name)
    if path.exists():
        with path.open("rb") as file:
            line = file.readline(2**16).decode("utf-8-sig", "replace").strip()
        if line and not is_ours(line.replace('"', "").split(",")):
            raise UserError(f"{path} exists, and vit_jax did not write it. Choose another name.")
    return path


def write(path: epath.Path, columns: Mapping[str, Sequence[Any]]) -> None:
    text = io.StringIO()
    write_rows(text, [list(columns), *zip(*columns.values(), strict=True)])
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic_write(path) as file:
        file.write(text.getvalue().encode())


def write_rows(file: TextIO, rows: Iterable[Iterable[Any]]) -> None:
    csv.writer(file, lineterminator="\n").writerows(map(_cell, row) for row in rows)


def _cell(value: Any) -> Any:
    if isinstance(value, bool):
        return str(value).lower()
    if isinstance(value, float):
        return f"{value:.7g}"
    return terminal.spreadsheet_cell(value) if isinstance(value, str) else value
