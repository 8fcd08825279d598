"""`vit_jax.compare`."""

import logging
import os
from collections.abc import Sequence

from vit_jax.report import page, records, tables
from vit_jax.system import files, runtime, terminal
from vit_jax.system.errors import UserError

StrPath = str | os.PathLike[str]

log = logging.getLogger(__name__)


def compare(
    runs: Sequence[StrPath], out: StrPath = "report.html", *, figures: StrPath | None = None
) -> None:
    """Prints a table of some runs, and writes their report.

    Args:
      runs: workdirs, or folders of them.
      out: the HTML file.
      figures: a folder for the report's figures, as PNG files.

    Examples:
      >>> vit_jax.compare([workdir], "comparison.html")  # doctest: +ELLIPSIS
      run ...test accuracy...
    """
    runtime.log_to_stderr()
    groups = records.read_groups([runs] if isinstance(runs, str | os.PathLike) else runs)
    if not groups:
        raise UserError("No runs were given.")
    path, folder = files.resolve(out), files.resolve(figures) if figures else None
    page.require_replaceable(path)
    print(described(groups))
    for needed in filter(None, (path.parent, folder)):
        needed.mkdir(parents=True, exist_ok=True)
    page.write(groups, path, folder)
    log.info(f"Wrote {os.fspath(out)}" + (f", and its figures in {figures}." if figures else "."))


def described(groups: Sequence[records.Group]) -> str:
    parts = [terminal.table(tables.results(groups))]
    if differences := tables.differences(groups):
        parts.append(terminal.table(differences, left=2))
    return "\n\n".join([*parts, *map(terminal.printable, tables.notes(groups))])
