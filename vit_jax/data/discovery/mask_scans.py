"""Checks each mask against its photo, and counts its values. The findings are cached."""

import collections
import functools
import json
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from vit_jax.data import cache, decoding, formats
from vit_jax.data.discovery import masks
from vit_jax.data.discovery.class_tables import COLOUR, Listed
from vit_jax.data.discovery.listing import LeftOut, Refusal
from vit_jax.data.discovery.masks import Legend
from vit_jax.data.preprocessing import decoding_threads
from vit_jax.data.source import Mask, checksum


class Pair(NamedTuple):
    photo: str
    mask: str | None
    split: str | None = None
    group: str | None = None


class _Scan(NamedTuple):
    histogram: dict[int, int]
    digest: str
    size: tuple[int, int]
    turn: int


def read_masks(
    pairs: Sequence[Pair], table: Sequence[Listed], origin: str
) -> tuple[Legend, dict[Pair, Mask], list[LeftOut]]:
    """Checks each pair's mask. Returns their legend, the usable masks, and what is left out."""
    by_colour = any(row.colour for row in table) and _has_colours(pairs, table)
    scans = _scans(pairs, by_colour)
    left_out = [scan for scan in scans.values() if isinstance(scan, LeftOut)]
    usable = {pair: scan for pair, scan in scans.items() if isinstance(scan, _Scan)}
    if not usable:
        raise Refusal(f"No mask is usable. For example, {left_out[0].path}: {left_out[0].reason}.")
    total = collections.Counter[int]()
    for scan in usable.values():
        total.update(scan.histogram)
    legend = masks.legend_for(total, table, origin)
    made = {
        pair: Mask(
            pair.mask or "",
            checksum(f"{scan.digest} {legend.counts(scan.histogram)}".encode()),
            legend.counts(scan.histogram),
            scan.size,
            functools.partial(_classes, pair.mask or "", by_colour, legend, scan.turn),
        )
        for pair, scan in usable.items()
    }
    return legend, made, left_out


def _has_colours(pairs: Sequence[Pair], table: Sequence[Listed]) -> bool:
    """Whether the masks are drawn in the table's colours, and do not hold its numbers."""
    colours = {row.colour for row in table} - {COLOUR}
    scans = (_scan(pair, by_colour=True) for pair in pairs[:: len(pairs) // 20 + 1])
    seen = {value for scan in scans if isinstance(scan, _Scan) for value in scan.histogram}
    is_rgb = any(x > COLOUR and x != COLOUR | 0x010101 * (x & 0xFF) for x in seen)
    return bool(seen & colours) and (is_rgb or seen <= colours | {COLOUR})


def _scans(pairs: Sequence[Pair], by_colour: bool) -> dict[Pair, _Scan | LeftOut]:
    """Scans the pairs of which a file has changed since the last time, or was at fault then."""
    dataset, how = pairs[0].mask if pairs else None, b"%d" % by_colour
    stored = cache.load(dataset, "masks", np.dtype(np.uint8), how)
    known = {} if stored is None else json.loads(stored.tobytes())
    stamps = {pair: (cache.stamp(pair.photo), cache.stamp(pair.mask or "")) for pair in pairs}

    def scan(pair: Pair) -> _Scan | LeftOut:
        if not (all(stamps[pair]) and (row := known.get(" ".join(stamps[pair])))):
            return _scan(pair, by_colour)
        histogram, digest, size, turn = row
        return _Scan({int(value): n for value, n in histogram.items()}, digest, tuple(size), turn)

    scans = dict(zip(pairs, decoding_threads().map(scan, pairs), strict=True))
    rows = {" ".join(stamps[pair]): x for pair, x in scans.items() if isinstance(x, _Scan)}
    if rows.keys() != known.keys():
        cache.save(dataset, "masks", np.frombuffer(json.dumps(rows).encode(), np.uint8), how)
    return scans


def _scan(pair: Pair, by_colour: bool) -> _Scan | LeftOut:
    try:
        values, own = masks.read_values(pair.mask or "", by_colour)
    except decoding.Unreadable as error:
        return LeftOut(pair.mask or "", error.reason, is_unreadable=True)
    turn = turn_or_fault(pair.photo, pair.mask or "", values.shape, own)
    if isinstance(turn, LeftOut):
        return turn
    found, counts = np.unique(values, return_counts=True)
    histogram = dict(zip(found.tolist(), counts.tolist(), strict=True))
    return _Scan(histogram, checksum(values), masks.turned_shape(values.shape, turn), turn)


def turn_or_fault(photo: str, mask: str, shape: tuple[int, ...], own: int = 1) -> int | LeftOut:
    """Returns the orientation that lays a mask on its photo, or the reason why none does."""
    try:
        with decoding.any_error_as_unreadable(photo), decoding.opened(photo) as file:
            raster = formats.read(file, at_least=1)
    except decoding.Unreadable as error:
        return LeftOut(photo, error.reason, is_unreadable=True)
    if (turn := masks.turn_for(shape, own, raster)) is None:
        sizes = "{}x{}, and the photo {}x{}".format(*shape[::-1], *raster.size)
        return LeftOut(f"{photo} ({mask} is {sizes})", "its mask has another shape")
    return turn


def _classes(path: str, by_colour: bool, legend: Legend, turn: int) -> np.ndarray:
    return masks.turned(legend.apply(masks.read_values(path, by_colour)[0]), turn)
