"""Lists good photos, and any defects to test on: a flat folder, class folders, or MVTec AD's."""

import dataclasses
import fnmatch
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from vit_jax.data.discovery import mask_scans, masked, names
from vit_jax.data.discovery.listing import Entry, Folder, Listing, Refusal
from vit_jax.data.labels import DEFECTS, GOOD

_MASK_FOLDER = re.compile(r"ground[ _-]?truths?|gt|masks?")  # and not a defect like `torn_label`
_GOOD_NAME = re.compile(
    r"good|ok|okay|normal|nominal|pass(ed)?|intact|(defect|fault|mt)free|non?(defect|fault)\w*"
)


def good_among(classes: Iterable[str], patterns: Sequence[str] | None) -> set[str]:
    """Returns the classes that the patterns match, or without any, those named as good ones are."""
    if patterns:
        matches = (x for x in classes for y in patterns if fnmatch.fnmatch(x.lower(), y.lower()))
        return set(matches)
    words = {x: [word for word in names.words(x) if not names.is_container(word)] for x in classes}
    return {name for name, found in words.items() if _GOOD_NAME.fullmatch("".join(found))}


def in_folder(tree: Folder) -> Listing:
    """Lists the photos by their class folders, which may be missing, and with any masks."""
    pairs = masked.pairs_in(tree, _MASK_FOLDER)
    with_mask = [pair for pair in pairs if pair.mask and pair.split != "train"]
    _, made, left_out = mask_scans.read_masks(with_mask, [], "") if with_mask else (None, {}, [])
    entries = []
    for pair in pairs:
        folders = Path(pair.photo).relative_to(tree.path).parts[:-1]
        kinds = [x for x in folders if not names.plain_split(x) and not names.is_container(x)]
        kind = next(iter(good_among(kinds, None)), kinds[0] if kinds else "")
        entries.append(
            Entry(pair.photo, (names.class_name(kind),), pair.split, None, made.get(pair))
        )
    faults = [x._replace(reason=f"of the score for pixels only: {x.reason}") for x in left_out]
    return Listing(entries, left_out=faults)


def with_good_class(listing: Listing, patterns: Sequence[str] | None, origin: Path) -> Listing:
    """Gives the good photos the class `good`. Every other class is a kind of defect."""
    classes = {entry.label for entry in listing.entries}
    good = good_among(classes, patterns) | good_among(classes, None)
    training = {entry.label for entry in listing.entries if entry.split in (None, "train")}
    if training == {""}:  # a flat folder of good photos needs no name
        good.add("")
    if not listing.entries:
        raise Refusal(f"There are no images in {origin}. Give a folder of good photos.")
    if not good:
        raise Refusal(
            f"Which photos of {origin} are the good ones? It has "
            f"{names.some(names.natural_order(x or 'loose photos' for x in classes))}. Name them "
            "with --config.anomaly.good=NAME, or give --config.anomaly.good='*' if all are good."
        )
    loose = [x for x in listing.entries if not x.label and (x.split or "train") != "train"]
    if (loose and not patterns) or "" in classes - good:
        raise Refusal(
            f"{(loose or [x for x in listing.entries if not x.label])[0].path} lies in no class "
            "folder, so it may be good or faulty. Move it into `good` or a defect's folder."
        )
    entries = [
        x._replace(labels=(GOOD,), mask=None) if x.label in good else x for x in listing.entries
    ]
    kinds = names.natural_order(classes - good - {GOOD})
    note = "Only the good photos are trained on. The others are defects to test with."
    note = note if kinds else "Every photo is taken to be good."
    return dataclasses.replace(
        listing,
        entries=entries,
        notes=[*listing.notes, note],
        value_names=(GOOD, *kinds),
        label_format=DEFECTS,
    )
