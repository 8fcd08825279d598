"""Finds a folder's shards, and their splits, by their names."""

import collections
import logging
import re
from collections.abc import Iterable
from pathlib import Path, PurePath

from vit_jax.data.own import names
from vit_jax.data.own.listing import Refusal
from vit_jax.data.own.tree import visible

_NAME = re.compile(
    r"(?P<stem>.+?)\.(?P<suffix>parquet|tar|tar\.gz|tgz|array_?record)(?P<tail>-\d+-of-\d+)?",
    re.IGNORECASE,
)
_KINDS = {"p": "Parquet", "t": "WebDataset", "a": "ArrayRecord"}  # by the suffix's first letter
_NUMBERED = re.compile(r"(?P<before>.*?)(?P<number>\d+)(?:-of-(?P<count>\d+))?(?:-[0-9a-f]{16})?")
_MOST_PREVIEWS = 9  # pictures beside shards; a folder with more is one of photos
_DEPTH = 3

log = logging.getLogger(__name__)


def kind_of(path: PurePath) -> str | None:
    match = _NAME.fullmatch(path.name)
    return _KINDS[match["suffix"][0].lower()] if match else None


def looks_like_shard(path: PurePath) -> bool:
    """A stray `backup.tar` does not."""
    return bool(kind_of(path) and (_NUMBERED.fullmatch(_stem(path)) or _named_split(path)))


def find(root: Path) -> list[Path]:
    """Nothing, for a table or a folder of photos."""
    if not root.is_dir():
        return [root] if kind_of(root) else []
    found, pictures, level = [], 0, [root]
    for _ in range(_DEPTH + 1):
        below = []
        for folder in level:
            try:
                items = visible(folder)
            except OSError:  # the reader of photos reports it
                continue
            pictures += sum(names.is_image_name(item.name) for item in items)
            if pictures > _MOST_PREVIEWS:
                return []
            paths = [Path(item.path) for item in items]
            found += [path for path in paths if kind_of(path) and not path.is_dir()]
            below += [path for path in paths if path.is_dir()]
        level = below
    shards = [path for path in found if looks_like_shard(path.relative_to(root))]
    return shards or ([] if pictures else found)


def by_split(origin: str, paths: Iterable[PurePath]) -> dict[str, list[PurePath]]:
    """`paths` start at the dataset's folder. Refuses a mixture, and a series that lacks a shard."""
    ordered = [PurePath(name) for name in names.natural_order(map(str, paths))]
    if len(kinds := {str(kind_of(path)) for path in ordered}) > 1:
        raise Refusal(
            f"{origin} holds both {' and '.join(sorted(kinds))} shards. Give each a folder."
        )
    series = collections.defaultdict(list)
    for path in ordered:
        match = _NUMBERED.fullmatch(_stem(path))
        series[path.parent, match["before"] if match else _stem(path)].append(path)
    has_splits = any(map(_named_split, ordered))
    splits: dict[str, list[PurePath]] = {}
    for (folder, prefix), members in series.items():
        _require_whole(origin, members)
        other = "_".join(names.words(prefix) or names.words(folder.name)) if has_splits else ""
        split = _named_split(members[0]) or other or "train"
        if split in splits and (first := splits[split][0]).parent != folder:
            raise Refusal(
                f"{origin} has a {split} split in {first.parent}/ and another in {folder}/. "
                "Give the folder of the one that you want."
            )
        splits[split] = splits.get(split, []) + members
    return splits


def _stem(path: PurePath) -> str:
    match = _NAME.fullmatch(path.name)
    assert match
    return match["stem"] + (match["tail"] or "")


def _named_split(path: PurePath) -> str | None:
    """The file's name tells, or else its folders' do."""
    places = (_stem(path), *reversed(path.parent.parts))
    return next(filter(None, map(names.split_in, places)), None)


def _require_whole(origin: str, series: list[PurePath]) -> None:
    matches = [match for path in series if (match := _NUMBERED.fullmatch(_stem(path)))]
    numbers, counts = {int(m["number"]) for m in matches}, {m["count"] for m in matches}
    if len(counts) > 1:
        raise Refusal(
            f"{origin} mixes two series of shards, as their names after `-of-` show: "
            f"{names.some(series)}. Remove the older one."
        )
    if not numbers or max(numbers) > 10**6:  # a date, say
        return
    count = int(counts.pop() or 0)
    first = int(max(numbers) == count) if count else min(numbers)  # some count from 1
    wanted = range(first, first + count) if count else range(first, max(numbers))
    missing = [number for number in wanted if number not in numbers]
    if missing:
        digits = matches[0]["number"]
        start, _, end = str(series[0]).partition(matches[0]["before"] + digits)
        lacking = names.some(
            f"{start}{matches[0]['before']}{number:0{len(digits)}}{end}" for number in missing
        )
        if count:
            raise Refusal(f"{origin} lacks {lacking}. Download what is missing, and try again.")
        log.warning(Refusal(f"{origin} seems to lack {lacking}."))
