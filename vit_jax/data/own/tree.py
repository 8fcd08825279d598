"""Walks a folder once, and keeps what is in it."""

import collections
import dataclasses
import functools
import os
import re
from collections.abc import Iterator
from pathlib import Path

from vit_jax.data.own.names import TABLE_SUFFIXES, is_image_name

_LITTER = ("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")
_DOCUMENT = re.compile(r"readme|licen[cs]e|copying|citation|changelog", re.IGNORECASE)


@dataclasses.dataclass(eq=False)
class Folder:
    path: Path
    images: list[str] = dataclasses.field(default_factory=list)
    others: list[str] = dataclasses.field(default_factory=list)  # files, but for litter
    folders: list["Folder"] = dataclasses.field(default_factory=list)
    problem: str = ""  # why it was not entered

    @property
    def name(self) -> str:
        return self.path.name

    @functools.cached_property
    def branches(self) -> list["Folder"]:
        """The subfolders that hold images, at any depth."""
        return [folder for folder in self.folders if folder.images or folder.branches]

    @functools.cached_property
    def tables(self) -> list[Path]:
        """The files that may be tables. One that is named after an image only describes it."""
        paths = [Path(name) for name in self.others if name.lower().endswith(TABLE_SUFFIXES)]
        stems = {image.rpartition(".")[0] for image in self.images} if paths else set()
        return [path for path in paths if str(path.with_suffix("")) not in stems]

    def descend(self) -> Iterator["Folder"]:
        """This folder, and all below it."""
        yield self
        for folder in self.folders:
            yield from folder.descend()

    def all_images(self) -> Iterator[str]:
        return (image for folder in self.descend() for image in folder.images)


def walk(root: Path) -> Folder:
    """Enters each folder once. Links come last, so that a file keeps its own path."""
    top, seen = Folder(root), set(root.resolve().parents)
    waiting = collections.deque([top])
    while waiting:
        folder = waiting.popleft()
        if (real := folder.path.resolve()) in seen:
            folder.problem = "a link to a folder that is read already"
            continue
        seen.add(real)
        try:
            _fill(folder)
        except OSError as error:
            if folder is top:
                raise
            folder.problem = error.strerror or str(error)
        for child in folder.folders:
            (waiting.append if child.path.is_symlink() else waiting.appendleft)(child)
    return top


def visible(folder: Path) -> list[os.DirEntry]:
    with os.scandir(folder) as items:
        kept = [item for item in items if item.name[0] != "." and item.name not in _LITTER]
    return sorted(kept, key=lambda item: item.name)


def _fill(folder: Folder) -> None:
    for item in visible(folder.path):
        if _is_folder(item):
            folder.folders.append(Folder(Path(item.path)))
        elif is_image_name(item.name):
            folder.images.append(item.path)
        elif not _DOCUMENT.match(item.name):
            folder.others.append(item.path)


def _is_folder(item: os.DirEntry) -> bool:
    try:
        return item.is_dir()
    except OSError:  # a link to itself
        return False
