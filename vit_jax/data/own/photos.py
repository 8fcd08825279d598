"""Own photos as a dataset: checked, labelled by name, and divided into splits."""

import collections
import dataclasses
import functools
import logging
import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vit_jax.data.own.inspection import Finding, inspect_all
from vit_jax.data.own.listing import Entry, list_folders, natural_order
from vit_jax.data.own.table import list_table
from vit_jax.data.source import Dataset, checksum, sliced
from vit_jax.system.errors import UserError, listed

IMBALANCE = 5  # the ratio of the largest class to the smallest that earns a warning

log = logging.getLogger(__name__)


class Photo(NamedTuple):
    entry: Entry
    finding: Finding


@dataclasses.dataclass(frozen=True)
class PhotoSource:
    photos: Sequence[Photo]
    numbers: dict[str, int]  # of the classes

    def __len__(self) -> int:
        return len(self.photos)

    def read(self, indices: np.ndarray) -> tuple[list[str], np.ndarray]:
        entries = [self.photos[index].entry for index in indices]
        labels = np.array([self.numbers[entry.label] for entry in entries], np.int32)
        return [entry.path for entry in entries], labels

    def fingerprint(self) -> str:
        return checksum(*(f"{p.finding.digest} {p.entry.label}\n".encode() for p in self.photos))

    def hold_out(self, fraction: float, purpose: str) -> tuple["PhotoSource", "PhotoSource"]:
        """Draws a lot from each file's content, so adding or renaming files moves no others.

        A class whose lots fall badly is corrected to between half and 1.5 times its share, and
        always keeps one photo. Only there can a new file displace an old one.
        """
        by_class = collections.defaultdict(list)
        for index, photo in enumerate(self.photos):
            lot = int(checksum(f"{purpose} {photo.finding.digest}".encode()), 16) / 2**32
            by_class[photo.entry.label].append((lot, index))
        held = set()
        for lots in by_class.values():
            share, drawn = fraction * len(lots), sum(lot < fraction for lot, _ in lots)
            count = min(max(drawn, math.ceil(share / 2)), math.ceil(1.5 * share), len(lots) - 1)
            held |= {index for _, index in sorted(lots)[:count]}
        rest, chosen = (
            PhotoSource([p for n, p in enumerate(self.photos) if (n in held) == side], self.numbers)
            for side in (False, True)
        )
        return rest, chosen


@dataclasses.dataclass(frozen=True)
class Collection:
    """All that was found under a folder or in a table."""

    root: Path
    photos: list[Photo]
    problems: list[str]  # one for each file that is left out

    @classmethod
    def scan(cls, root: Path, thorough: bool = False) -> "Collection":
        entries = list_folders(root) if root.is_dir() else list_table(root)
        findings = inspect_all(root, [entry.path for entry in entries], thorough)
        photos = [
            Photo(*pair) for pair in zip(entries, findings, strict=True) if not pair[1].problem
        ]
        problems = [finding.problem for finding in findings if finding.problem]
        if not photos:
            raise UserError(f"{root} has no readable images. {' '.join(problems[:1])}")
        photos.sort(key=lambda photo: photo.finding.digest)  # so a slice takes from every class
        return cls(root, photos, problems)

    def dataset(self) -> Dataset:
        by_split = collections.defaultdict(list)
        for photo in self.photos:
            by_split[photo.entry.split or "train"].append(photo)
        known = {photo.entry.label for photo in by_split.get("train", self.photos)}
        for split, photos in by_split.items():
            if unknown := natural_order({photo.entry.label for photo in photos} - known):
                raise UserError(
                    f"The {split} split of {self.root} has classes that training lacks: "
                    f"{', '.join(unknown)}. Add training images for them, or remove them."
                )
        numbers = {name: number for number, name in enumerate(natural_order(known))}
        readers = {s: functools.partial(PhotoSource, p, numbers) for s, p in by_split.items()}
        return Dataset(tuple(numbers), None, tuple(readers), sliced(readers))

    def duplicates(self) -> list[tuple[str, str]]:
        """Pairs of paths that show the same picture in two of the data's own splits."""
        first: dict[str, Entry] = {}
        pairs = []
        for entry, finding in sorted(self.photos, key=lambda photo: photo.entry.split != "train"):
            seen = [first.setdefault(key, entry) for key in (finding.digest, finding.look) if key]
            pairs += [(twin.path, entry.path) for twin in seen if twin.split != entry.split][:1]
        return pairs

    def warnings(self, most: int | None = None) -> Iterator[str]:
        """`most` limits how many files a warning names."""
        if self.problems:
            yield f"Unreadable files, left out: {len(self.problems):,}" + listed(
                self.problems, most
            )
        if pairs := [" = ".join(pair) for pair in self.duplicates()]:
            heading = f"Pictures in two splits, which flatter the score: {len(pairs):,}"
            yield heading + listed(pairs, most)
        training = (entry.label for entry, _ in self.photos if entry.split in (None, "train"))
        counts = collections.Counter(training).most_common()
        if counts and counts[0][1] >= IMBALANCE * counts[-1][1]:
            (common, many), (rare, few) = counts[0], counts[-1]
            yield (
                f"The classes are imbalanced: {common} has {many:,} images and {rare} has {few:,}. "
                "Consider --config.class_weights=balanced."
            )


def open_photos(root: Path) -> Dataset:
    collection = Collection.scan(root)
    for warning in collection.warnings(most=20):
        log.warning(warning)
    return collection.dataset()
