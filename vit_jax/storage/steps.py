"""The folders of a run's checkpoints: which of them are whole, and how one is deleted."""

import os
from collections.abc import Collection

from etils import epath

# Cloud Storage cannot rename a folder, so there Orbax writes in place and marks the end.
_MARKER = "commit_success.txt"
_ON_DRIVE = {"MyDrive", "My Drive", "Shareddrives"}


def whole_steps(folder: epath.Path) -> list[int]:
    return [step for step in _steps(folder) if _is_committed(folder / str(step))]


def delete_old(folder: epath.Path, latest: int, also: Collection[int | None]) -> None:
    """Keeps the `latest` newest steps and `also`. After a crash, no part of one looks whole."""
    for step in set(whole_steps(folder)[:-latest]) - set(also):
        path = folder / str(step)
        if _is_written_in_place(path):
            (path / _MARKER).unlink()
        else:
            path = path.rename(folder / f"{step}.deleted")
        _remove(path)


def delete_leftovers(folder: epath.Path) -> None:
    """Of a crash. No host may be saving."""
    partial = {str(step) for step in _steps(folder) if not _is_committed(folder / str(step))}
    for name in _names(folder):
        if name in partial or name.endswith(".deleted") or ".orbax-checkpoint-tmp" in name:
            _remove(folder / name)


def _names(folder: epath.Path) -> list[str]:
    try:  # `exists` would take a read error for an empty folder
        return [path.name for path in folder.iterdir()]
    except (FileNotFoundError, NotADirectoryError):
        return []


def _steps(folder: epath.Path) -> list[int]:
    return sorted(int(name) for name in _names(folder) if name.isascii() and name.isdigit())


def _is_written_in_place(path: epath.Path) -> bool:
    return os.fspath(path).startswith("gs://")


def _is_committed(path: epath.Path) -> bool:
    return not _is_written_in_place(path) or _MARKER in _names(path)


def _remove(path: epath.Path) -> None:
    if _ON_DRIVE & set(path.parts):  # a deleted file goes to Drive's trash, and still counts there
        for parent, _, names in os.walk(path):
            for name in names:
                os.truncate(epath.Path(parent) / name, 0)
    path.rmtree()
