"""A listing whose photos have been checked and grouped, and from which splits are held out.

Near-duplicates, the photos of a burst, and the rows of one group form a unit. A unit always stays
in one split.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from vit_jax.data import formats
from vit_jax.data.discovery import names
from vit_jax.data.discovery.listing import Entry, LeftOut, Listing, Refusal
from vit_jax.data.labels import DEFECTS, NUMBERS, LabelFormat
from vit_jax.data.photos import duplicates, grouping
from vit_jax.data.photos.inspection import have_bands, inspect_all, usual_bands
from vit_jax.data.source import Bands, Dataset, Source, Subset, as_digests, checksum, sliced

_GROUP = "group "  # begins the key of a unit that the user has named
_MOST_COPIES = 10  # more different files than this, making up most of a class, only look alike


class Unit(NamedTuple):
    key: str  # decides the split assignment

    @property
    def name(self) -> str:
        """Returns the name of the unit's group, or else one made from a member's digest."""
        return self.key[len(_GROUP) :] if self.key.startswith(_GROUP) else f"photo-{self.key}"


def look_alikes(entries: Sequence[Entry], records: np.ndarray, pictures: np.ndarray) -> np.ndarray:
    """Returns a mask of the images that look alike but are too many to be near-duplicates.

    Such images, as from a fixed camera, make up most of a class, so no split could hold them all.
    """
    sizes = collections.Counter(entry.labels for entry in entries)
    marked = np.zeros(len(entries), bool)
    for picture in np.flatnonzero(np.bincount(pictures) > _MOST_COPIES):
        members = np.flatnonzero(pictures == picture)
        counts = collections.Counter(entries[n].labels for n in members.tolist())
        is_most = any(
            count > max(sizes[labels] / 2, _MOST_COPIES) for labels, count in counts.items()
        )
        marked[members] = is_most and len(set(records["digest"][members])) > _MOST_COPIES
    return marked


def units_of(
    entries: Sequence[Entry], records: np.ndarray, pictures: np.ndarray, bursts: np.ndarray
) -> list[Unit]:
    """Returns each image's unit, whose key is its group's name or its largest file's digest.

    So a new row of a group, or a smaller copy of an image, joins the split of the others.

    Args:
      pictures: a number for each image, which near-duplicates share.
      bursts: pairs of image numbers that were found to belong together.
    """
    first_of_group: dict[str, int] = {}
    joined = [
        (picture, first_of_group.setdefault(entry.group, picture))
        for entry, picture in zip(entries, pictures.tolist(), strict=True)
        if entry.group
    ]
    pairs = np.concatenate([np.array(joined, int).reshape(-1, 2), pictures[bursts]])
    components = duplicates.components(pictures.max() + 1, *pairs.T)[pictures].tolist()
    digests = records["digest"].astype(str).tolist()
    by_size = np.lexsort((records["digest"], records["bytes"], records["size"].prod(axis=1)))
    keys = {components[n]: Unit(digests[n]) for n in by_size.tolist()}
    groups = {(entry.group, components[n]) for n, entry in enumerate(entries) if entry.group}
    keys |= {component: Unit(_GROUP + name) for name, component in sorted(groups, reverse=True)}
    return [keys[component] for component in components]


def held_out(
    units: Sequence[Unit],
    labels: Sequence[int],
    fraction: float,
    purpose: str,
    has_bursts: bool = False,
) -> set[Unit]:
    """Returns the units to hold out, each chosen with probability `fraction` by its key's hash.

    A class that gets too few or too many is corrected to between half and 1.5 times its share, and
    always keeps one unit for training. Only this correction lets a new file move an old one to
    another split.

    Args:
      has_bursts: whether some groups were detected automatically. A unit that is most of its class
        then stays in training, which could not do without it.
    """
    sizes = collections.Counter(labels)
    rows = sorted(zip(units, labels, strict=True), key=lambda row: (-sizes[row[1]], row[1]))
    by_class = collections.defaultdict(list)
    for unit, label in dict(rows).items():  # a unit of several classes counts for the rarest
        by_class[label].append((int(checksum(f"{purpose} {unit.key}".encode()), 16) / 2**32, unit))
    held, photos = set(), collections.Counter(units)
    for label, draws in by_class.items():
        share, drawn = fraction * len(draws), sum(draw < fraction for draw, _ in draws)
        count = min(max(drawn, math.ceil(share / 2)), math.ceil(1.5 * share), len(draws) - 1)
        largest = sizes[label] / 2 if has_bursts else math.inf
        held |= set([unit for _, unit in sorted(draws) if photos[unit] <= largest][:count])
    kept = {label for unit, label in rows if unit not in held}
    return held - set({label: unit for unit, label in rows if label not in kept}.values())


@dataclasses.dataclass(frozen=True, eq=False)
class Collection:
    """The readable images of a listing. `records`, `pictures` and `units` have an item for each."""

    origin: Path | str
    listing: Listing
    records: np.ndarray
    pictures: np.ndarray  # a number for each image, which near-duplicates share
    units: list[Unit]
    look_alikes: np.ndarray  # the numbers of similar images, too many to be near-duplicates
    bursts: grouping.Bursts = grouping.NO_BURSTS  # the groups that were found, and not given

    @classmethod
    def inspect(
        cls, origin: Path | str, listing: Listing, find_groups: bool = True
    ) -> "Collection":
        listing, records = readable(origin, listing)
        pictures = duplicates.find(origin, records)
        alike = np.flatnonzero(look_alikes(listing.entries, records, pictures))
        exact = np.unique(records["digest"][alike], return_inverse=True)[1]
        pictures[alike] = pictures.max() + 1 + exact
        bursts = (
            grouping.find(origin, listing, records, pictures) if find_groups else grouping.NO_BURSTS
        )
        units = units_of(listing.entries, records, pictures, bursts.pairs)
        return cls(origin, listing, records, pictures, units, alike, bursts=bursts)

    @property
    def entries(self) -> list[Entry]:
        return self.listing.entries

    @property
    def label_format(self) -> LabelFormat:
        return self.listing.label_format

    @functools.cached_property
    def bands(self) -> Bands | None:
        """The bands of the files, if they hold measurements and not photos."""
        return usual_bands(self.records)

    @functools.cached_property
    def class_numbers(self) -> dict[str, int]:
        found = self.listing.value_names or names.natural_order(
            {label for entry in self.entries for label in entry.labels}
        )
        return {name: number for number, name in enumerate(found)}

    @functools.cached_property
    def labels(self) -> np.ndarray:
        return self.label_format.encode(
            [entry.labels for entry in self.entries], self.class_numbers
        )

    @functools.cached_property
    def digests(self) -> list[str]:
        return self.records["digest"].astype(str).tolist()

    @functools.cached_property
    def groups(self) -> list[str]:
        """Returns each image's group name: the user's, or else one made from a member's digest."""
        return [unit.name for unit in self.units]

    @functools.cached_property
    def named_groups(self) -> set[str]:
        """Returns the groups that the user gave by a column or a pattern."""
        return {entry.group for entry in self.entries if entry.group}

    @functools.cached_property
    def unit_numbers(self) -> np.ndarray:
        numbers: dict[Unit, int] = {}
        return np.array([numbers.setdefault(unit, len(numbers)) for unit in self.units], int)

    def recognisable_pictures(self) -> np.ndarray:
        """Returns a `duplicates.PICTURE` record for each image.

        Look-alikes get an empty signature, so that only an exact copy matches them.
        """
        pictures = self.records[list(duplicates.PICTURE.names or ())].astype(duplicates.PICTURE)
        pictures["signature"][self.look_alikes] = 0
        return pictures

    def ordered(self, numbers: Iterable[int]) -> np.ndarray:
        """Sorts images by content hash, so that names do not matter and a slice mixes classes."""
        digests = self.records["digest"].tolist()
        return np.array(sorted(numbers, key=lambda n: (self.units[n], digests[n], n)), int)

    def dataset(self) -> Dataset:
        by_split = collections.defaultdict(list)
        for n in self.ordered(range(len(self.entries))).tolist():
            by_split[self.entries[n].split or "train"].append(n)
        self._require_known_classes(by_split)
        split = sliced(
            {s: functools.partial(PhotoSource, self, np.array(n)) for s, n in by_split.items()}
        )
        return Dataset(
            tuple(self.class_numbers),
            None,
            tuple(by_split),
            lambda spec: _as_photos(split(spec)),
            label_format=self.label_format,
        )

    def _require_known_classes(self, by_split: dict[str, list[int]]) -> None:
        classes = {
            split: {label for n in found for label in self.entries[n].labels}
            for split, found in by_split.items()
            if self.label_format not in (NUMBERS, DEFECTS)
        }
        for split, found in classes.items():
            if unknown := names.natural_order(found - classes.get("train", found)):
                raise Refusal(
                    f"The {split} split of {self.origin} has classes that training lacks: "
                    f"{names.some(unknown, 20)}. Add training images for them, or remove them."
                )


@dataclasses.dataclass(frozen=True, eq=False)
class PhotoSource:
    collection: Collection
    numbers: np.ndarray  # of its images in the collection

    def __len__(self) -> int:
        return len(self.numbers)

    def read(self, indices: np.ndarray) -> tuple[list[str], np.ndarray]:
        numbers = self.numbers[indices]
        return [self.collection.entries[n].path for n in numbers], self.collection.labels[numbers]

    def fingerprint(self) -> str:
        answers = (x.label + (x.mask.digest if x.mask else "") for x in self.entries)
        pairs = zip(self.collection.records["digest"][self.numbers], answers, strict=True)
        return checksum(*(digest + f" {answer}\n".encode() for digest, answer in pairs))

    @property
    def entries(self) -> list[Entry]:
        return [self.collection.entries[n] for n in self.numbers.tolist()]

    def digests(self) -> np.ndarray:
        return as_digests(self.collection.digests[n] for n in self.numbers.tolist())

    def hold_out(self, fraction: float, purpose: str) -> tuple["PhotoSource", "PhotoSource"]:
        """Returns the remaining photos and the held-out ones, as two sources."""
        units = [self.collection.units[n] for n in self.numbers.tolist()]
        labels = self.collection.label_format.strata(self.collection.labels[self.numbers])
        has_bursts = len(self.collection.bursts.pairs) > 0
        held = held_out(units, labels.tolist(), fraction, purpose, has_bursts)
        is_held = np.array([unit in held for unit in units], bool)
        rest, chosen = (PhotoSource(self.collection, self.numbers[n]) for n in (~is_held, is_held))
        return rest, chosen

    def sizes(self) -> np.ndarray:
        """Returns the two sides of each image, in pixels."""
        return self.collection.records["size"][self.numbers]

    def elongations(self) -> np.ndarray:
        """Returns each image's aspect ratio, as its long side over its short one."""
        sizes = self.sizes()
        return sizes.max(axis=1) / sizes.min(axis=1)

    def require_bands(self, wanted: Bands) -> None:
        """Refuses files that do not have these bands."""
        odd = self.numbers[~have_bands(self.collection.records[self.numbers], wanted)]
        if len(odd):
            raise Refusal(
                f"Most pictures have {wanted}, but {self.collection.entries[odd[0]].path} has not. "
                "Remove such files, or save them like the others."
            )

    def intensity_range(self) -> formats.Range | None:
        is_deep, levels = (self.collection.records[f][self.numbers] for f in ("is_deep", "levels"))
        return formats.range_of(levels[is_deep])


def select(source: Source, indices: np.ndarray) -> Source:
    """Returns some of the examples. Photos in files stay a `PhotoSource`."""
    return _as_photos(Subset(source, indices))


def groups_of(source: Source) -> np.ndarray:
    """Returns a group number for each example. Near-duplicates are in the same group."""
    if isinstance(source, Subset):
        return groups_of(source.source)[source.indices]
    if not isinstance(source, PhotoSource):
        return np.arange(len(source))
    numbers: dict[Unit, int] = {}
    units = (source.collection.units[n] for n in source.numbers.tolist())
    return np.array([numbers.setdefault(unit, len(numbers)) for unit in units], int)


def readable(origin: Path | str, listing: Listing) -> tuple[Listing, np.ndarray]:
    """Returns the listing without the files that do not decode, and the records of the rest."""
    records, problems = inspect_all(origin, [entry.path for entry in listing.entries])
    is_decoded = records["digest"] != b""
    is_usable = records["is_photo"] | have_bands(records, usual_bands(records[is_decoded]))
    for n in np.flatnonzero(is_decoded & ~is_usable).tolist():
        problems[n] = f"its {records['bands'][n]} bands are unlike those of most other pictures"
    unreadable = [LeftOut(listing.entries[n].path, why, True) for n, why in problems.items()]
    entries = [entry for n, entry in enumerate(listing.entries) if n not in problems]
    left_out = unreadable + listing.left_out
    if not entries:
        example = f" For example, {left_out[0].path}: {left_out[0].reason}." if left_out else ""
        raise Refusal(f"{origin} has no readable images with labels.{example}")
    records = np.delete(records, list(problems)) if problems else records
    return dataclasses.replace(listing, entries=entries, left_out=left_out), records


def _as_photos(source: Source) -> Source:
    """Turns a subset of photos into a `PhotoSource`, whose splits keep units together."""
    if isinstance(source, Subset) and isinstance(whole := source.source, PhotoSource):
        return PhotoSource(whole.collection, whole.numbers[source.indices])
    return source
