"""Reads a CSV file of paths and labels, as people and spreadsheets save it."""

import codecs
import csv
import io
import re
import unicodedata
from pathlib import Path

from vit_jax.data.own.listing import SPLIT_NAMES, Entry, class_name, is_image_name
from vit_jax.system.errors import UserError

MAX_BYTES = 2**30
_HEADINGS = {
    "label": ("label", "class", "classname", "labels", "category", "target"),
    "split": ("split", "set", "subset"),
}

Row = tuple[int, list[str]]  # a line number, and its cells


def list_table(path: Path) -> list[Entry]:
    """Paths in the table are relative to its folder."""
    rows = _rows(path)
    first = next((n for n, (_, cells) in enumerate(rows) if _names_an_image(cells)), None)
    if first is None:
        raise UserError(
            f"{path} names no image files. It needs a column of paths, such as cats/a.jpg, and a "
            "column of labels."
        )
    headers = [cells for _, cells in rows[:first]]
    columns = _columns(path, headers, rows[first][1])
    entries: dict[tuple[str, str | None], Entry] = {}
    for line, cells in rows[first:]:
        if cells in headers or (cells[0].startswith("#") and not _names_an_image(cells)):
            continue
        entry = _entry(path, line, {name: "".join(cells[n : n + 1]) for name, n in columns.items()})
        if entries.setdefault((entry.path, entry.split), entry).label != entry.label:
            raise UserError(f"{path}, line {line}: {entry.path} has two labels. Keep one row.")
    return list(entries.values())


def _entry(table: Path, line: int, cells: dict[str, str]) -> Entry:
    if missing := [name for name, cell in cells.items() if not cell]:
        raise UserError(
            f"{table}, line {line}: the {missing[0]} is empty. Fill it in, or delete the row."
        )
    split = SPLIT_NAMES.get(cells["split"].lower()) if "split" in cells else None
    if "split" in cells and split is None:
        raise UserError(
            f"{table}, line {line}: the split {cells['split']!r} is not train, val or test."
        )
    written = cells["path"].replace("\\", "/")
    spellings = [written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD"))]  # type: ignore[arg-type]
    file = next((name for name in spellings if (table.parent / name).exists()), written)
    return Entry(str(table.parent / file), class_name(cells["label"]), split)


def _columns(table: Path, headers: list[list[str]], first: list[str]) -> dict[str, int]:
    """The paths are known by their suffix, and the others by the last heading that fits."""
    path = next(n for n, cell in enumerate(first) if is_image_name(cell))
    for header in reversed(headers):
        names = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
        found = {
            role: next((names.index(name) for name in known if name in names), None)
            for role, known in _HEADINGS.items()
        }
        if found["label"] not in (None, path):
            return {"path": path, **{role: n for role, n in found.items() if n is not None}}
    others = [n for n, cell in enumerate(first) if cell and n != path]
    named = {cell.lower() for header in headers for cell in header}
    if len(others) != 1 or named & set(_HEADINGS["split"]):
        raise UserError(
            f"{table}: cannot tell which column holds the labels. Give it the heading `label`."
        )
    return {"path": path, "label": others[0]}


def _rows(path: Path) -> list[Row]:
    """The rows that are not blank, under the delimiter that sets the most paths apart."""
    text = _text(path)

    def split(delimiter: str) -> list[Row]:
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, [cell.strip() for cell in cells]) for cells in reader]
        except csv.Error as error:
            raise UserError(f"{path}, line {reader.line_num}: {error}. Check its quotes.") from None
        return [row for row in rows if any(row[1])]

    def fit(rows: list[Row]) -> int:
        return sum(len(cells) > 1 and _names_an_image(cells) for _, cells in rows)

    return max(map(split, "\t;,|"), key=fit)


def _text(path: Path) -> str:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is larger than the limit of 1 GiB for a table. Use class folders.")
    content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return content.decode("utf-16", errors="replace")
    if b"\0" in content:
        raise UserError(f"{path} is not a text file. Save it as CSV, or give a folder of photos.")
    try:
        return content.decode("utf-8-sig").rstrip("\x1a")
    except UnicodeDecodeError:
        return content.decode("cp1252", errors="replace")  # what Excel writes on Windows


def _names_an_image(cells: list[str]) -> bool:
    return any(map(is_image_name, cells))
