"""Finds the image files in a folder, and what their place says about their class and split."""

import dataclasses
import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from vit_jax.system.errors import UserError

SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".bmp", ".tif", ".tiff", ".gif")
_UNSUPPORTED = (".heic", ".heif", ".avif")  # listed, so that they are reported and not overlooked
_LITTER = ("__MACOSX", "__pycache__", "@eaDir")
SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing"), "test"),
}


@dataclasses.dataclass(frozen=True, slots=True)
class Entry:
    path: str
    label: str
    split: str | None  # None where the data names no splits


def list_folders(root: Path) -> list[Entry]:
    """Reads `root/CLASS/...` or `root/SPLIT/CLASS/...`."""
    folders = _subfolders(root)
    splits = [folder for folder in folders if folder.name.lower() in SPLIT_NAMES]
    if not any(_subfolders(folder) for folder in splits):
        return list(_classes(root, None))  # `train` may also be a class, beside `bus` and `car`
    if strays := [f.name for f in folders if f not in splits and any(images_under(f))]:
        raise UserError(
            f"{root} has split folders ({', '.join(f.name for f in splits)}) beside others "
            f"({', '.join(strays)}). Move those into a split, or out of {root}."
        )
    return [entry for f in splits for entry in _classes(f, SPLIT_NAMES[f.name.lower()])]


def images_under(folder: Path, ancestors: frozenset[Path] = frozenset()) -> Iterator[str]:
    """Every image at any depth, in a fixed order. Links are followed, but not in circles."""
    real = folder.resolve()
    if real not in ancestors:
        for item in _visible(folder):
            if item.is_dir():
                yield from images_under(Path(item.path), ancestors | {real})
            elif is_image_name(item.name):
                yield item.path


def is_image_name(name: str) -> bool:
    return name.lower().endswith(SUFFIXES + _UNSUPPORTED)


def class_name(text: str) -> str:
    """One spelling for an accented name, which macOS stores decomposed and others composed."""
    return unicodedata.normalize("NFC", os.fsencode(text).decode(errors="replace"))


def natural_order(names: Iterable[str]) -> list[str]:
    """Sorts 2 before 10."""

    def key(name: str) -> tuple:
        parts = re.split(r"([0-9]+)", name)
        return [int(part) if n % 2 else part for n, part in enumerate(parts)], name

    return sorted(names, key=key)


def _classes(folder: Path, split: str | None) -> Iterator[Entry]:
    found = False
    for child in _subfolders(folder):
        label = class_name(child.name)
        for path in images_under(child):
            found = True
            yield Entry(path, label, split)
    if not found and split in (None, "train"):
        tables = [item.path for item in _visible(folder) if item.name.lower().endswith(".csv")]
        advice = f", or give the table {tables[0]} as the dataset" if tables else ""
        raise UserError(
            f"{folder} has no class folders with images. Put each class in a folder of its own, "
            f"as in {folder / 'cats' / 'a.jpg'}{advice}."
        )


def _subfolders(folder: Path) -> list[Path]:
    return [Path(item.path) for item in _visible(folder) if item.is_dir()]


def _visible(folder: Path) -> list[os.DirEntry]:
    with os.scandir(folder) as items:
        kept = [item for item in items if item.name[0] != "." and item.name not in _LITTER]
    return sorted(kept, key=lambda item: item.name)


def expand(names: Sequence[str]) -> list[str]:
    """The files that are named, and the images in the folders that are."""
    paths = [p for n in names for p in (images_under(Path(n)) if Path(n).is_dir() else [n])]
    if not paths:
        raise UserError(f"There are no images in {', '.join(names)}.")
    return paths
