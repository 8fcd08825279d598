"""Finds the photos of one object, burst or video, so that they can be held out together.

The search runs within each class, because only related photos of one label inflate a score. It
first tries what the files say about themselves: their names, their folders and their capture times.
Such a hint counts only if the pictures confirm it. The remaining photos are clustered by their
looks. docs/splits.md gives the method and its measured effect.
"""

import collections
import hashlib
import re
from collections.abc import Iterator, Sequence
from pathlib import PurePath
from typing import NamedTuple

import numpy as np

from vit_jax.data import cache
from vit_jax.data.discovery import names
from vit_jax.data.discovery.listing import Listing
from vit_jax.data.photos import appearance, duplicates

_EVIDENCE = ("their names", "their capture times", "their order", "their looks")
_NAMES, _TIMES, _ORDER, _LOOKS = range(len(_EVIDENCE))
_LINK = np.dtype([("pair", "<i4", 2), ("evidence", "u1")])

_LEAST_PHOTOS = 6  # in a class; among fewer, nothing stands out
_MOST_AT_ONCE = 4096  # photos of a class that are compared with each other
_WHOLE_CLASS = 0.9  # a group with this share of its class could never be held out
_SEGMENTS = 10  # into which a class is cut, if it is a single video
_NAME_PARTS = 4  # the longest prefix of a file name that is tried, in words
_PAUSES = (60, 10, 2)  # the seconds without a photo that may end a burst
_USUAL_BURST = 16  # photos; a larger set under a name without a number is likely a subclass

_STRUCTURE_CUT = 0.45  # the largest mean distance within a cluster
_COLOUR_CUT = 0.2
_LEAST_COLOURS = 15  # photos with fewer, such as fields or X-rays, have the same ones by chance
_SHARE_OF_USUAL = 0.5  # of the class's usual distance, which a cluster's must stay below as well
_LARGEST_CLUSTER = 0.2  # of the dataset; more photos that look alike are a kind, and not a burst
# In a burst, a photo's nearest neighbour is within this share of the distance to an outside one.
_STANDS_OUT = 0.3
_OTHER_NEIGHBOUR = 20  # the rank of the neighbour that is taken to lie outside a photo's burst


class Bursts(NamedTuple):
    pairs: np.ndarray  # rows of two images' numbers, which belong together
    evidence: tuple[str, ...]  # what they were found by


NO_BURSTS = Bursts(np.zeros((0, 2), int), ())


def find(origin: object, listing: Listing, records: np.ndarray, pictures: np.ndarray) -> Bursts:
    """Returns the bursts among the photos that the user has given no group.

    Args:
      pictures: a number for each photo, which near-duplicates share.
    """
    inputs = hashlib.sha256(ascii(listing.entries).encode() + records["digest"].tobytes()).digest()
    links = cache.load(origin, "bursts-1", _LINK, inputs)
    if links is None:
        common, found = appearance.common_structure(records), [np.zeros(0, _LINK)]
        largest = max(_USUAL_BURST, _LARGEST_CLUSTER * len(records))
        for members in _classes(listing):
            paths = [PurePath(listing.entries[n].path) for n in members]
            proposals = _proposals(paths, records[members], common, largest)
            found.append(_accepted(proposals, pictures[members]))
            found[-1]["pair"] = members[found[-1]["pair"]]
        cache.save(origin, "bursts-1", links := np.concatenate(found), inputs)
    return Bursts(links["pair"], tuple(_EVIDENCE[n] for n in np.unique(links["evidence"])))


def _classes(listing: Listing) -> Iterator[np.ndarray]:
    """Yields the numbers of each class's photos in each split, in the order of their names."""
    classes = collections.defaultdict(list)
    for number, entry in enumerate(listing.entries):
        if not entry.group:
            label = "" if listing.label_format.are_rows else entry.label
            classes[entry.split, label].append(number)
    for members in classes.values():
        members.sort(key=lambda number: names.natural_key(listing.entries[number].path))
        if len(members) >= _LEAST_PHOTOS:
            yield from np.array_split(np.array(members), -(-len(members) // _MOST_AT_ONCE))


def _accepted(proposals: Iterator[np.ndarray], pictures: np.ndarray) -> np.ndarray:
    """Returns the links among the photos of one class, but none that would make it one group."""
    links, copies = np.zeros(0, _LINK), _links(pictures, _LOOKS)
    for proposed in proposals:
        pairs = np.concatenate([copies, links, proposed])["pair"]
        if _largest_share(duplicates.components(len(pictures), *pairs.T)) < _WHOLE_CLASS:
            links = np.concatenate([links, proposed])
    return links


def _proposals(
    paths: Sequence[PurePath], records: np.ndarray, common: np.ndarray, largest: float
) -> Iterator[np.ndarray]:
    """Yields the links that each kind of evidence gives, the most telling first."""
    structure = appearance.structure_distances(records, common)
    colour = appearance.colour_distances(records)
    neighbours = [_nearest(structure), _nearest(colour)]
    hints = [*_hints_in_names(paths), *_hints_in_times(records["taken"])]
    is_alone = np.ones(len(paths), bool)
    if confirmed := [hint for hint in hints if _is_confirmed(hint[0], neighbours)]:
        groups, evidence = min(confirmed, key=lambda hint: hint[0].max())  # the coarsest
        yield _links(groups, evidence)
        is_alone = np.bincount(groups)[groups] == 1
    elif (runs := _runs_of_frames(structure, colour)) is not None:
        yield _links(runs, _ORDER)
    yield _links(_clusters(structure, _STRUCTURE_CUT, is_alone, largest), _LOOKS)
    is_colourful = appearance.colour_counts(records) >= _LEAST_COLOURS
    yield _links(_clusters(colour, _COLOUR_CUT, is_alone & is_colourful, largest), _LOOKS)


def _hints_in_names(paths: Sequence[PurePath]) -> Iterator[tuple[np.ndarray, int]]:
    """Yields the groupings by folder, and by each beginning of the file names."""
    words = [re.findall(r"[^\W_]+", path.stem.casefold()) for path in paths]
    beginnings = [["_".join(x[:count]) for x in words] for count in range(_NAME_PARTS + 1)]
    beginnings.append([re.sub(r"\d+\D*$", "", path.stem.casefold()) for path in paths])
    for found in beginnings:
        keys = [f"{path.parent}/{start}" for path, start in zip(paths, found, strict=True)]
        sizes, stems = collections.Counter(keys), {key: re.sub(r"\d+", "", key) for key in keys}
        series = collections.Counter(stems.values())  # `video1` and `video2` are of one series
        is_burst = {key: n <= _USUAL_BURST or series[stems[key]] > 1 for key, n in sizes.items()}
        keys = [key if is_burst[key] else f"{key}/{n}" for n, key in enumerate(keys)]
        yield np.unique(keys, return_inverse=True)[1], _NAMES


def _hints_in_times(seconds: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """Yields the groupings by the pauses between photos. One without a time stays alone."""
    order = np.argsort(seconds, kind="stable")
    for pause in _PAUSES:
        groups = np.zeros(len(order), int)
        groups[order[1:]] = np.cumsum(~(np.diff(seconds[order]) <= pause))
        yield groups, _TIMES


def _is_confirmed(groups: np.ndarray, neighbours: list[np.ndarray]) -> bool:
    """Whether a photo's nearest neighbour lies in its own group far more often than by chance."""
    siblings = np.bincount(groups)[groups] - 1
    has_siblings = siblings > 0
    if not has_siblings.any() or _largest_share(groups) >= _WHOLE_CLASS:
        return False
    chances = siblings[has_siblings] / (len(groups) - 1)
    hits = max((groups[nearest] == groups).sum() for nearest in neighbours)
    return _is_beyond_chance(hits, chances)


def _is_beyond_chance(hits: int, chances: np.ndarray) -> bool:
    """Whether `hits` is halfway from chance to all trials, and four deviations above chance."""
    expected, deviation = chances.sum(), np.sqrt((chances * (1 - chances)).sum())
    return hits - expected >= max((len(chances) - expected) / 2, 4 * deviation, 3)


def _runs_of_frames(*all_distances: np.ndarray) -> np.ndarray | None:
    """Returns the groups of a video's frames, where files resemble the next far beyond chance."""
    count = len(all_distances[0])
    near = max(2, count // 20)  # how many of a photo's neighbours count as resembling it
    resembles = []
    for distances in all_distances:
        limits = np.partition(distances, near + 1, axis=1)[:, near + 1]
        resembles.append(np.diagonal(distances, 1) < np.maximum(limits[:-1], limits[1:]))
    chances = np.full(count - 1, 1.5 * near / (count - 1))
    evident = [each for each in resembles if _is_beyond_chance(each.sum(), chances)]
    if not evident:
        return None
    runs = np.concatenate([[0], np.cumsum(~np.any(evident, axis=0))])
    return runs if _largest_share(runs) < _WHOLE_CLASS else np.arange(count) * _SEGMENTS // count


def _clusters(
    distances: np.ndarray, cut: float, takes_part: np.ndarray, largest: float
) -> np.ndarray:
    """Returns each photo's cluster by average linkage. A photo in no burst has one to itself.

    Where shapes merely vary, as those of digits do, a photo's nearest neighbours are all about
    equally near. In a burst, the nearest stands out.
    """
    from scipy.cluster import hierarchy  # slow to import
    from scipy.spatial import distance

    groups, members = np.arange(len(distances)), np.flatnonzero(takes_part)
    if len(members) < 2:
        return groups
    usual = np.quantile(distances[:: len(distances) // 256 + 1], 0.75)
    pairs = distance.squareform(distances[np.ix_(members, members)], checks=False)
    tree = hierarchy.linkage(pairs, "average")
    clusters = hierarchy.fcluster(tree, min(cut, _SHARE_OF_USUAL * usual), "distance")
    rank = min(_OTHER_NEIGHBOUR, 2 * len(distances) // 3)
    nearest, other = np.partition(distances[members], (1, rank), axis=1)[:, (1, rank)].T
    stands_out = nearest < _STANDS_OUT * other
    sizes = np.bincount(clusters)
    is_burst = (3 * np.bincount(clusters, stands_out) >= sizes) & (sizes <= largest)
    is_kept = is_burst[clusters]
    groups[members[is_kept]] = len(groups) + clusters[is_kept]
    return groups


def _nearest(distances: np.ndarray) -> np.ndarray:
    """Returns each photo's nearest other. Ties go by a fixed shuffle, so that order is no hint."""
    order = np.random.RandomState(0).permutation(len(distances))
    shuffled = distances[:, order]
    shuffled[order, np.arange(len(order))] = np.inf
    return order[shuffled.argmin(axis=1)]


def _links(groups: np.ndarray, evidence: int) -> np.ndarray:
    """Links each photo to the first of its group."""
    _, first, numbers = np.unique(groups, return_index=True, return_inverse=True)
    others = np.flatnonzero(first[numbers] != np.arange(len(groups)))
    links = np.zeros(len(others), _LINK)
    links["pair"], links["evidence"] = np.stack([first[numbers[others]], others], axis=1), evidence
    return links


def _largest_share(groups: np.ndarray) -> float:
    return np.bincount(groups).max() / len(groups)
