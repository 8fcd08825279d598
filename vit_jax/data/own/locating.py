"""Finds the files that a table's cells stand for."""

import collections
import functools
import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from vit_jax.data.own import names
from vit_jax.data.own.listing import Refusal
from vit_jax.data.own.tree import Folder, visible, walk

_TABLE_FOLDER = re.compile(r"annot|label|meta|split|list|csv|table|sets$", re.IGNORECASE)
_SAMPLE = 200  # cells that decide how a column is read


class Locator:
    """A cell is a path from `base`, or else the end of an image's path, with or without suffix.

    Args:
      tree: where to search. By default it is `base`, or if that has no images, its siblings.
      searches: if false, cells must be whole paths.
    """

    def __init__(self, base: Path, tree: Folder | None = None, searches: bool = True) -> None:
        self.base, self._tree, self._searches = base, tree, searches

    def exact(self, cell: str) -> str | None:
        written = cell.replace("\\", "/")
        spellings = (written, *(unicodedata.normalize(form, written) for form in ("NFC", "NFD")))
        paths = (os.path.normpath(self.base / s) for s in spellings)
        return next(filter(os.path.isfile, paths), None)

    def candidates(self, cell: str, skipped: int | None = None) -> list[str]:
        """The images whose paths end as the cell does, but for its first `skipped` folders."""
        *folders, name = _parts(cell) or [""]
        folders = [] if skipped is None else folders[skipped:]
        found = self._index.get(_key(name), [])
        if folders:
            ending = "/" + _key("/".join(folders))
            found = [path for path in found if _key(_folder_of(path)).endswith(ending)]
        if len(found) > 1:  # `7` is 7.jpg sooner than 007.jpg, and `a` sooner than A.jpg
            found = [path for path in found if name in (Path(path).name, Path(path).stem)] or found
        return found

    def knows(self, cell: str) -> bool:
        """Whether some file may be meant."""
        return bool(cell) and bool(self.exact(cell) or self.candidates(cell))

    def locate(
        self, cells: Sequence[str], splits: Sequence[str | None], labels: Sequence[Sequence[str]]
    ) -> list[str | None]:
        """The file for each cell, or None. All cells are read in one way.

        So a missing `cats/1.jpg` never becomes `dogs/1.jpg`. Where several files fit, the one in
        a folder of the row's split or label is meant.
        """
        exact = [self.exact(cell) for cell in cells]
        if 2 * sum(map(bool, exact)) > len(cells):
            return exact
        skipped = self._folders_to_skip(cells)
        found = [
            [path] if path else self.candidates(cell, skipped)
            for cell, path in zip(cells, exact, strict=True)
        ]
        found = self._within_splits(found, splits)
        return [self._only(*row) for row in zip(cells, found, labels, strict=True)]

    def _folders_to_skip(self, cells: Sequence[str]) -> int:
        """Paths may begin with folders of the machine on which the table was written."""
        sample = spread(cells)
        counts = range(max(len(_parts(cell)) for cell in sample))
        return next((n for n in counts if any(self.candidates(cell, n) for cell in sample)), 0)

    def _within_splits(
        self, found: list[list[str]], splits: Sequence[str | None]
    ) -> list[list[str]]:
        """Applies where names repeat among split folders, as `train/1.jpg` and `test/1.jpg`."""
        if all(len(paths) < 2 for paths in found):
            return found
        rows = list(zip(found, splits, strict=True))
        with_folder = {s for paths, s in rows if s and s in map(self.split_of, paths)}
        fallback = "train" if "train" in with_folder or "validation" in splits else None
        narrowed = []
        for paths, split in rows:
            wanted = split if split in with_folder else split and fallback
            narrowed.append([p for p in paths if not wanted or self.split_of(p) in (wanted, None)])
        return narrowed

    def split_of(self, path: str) -> str | None:
        """The split that the folders between the search's root and a file name."""
        return _split_below(self._tree.path if self._tree else self.base, _folder_of(path))

    def _only(self, cell: str, paths: list[str], labels: Sequence[str]) -> str | None:
        if len(paths) > 1:
            wanted = set(map(_key, labels))
            paths = [path for path in paths if _key(Path(path).parent.name) in wanted] or paths
        if len(paths) > 1:
            raise Refusal(
                f"{cell!r} in the table fits several files: {names.some(paths)}. Write the folder "
                "and the suffix in the table, or move the table in with the images that it means."
            )
        return paths[0] if paths else None

    @functools.cached_property
    def _index(self) -> dict[str, list[str]]:
        """The images by name, and by name without suffix."""
        index = collections.defaultdict(list)
        for path in self._images():
            name = path.rpartition(os.sep)[2]
            index[_key(name)].append(path)
            index[_key(name.rpartition(".")[0])].append(path)
        return index

    def _images(self) -> list[str]:
        if not self._searches:
            return []
        if images := list((self._tree or walk(self.base)).all_images()):
            return images
        siblings = [item for item in visible(self.base.parent) if item.is_dir()]
        if not _TABLE_FOLDER.search(self.base.name):
            siblings = [
                s for s in siblings if names.is_container(s.name) or names.plain_split(s.name)
            ]
        return [path for sibling in siblings for path in walk(Path(sibling.path)).all_images()]


def spread(items: Sequence) -> Sequence:
    """A sample from the whole length."""
    return items[:: len(items) // _SAMPLE + 1]


@functools.lru_cache(maxsize=4096)
def _split_below(root: Path, folder: str) -> str | None:
    parts = Path(os.path.relpath(folder, root)).parts
    return next(filter(None, map(names.plain_split, parts)), None)


def _folder_of(path: str) -> str:
    return path.rpartition(os.sep)[0].replace(os.sep, "/")


def _parts(cell: str) -> list[str]:
    return [part for part in re.split(r"[/\\]", cell) if part not in ("", ".", "..")]


def _key(name: str) -> str:
    """The same in any letter case, and for a number that a spreadsheet has rewritten."""
    name = names.whole_number(unicodedata.normalize("NFC", name).casefold())
    return name.lstrip("0") or "0" if name.isdecimal() else name
