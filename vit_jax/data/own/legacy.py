"""Lists and divides photos as version 0.1.0 did, so that a run that it began keeps its splits.

This covers only data that it accepted. Nothing here may change.
"""

import csv
import io
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from vit_jax.data.own.assignment import Unit
from vit_jax.data.own.listing import Entry, Listing, Refusal
from vit_jax.data.own.names import class_name
from vit_jax.data.own.photos import Collection, readable
from vit_jax.system import files

_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")
_SUFFIXES_LISTED = (*_SUFFIXES, ".heic", ".heif", ".avif")
_READERS = (b"JPEG", b"MPO", b"PNG", b"WEBP", b"BMP", b"TIFF", b"GIF")
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}
_LABEL_HEADINGS = ("label", "class", "classname", "labels", "category", "target")
_SPLIT_HEADINGS = ("split", "set", "subset")


def collect(root: Path) -> Collection:
    entries = list(dict.fromkeys(_from_folders(root) if root.is_dir() else _from_table(root)))
    note = f"Read {root} by the rules of version 0.1.0, which began this run."
    listing, records = readable(root, Listing(entries, [note]))
    kept = np.flatnonzero(np.isin(records["reader"], _READERS))
    if not len(kept):
        raise Refusal(f"{root} no longer has the images of this run. Restore them.")
    listing.entries, records = [listing.entries[n] for n in kept], records[kept]
    units = [Unit(digest.decode(), n) for n, digest in enumerate(records["digest"])]
    pictures = np.unique(records["digest"], return_inverse=True)[1]
    return Collection(root, listing, records, pictures, units, kept[:0], is_legacy=True)


def _from_folders(root: Path) -> Iterator[Entry]:
    splits = {f: _SPLITS[f.name.lower()] for f in _folders(root) if f.name.lower() in _SPLITS}
    for folder in splits if any(map(_folders, splits)) else [root]:
        for child in _folders(folder):
            labels = (class_name(child.name),)
            yield from (Entry(path, labels, splits.get(folder)) for path in _images(child))


def _images(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    if (real := folder.resolve()) not in ancestors:
        for item in _visible(folder):
            if item.is_dir():
                yield from _images(item, ancestors | {real})
            elif _is_image(item.name):
                yield str(item)


def _folders(folder: Path) -> list[Path]:
    return [item for item in _visible(folder) if item.is_dir()]


def _visible(folder: Path) -> list[Path]:
    litter = ("__MACOSX", "__pycache__", "@eaDir")
    items = (item for item in folder.iterdir() if item.name[0] != "." and item.name not in litter)
    return sorted(items, key=lambda item: item.name)


def _is_image(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES_LISTED)


def _from_table(table: Path) -> Iterator[Entry]:
    rows = _rows(table)
    first = next((n for n, row in enumerate(rows) if any(map(_is_image, row))), None)
    if first is None:
        raise Refusal(f"{table} no longer names the images of this run. Restore it.")
    columns = _columns(rows[:first], rows[first])
    for row in rows[first:]:
        if row in rows[:first] or (row[0].startswith("#") and not any(map(_is_image, row))):
            continue
        path, label, split = ("" if n is None else "".join(row[n : n + 1]) for n in columns)
        written = path.replace("\\", "/")
        forms = (
            written,
            unicodedata.normalize("NFC", written),
            unicodedata.normalize("NFD", written),
        )
        file = next((name for name in forms if (table.parent / name).exists()), written)
        yield Entry(str(table.parent / file), (class_name(label),), _SPLITS.get(split.lower()))


def _columns(headers: list[list[str]], first: list[str]) -> tuple[int, int | None, int | None]:
    """Of the paths, the labels and the splits."""
    path = next(n for n, cell in enumerate(first) if _is_image(cell))
    for header in reversed(headers):
        keys = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
        label, split = (
            next((keys.index(name) for name in known if name in keys), None)
            for known in (_LABEL_HEADINGS, _SPLIT_HEADINGS)
        )
        if label not in (None, path):
            return path, label, split
    return path, next((n for n, cell in enumerate(first) if cell and n != path), None), None


def _rows(table: Path) -> list[list[str]]:
    text = files.decode_text(table.read_bytes(), table).rstrip("\x1a")

    def split(delimiter: str) -> list[list[str]]:
        lines = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        return [row for line in lines if any(row := [cell.strip() for cell in line])]

    def fit(rows: list[list[str]]) -> int:
        return sum(len(row) > 1 and any(map(_is_image, row)) for row in rows)

    return max(map(split, "\t;,|"), key=fit)
