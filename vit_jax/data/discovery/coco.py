"""Lists the photos of COCO's JSON files, whose polygons and run lengths become masks."""

import collections
import contextlib
import functools
import json
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.data import formats
from vit_jax.data.discovery import mask_scans, masked, masks, names
from vit_jax.data.discovery.listing import Entry, Folder, LeftOut, Listing, Refusal
from vit_jax.data.discovery.locating import Locator
from vit_jax.data.discovery.rows import read_text
from vit_jax.data.labels import MASKS
from vit_jax.data.source import VOID, Mask, checksum
from vit_jax.system.errors import import_extra

Json = dict[str, Any]
Shapes = Sequence[tuple[int, Any]]  # each object's class number and COCO `segmentation`


def files_among(paths: Iterable[Path]) -> dict[Path, Json]:
    """Returns the content of the files that are in COCO's format, and that outline objects."""
    found = {}
    for path in paths:
        with contextlib.suppress(ValueError, TypeError, KeyError, AttributeError):
            content = json.loads(read_text(path)) if path.suffix.lower() == ".json" else {}
            if content["images"] and content["categories"] and "keypoints" not in path.name:
                found[path] = content
    outlined = {path: content for path, content in found.items() if _objects(content)}
    if found and not outlined:
        raise Refusal(f"{min(found)} has boxes but no outlines. Export it with polygons or masks.")
    return outlined


def _objects(content: Json) -> list[Json]:
    return [x for x in content.get("annotations") or [] if x.get("segmentation")]


def listing_of(contents: dict[Path, Json], tree: Folder) -> Listing:
    """Lists the photos. Class 0 is the background, and the categories that are used follow."""
    with _explained(min(contents)):
        used = [title for content in contents.values() for title in _categories(content).values()]
    titles = tuple(dict.fromkeys(["background", *used]))
    if len(titles) > VOID:
        raise Refusal(f"{min(contents)} has more categories than the limit of 254. Merge some.")
    note = f"The masks are drawn from {names.some(path.name for path in contents)}."
    listing = Listing([], [note], value_names=titles, label_format=MASKS)
    for path, content in contents.items():
        below = path.relative_to(tree.path)
        split = next(filter(None, map(names.split_in, [path.stem, *below.parts[:-1]])), None)
        with _explained(path):
            for found in _entries(path, content, Locator(path.parent, tree), split, titles):
                (listing.entries if isinstance(found, Entry) else listing.left_out).append(found)  # type: ignore[arg-type]
    return listing


@contextlib.contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise Refusal(f"{path} is not in COCO's format ({error!r}). Export it again.") from None


def _categories(content: Json) -> dict[Any, str]:
    used = {x["category_id"] for x in _objects(content)}
    listed = sorted(content["categories"], key=lambda x: x["id"])
    return {x["id"]: names.class_name(str(x["name"])) for x in listed if x["id"] in used}


def _entries(
    path: Path, content: Json, locator: Locator, split: str | None, titles: tuple[str, ...]
) -> Iterator[Entry | LeftOut]:
    numbers = {key: titles.index(title) for key, title in _categories(content).items()}
    objects = collections.defaultdict(list)
    for found in _objects(content):
        objects[found["image_id"]].append((numbers[found["category_id"]], found["segmentation"]))
    cells = [image["file_name"] for image in content["images"]]
    photos = locator.locate(cells, [split] * len(cells), [()] * len(cells))
    for image, cell, photo in zip(content["images"], cells, photos, strict=True):
        shape, shapes = (int(image["height"]), int(image["width"])), objects[image["id"]]
        if not photo:
            yield LeftOut(cell, f"{path.name} names it, but it is missing")
            continue
        if isinstance(turn := mask_scans.turn_or_fault(photo, path.name, shape), LeftOut):
            yield turn
            continue
        read = functools.partial(drawn, shapes, shape, turn)
        classes = read()
        counts = tuple(np.bincount(classes.ravel(), minlength=len(titles)).tolist())
        mask = Mask(str(path), checksum(classes), counts, classes.shape[:2], read)
        yield Entry(photo, masked.classes_in(mask, titles), split, None, mask)


def drawn(shapes: Shapes, shape: tuple[int, int], turn: int) -> np.ndarray:
    """Returns the mask of some objects. Where they overlap, the smaller one lies on top."""
    coding, encoded = import_extra("pycocotools.mask", "coco"), []
    for number, outline in shapes:
        if isinstance(outline, dict):
            if tuple(outline["size"]) != shape or np.prod(shape) > formats.MAX_PIXELS:
                raise ValueError("a mask has another size than its image")
            is_plain = isinstance(outline["counts"], list)
            encoded.append((number, coding.frPyObjects(outline, *shape) if is_plain else outline))
        elif polygons := [polygon for polygon in outline if len(polygon) >= 6]:
            encoded.append((number, coding.merge(coding.frPyObjects(polygons, *shape))))
    classes = np.zeros(shape, np.uint8)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "__array__ implementation", DeprecationWarning)
        for number, runs in sorted(encoded, key=lambda pair: -int(coding.area(pair[1]))):
            classes[coding.decode(runs) > 0] = number
    return masks.turned(classes, turn)
