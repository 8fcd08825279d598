"""Tables and counters for a terminal, and cells for a spreadsheet. Users' names stay text."""

import sys
import unicodedata
from collections.abc import Sequence

from tqdm import tqdm


def table(rows: Sequence[Sequence[object]], left: int = 1) -> str:
    """Aligns the first `left` columns to the left, and the others to the right."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]

    def padded(cell: str, column: int) -> str:
        gap = " " * (widths[column] - _width(cell))
        return cell + gap if column < left else gap + cell

    return "\n".join("  ".join(map(padded, row, range(len(row)))).rstrip() for row in cells)


def counter(title: str, total: int, unit: str, always: bool = False) -> tqdm:
    """A bar that shows while work takes long, or `always`."""
    pause = 0.5 if sys.stderr.isatty() else 30  # a log file keeps every state of the bar
    timing = {"delay": 0 if always else pause, "mininterval": pause, "maxinterval": 2 * pause}
    return tqdm(desc=title, total=total, unit=unit, unit_scale=unit == "B", leave=always, **timing)


def printable(text: str) -> str:
    """Escapes control characters, and bytes of a file name that are not UTF-8."""
    return "".join(ascii(c)[1:-1] if unicodedata.category(c) in ("Cc", "Cs") else c for c in text)


def spreadsheet_cell(text: str) -> str:
    """A leading apostrophe keeps a spreadsheet from running the text as a formula."""
    text = printable(text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def _width(text: str) -> int:
    wide = sum(unicodedata.east_asian_width(c) in "WF" for c in text)
    return len(text) + wide - sum(bool(unicodedata.combining(c)) for c in text)
