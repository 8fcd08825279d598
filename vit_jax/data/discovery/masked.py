"""Finds each photo's mask, in a folder or in a table, and lists the two together."""

import collections
import itertools
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from vit_jax.config.schema import Config
from vit_jax.data.discovery import class_tables, names
from vit_jax.data.discovery.listing import Entry, Folder, LeftOut, Listing, Refusal
from vit_jax.data.discovery.locating import Locator
from vit_jax.data.discovery.mask_scans import Pair, read_masks
from vit_jax.data.discovery.rows import read_sheet
from vit_jax.data.labels import MASKS
from vit_jax.data.source import Mask

_MASK = (
    "masks?|labels?|labelids|annots?|annotations?|ann|gt|gtfine|ground_?truths?|trimaps?"
    "|seg|segs|segmentations?(?:class)?"
)
_MASK_FOLDER = re.compile(rf"(.*[\W_]|train|val|test)?({_MASK})([\W_].*)?")
_MASK_MARK = re.compile(rf"([\W_]+|^)({_MASK})$|^({_MASK})[\W_]+")
_PHOTO_MARK = re.compile(r"([\W_]+|^)(image|img|photo|sat|leftimg8bit)$|^(image|img|photo)[\W_]+")
_OTHER_MASKS = re.compile(r"segmentationobject|instance|_color$")  # of objects, or only to look at
_CLASS_TABLE = re.compile(
    r"_?(class(es)?|labels?)[\W_]?(names?|dict|colou?rs?|map|list)?|palette|colou?r[\W_]?map"
)
_GROUP_HEADING = re.compile(r"(group|patient|subject|video|scene)[ _]?(id)?", re.IGNORECASE)


def pairs_in(tree: Folder, folders: re.Pattern = _MASK_FOLDER) -> list[Pair]:
    """Returns every photo below a folder, with its mask if it has one.

    A mask lies in a folder such as `masks` or `trainannot`, or has a mark such as `_mask` in its
    name. Of several masks with a photo's name, the one whose folders are most like the photo's
    is taken, and a mask goes to only one photo.

    Args:
      folders: matches the names of the folders that hold masks.
    """
    inside = {path: Path(path).relative_to(tree.path) for path in tree.all_images()}
    inside = {k: x for k, x in inside.items() if not _OTHER_MASKS.search(_folded(x))}
    candidates = [path for path, below in inside.items() if _is_mask(below, folders)]
    photos = sorted(inside.keys() - set(candidates))
    if not candidates:  # those that `predict` wrote serve where the user has none
        drawn = (Path(x) for folder in tree.descend() for x in folder.left_out)
        ours = {str(x): x.relative_to(tree.path) for x in drawn if x.suffix == ".png"}
        inside, candidates = inside | ours, [path for path, x in ours.items() if _is_mask(x)]
    by_name = collections.defaultdict(list)
    for mask in candidates:
        by_name[_key(inside[mask].stem)].append(mask)
    offers = [
        (_likeness(inside[photo], inside[mask]), photo, mask)
        for photo in photos
        for mask in by_name[_key(inside[photo].stem)] or by_name[_key(inside[photo].name)]
        if _split(inside[mask]) in (None, _split(inside[photo])) or not _split(inside[photo])
    ]
    chosen = _best_offers(offers)
    return [Pair(photo, chosen.get(photo), _split(inside[photo])) for photo in photos]


def _best_offers(offers: list[tuple[int, str, str]]) -> dict[str, str]:
    """Returns the mask of each photo, from triples of a likeness, a photo and a mask."""
    chosen: dict[str, str] = {}
    taken: dict[str, tuple[int, str, str]] = {}  # the winning offer of each photo and mask
    for offer in sorted(offers, reverse=True):
        likeness, photo, mask = offer
        rival = taken.get(photo) or taken.get(mask)
        if rival and rival[0] == likeness:
            raise Refusal(
                f"{photo} and {mask} fit together as well as {rival[1]} and {rival[2]} do. Move "
                "the files that are not meant, or give a table with the columns path and mask."
            )
        if not rival:
            chosen[photo], taken[photo], taken[mask] = mask, offer, offer
    return chosen


def _folded(below: Path) -> str:
    return below.with_suffix("").as_posix().casefold()


def _is_mask(below: Path, pattern: re.Pattern = _MASK_FOLDER) -> bool:
    *folders, stem = _folded(below).split("/")
    if _MASK_MARK.search(stem):
        return True
    is_in_masks = [bool(pattern.fullmatch(name)) for name in folders]
    is_in_photos = [names.is_container(name) for name in folders]  # as in `seg_data/images`
    pairs = zip(reversed(is_in_masks), reversed(is_in_photos), strict=True)
    return next((in_masks for in_masks, in_photos in pairs if in_masks or in_photos), False)


def _key(stem: str) -> str:
    key = names.class_name(stem).casefold()
    while (shorter := _PHOTO_MARK.sub("", _MASK_MARK.sub("", key))) != key:
        key = shorter
    return key


def _split(below: Path) -> str | None:
    folders = (re.sub("annot", " ", name, flags=re.IGNORECASE) for name in below.parts[:-1])
    return next(filter(None, map(names.split_in, folders)), None)


def _likeness(photo: Path, mask: Path) -> int:
    shared = set(_folded(photo).split("/")) & set(_folded(mask).split("/"))
    return 2 * len(shared) + (_split(photo) == _split(mask))


def pairs_of_table(path: Path, config: Config) -> list[Pair]:
    """Returns the rows of a table that has a column of photos and a column of masks."""
    locator = Locator(path.parent, searches=False)
    sheet = read_sheet(path, locator)
    has_files = [any(map(names.is_image_name, row.cells)) for row in sheet.rows]
    rows = [row for row, has in zip(sheet.rows, has_files, strict=True) if has]
    above = sheet.rows[: has_files.index(True)] if rows else []
    headings = [x.casefold() for x in sheet.headings or (above[-1].cells if above else [])]

    def column(named: object, found: Iterable[int]) -> int | None:
        if not named:
            return next(iter(found), None)
        if str(named).casefold() in headings:
            return headings.index(str(named).casefold())
        if str(named).isdecimal():
            return int(str(named)) - 1
        raise Refusal(f"{path} has no column {named!r}. It has {names.some(headings, 20)}.")

    width = max((len(row.cells) for row in rows), default=0)
    of_files = [n for n in range(width) if any(names.is_image_name(x.cell(n)) for x in rows)]
    of_files.sort(key=lambda n: sum(_is_mask(Path(x.cell(n) or "-")) for x in rows[:50]))
    of_files.sort(key=lambda n: n < len(headings) and bool(_MASK_FOLDER.fullmatch(headings[n])))
    photos = column(config.path_column, of_files)
    others = [n for n in reversed(of_files) if n != photos]
    mask = column(config.label_columns and config.label_columns[0], others)
    if photos is None or mask is None:
        raise Refusal(f"{path} needs a column of photos and a column of masks, each with paths.")
    of_splits = (n for n in range(width) if all(names.plain_split(x.cell(n)) for x in rows))
    named_so = (n for n, heading in enumerate(headings) if heading in ("split", "set", "subset"))
    split = column(config.split_column, itertools.chain(of_splits, named_so))
    for row in rows if split is not None else ():
        if (cell := row.cell(split or 0)) and not names.split_in(cell):
            raise Refusal(
                f"{path}, line {row.line}: {cell!r} is no split. Write train, val or test."
            )
    of_groups = (n for n, heading in enumerate(headings) if _GROUP_HEADING.fullmatch(heading))
    group = column(config.group_column, of_groups)
    return [
        Pair(
            locator.exact(row.cell(photos)) or str(path.parent / row.cell(photos)),
            locator.exact(row.cell(mask)),
            _split(Path(row.cell(photos))) if split is None else names.split_in(row.cell(split)),
            None if group is None else row.cell(group) or None,
        )
        for row in rows
    ]


def listing_of(pairs: Sequence[Pair], origin: Path) -> Listing:
    """Lists the photos that have a usable mask, and names the others."""
    found = [pair for pair in pairs if pair.mask]
    if not found:
        raise Refusal(
            f"{origin} has no photo with a mask. Put the masks in a folder `masks` beside the "
            "photos, under the photos' names, or give COCO's JSON or a table of photos and masks."
        )
    folders = list(Path(found[0].mask or "").parents)[:3]
    path = _class_table([origin if origin.is_dir() else origin.parent], folders)
    table = class_tables.read(path) if path else []
    legend, made, left_out = read_masks(found, table, str(path))
    entries = [
        Entry(x.photo, classes_in(made[x], legend.names), x.split, x.group, made[x]) for x in made
    ]
    left_out += [LeftOut(pair.photo, "its mask is missing") for pair in pairs if not pair.mask]
    return Listing(entries, [legend.note], left_out, legend.names, label_format=MASKS)


def classes_in(mask: Mask, titles: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for name, count in zip(titles, mask.counts, strict=True) if count)


def _class_table(roots: list[Path], around_masks: list[Path]) -> Path | None:
    """Returns the table of classes that lies nearest to the masks, if there is one."""
    is_inside = around_masks[0].is_relative_to(roots[0])
    folders = [x for x in around_masks if not is_inside or x.is_relative_to(roots[0])]
    for folder in [*folders, *roots]:
        for path in sorted(folder.iterdir()):
            is_text = path.suffix.lower() in (".txt", ".csv", ".tsv", ".names")
            is_named = is_text and _CLASS_TABLE.fullmatch(path.stem.casefold())
            if is_named and not re.search(rb"(?i)\.(png|jpe?g|tiff?)\b", path.read_bytes()):
                return path
    return None
