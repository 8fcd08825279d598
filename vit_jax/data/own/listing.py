"""The one form that every layout takes: a list of images with labels, a split and a group."""

import collections
import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from vit_jax.data.own import names
from vit_jax.data.own.tree import walk
from vit_jax.system import terminal
from vit_jax.system.errors import UserError


class Refusal(UserError):
    """A `UserError` that shows the names in it as text."""

    def __init__(self, message: str) -> None:
        super().__init__(terminal.printable(message))


class Entry(NamedTuple):
    path: str
    labels: tuple[str, ...]
    split: str | None = None  # None where the data names no splits
    group: str | None = None

    @property
    def label(self) -> str:
        (label,) = self.labels
        return label


class LeftOut(NamedTuple):
    path: str
    reason: str
    is_unreadable: bool = False


@dataclasses.dataclass
class Listing:
    entries: list[Entry] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)  # how the data was read
    left_out: list[LeftOut] = dataclasses.field(default_factory=list)

    def extend(self, other: "Listing") -> None:
        self.entries += other.entries
        self.notes += [note for note in other.notes if note not in self.notes]
        self.left_out += other.left_out


def with_usual_spellings(listing: Listing) -> Listing:
    """Makes one class of `dog` and `Dog`, and says so."""
    usual = names.usual_spellings(label for entry in listing.entries for label in entry.labels)
    if not (changed := {label: name for label, name in usual.items() if label != name}):
        return listing
    entries = [
        entry._replace(labels=tuple(dict.fromkeys(usual[label] for label in entry.labels)))
        for entry in listing.entries
    ]
    merged = names.some(f"{label!r} as {name!r}" for label, name in changed.items())
    note = f"Spellings of one class were merged: {merged}."
    return Listing(entries, [*listing.notes, note], listing.left_out)


def single_label(listing: Listing) -> Listing:
    """What classification needs: exactly one label per image."""
    labels: dict[str, set[str]] = collections.defaultdict(set)
    for entry in listing.entries:
        labels[entry.path].update(entry.labels)
    if several := [path for path, found in labels.items() if len(found) > 1]:
        raise Refusal(
            f"Training takes one label per image, but there are several for "
            f"{names.counted(len(several), 'image')}, such as {several[0]} "
            f"({names.some(sorted(labels[several[0]]))}). Keep one row and one label for each, or "
            "choose a single column with --config.label_columns."
        )
    entries = {(e.path, e.split): e for e in listing.entries if e.labels}
    unlabelled = [LeftOut(path, "its row has no label") for path in labels if not labels[path]]
    return Listing(list(entries.values()), listing.notes, listing.left_out + unlabelled)


def expand(names: Sequence[str]) -> list[str]:
    """The files that are named, and the images in the folders that are."""
    paths = []
    for name in names:
        is_folder = Path(name).is_dir()
        paths += sorted(walk(Path(name)).all_images(), key=Path) if is_folder else [name]
    if not paths:
        raise Refusal(f"There are no images in {', '.join(names)}.")
    return paths
