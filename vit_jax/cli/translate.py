"""`vit-jax translate`."""

import io
import sys
from collections.abc import Iterable
from pathlib import Path

from vit_jax.data.text.pairs import lines_of, read_lines
from vit_jax.text.interpreter import BEAM, Interpreter


def command(model: str, file: str | None, beam: int | None) -> None:
    interpreter, variables = Interpreter.open(model)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")
    for lines in _input(file):
        for line in interpreter.translate(variables, lines, beam or BEAM):
            print(line, flush=True)


def _input(file: str | None) -> Iterable[list[str]]:
    """All lines at once, so that they can be batched by length; at a terminal, one by one."""
    if file not in (None, "-"):
        return [read_lines(Path(file or ""))]
    if sys.stdin.isatty():
        return ([line.strip()] for line in sys.stdin)
    return [lines_of(sys.stdin.buffer.read(), "The input")]
