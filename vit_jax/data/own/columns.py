"""Decides which of a table's columns give the labels, the split and the group, and reads them."""

import dataclasses
import functools
import re
from collections.abc import Set

from vit_jax.config.schema import Config
from vit_jax.data.own import names
from vit_jax.data.own.grid import LABEL_HEADING, Grid
from vit_jax.data.own.listing import Refusal
from vit_jax.data.own.rows import LIST_MARK, Row

_SPLIT_HEADING = re.compile(r"(data|dataset)?(split|set|subset|partition|usage|phase)(name|type)?")
_ROW_NUMBER = re.compile(r"(unnamed\d+|index|idx|id|row|no|nr)?")
_GROUP_HEADING = re.compile(r"(group|patient|subject|lesion|session|burst|video|case)(id)?")
_YES, _NO = ("1", "true", "yes", "y", "t", "x"), ("0", "false", "no", "n", "f", "")
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "nan", "NaN", "<NA>", "null", "NULL")


class UnclearLabels(Refusal):
    """The table lists images, but no column is known to hold their labels."""


@dataclasses.dataclass(frozen=True)
class Columns:
    grid: Grid
    path: int
    labels: list[int]  # several for columns of 0 and 1, which are headed by their classes
    splits: list[int]  # several for columns such as `is_valid` and `is_test`
    group: int | None
    is_named: bool  # whether the config names the labels' columns

    @property
    def has_label_heading(self) -> bool:
        return len(self.labels) > 1 or bool(LABEL_HEADING.fullmatch(self.grid.key(self.labels[0])))

    def labels_of(self, row: Row) -> tuple[str, ...]:
        if len(self.labels) > 1:
            return tuple(self.grid.title(n) for n in self.labels if _truth(row.cell(n)) in _YES)
        cell = row.cell(self.labels[0])
        tags = [] if cell in _MISSING else cell.split(self._tag_separator)
        labels = (" ".join(tag.split()) for tag in tags if tag.strip())
        return tuple(map(names.whole_number, labels) if self._are_whole_floats else labels)

    def split_of(self, row: Row) -> str | None:
        if self._marked_splits:
            marked = [s for n, s in self._marked_splits.items() if _truth(row.cell(n)) in _YES]
            unmarked = (s for s in ("train", "test") if s not in self._marked_splits.values())
            return marked[0] if marked else next(unmarked, "validation")
        if not self.splits:
            return None
        if split := _split_in(cell := row.cell(self.splits[0])):
            return split
        raise Refusal(
            f"{self.grid.origin}, line {row.line:,}: the split {cell!r} is not train, val or test. "
            f"Write one of those, or rename the column {self.grid.title(self.splits[0])}."
        )

    def group_of(self, row: Row) -> str | None:
        cell = "" if self.group is None else row.cell(self.group)
        return None if cell in _MISSING else names.whole_number(cell).casefold()

    def described(self) -> str:
        groups = [] if self.group is None else [self.group]
        roles = {
            "files": [self.path],
            "labels": self.labels,
            "splits": self.splits,
            "groups": groups,
        }
        text = "; ".join(
            f"{role} from {'column' if len(found) == 1 else 'columns'} "
            + names.some(map(self.grid.title, found))
            for role, found in roles.items()
            if found
        )
        unused = _others(self.grid, [n for found in roles.values() for n in found])
        text += f"; not used: {names.some(map(self.grid.title, unused), 12)}" if unused else ""
        if not groups and (
            like := [n for n in unused if _GROUP_HEADING.fullmatch(self.grid.key(n))]
        ):
            text += f" (--config.group_column={self.grid.title(like[0])} keeps each in one split)"
        return text

    @functools.cached_property
    def _marked_splits(self) -> dict[int, str]:
        return {n: split for n in self.splits if (split := _marked_split(self.grid, n))}

    @functools.cached_property
    def _are_whole_floats(self) -> bool:
        values = set(self.grid.values(self.labels[0])).difference(_MISSING)
        return all(names.whole_number(value) != value for value in values)

    @functools.cached_property
    def _tag_separator(self) -> str:
        """`cat|dog` is two labels if each also stands alone. A space needs a plural heading too."""
        values = set(self.grid.values(self.labels[0]))
        is_plural = self.grid.key(self.labels[0]) in ("labels", "tags", "classes")
        for mark in "|;, " if is_plural else "|;,":
            lists = (
                [tag.strip() for tag in value.split(mark)] for value in values if mark in value
            )
            if any(values.issuperset(tags) for tags in lists):
                return mark
        return LIST_MARK


def find_columns(grid: Grid, path: int, config: Config, classes: Set[str]) -> Columns:
    """`classes` has the names of any class folders, which give a column of labels away."""
    group = grid.find(config.group_column, "group_column") if config.group_column else None
    labels = [grid.find(name, "label_columns") for name in config.label_columns or ()]
    taken = [path, *labels, *([] if group is None else [group])]
    if config.split_column:
        splits = [grid.find(config.split_column, "split_column")]
    else:
        splits = _split_columns(grid, _others(grid, taken))
    if clash := {path, *splits} & set(labels):
        raise Refusal(
            f"config.label_columns: column {grid.title(clash.pop())} of {grid.origin} holds the "
            "files or the splits. Choose another."
        )
    labels = list(dict.fromkeys(labels)) or _label_columns(
        grid, _others(grid, taken + splits), classes
    )
    if len(labels) > 1 and not all(_is_binary(grid, n) for n in labels):
        raise Refusal(
            f"config.label_columns: several columns of {grid.origin} work together only if each "
            "holds just 0 and 1. Choose one column."
        )
    _require_classes(grid, labels[0])
    return Columns(grid, path, labels, splits, group, bool(config.label_columns))


def _split_columns(grid: Grid, free: list[int]) -> list[int]:
    free = [n for n in free if not LABEL_HEADING.fullmatch(grid.key(n))]
    found = [n for n in free if grid.key(n) == "split"] or [
        n for n in free if _holds_splits(grid, n)
    ]
    if len(found) > 1:
        raise Refusal(
            f"{grid.origin} has several columns that could give the split: "
            f"{names.some(map(grid.title, found))}. Choose one with --config.split_column."
        )
    marked = [n for n in free if _marked_split(grid, n)]
    classes = [n for n in free if n not in marked and _is_binary(grid, n)]
    if classes and _is_one_hot(grid, classes + marked):
        return found  # `train` is a class here, beside `bus` and `car`
    return found or marked


def _holds_splits(grid: Grid, column: int) -> bool:
    values = set(grid.values(column))
    if _SPLIT_HEADING.fullmatch(grid.key(column)):
        is_coded = grid.key(column) == "partition" or values <= set("0123")
        return is_coded or any(map(_split_in, values))
    return len(values) <= 6 and all(map(names.plain_split, values)) and len(values) > 1


def _marked_split(grid: Grid, column: int) -> str | None:
    """The split of the rows that say yes, in a column such as `is_valid`."""
    split = names.plain_split(re.sub(r"^(is|in|for)", "", grid.key(column)))
    split = split or names.plain_split(grid.heading(column))
    return split if split and _is_binary(grid, column) else None


def _label_columns(grid: Grid, free: list[int], classes: Set[str]) -> list[int]:
    if len(known := [n for n in free if set(grid.values(n)) <= classes]) == 1:
        return known
    headed = [n for n in free if LABEL_HEADING.fullmatch(grid.key(n))]
    if len(headed) > 1 and _are_synonyms(grid, headed):
        return [min(headed, key=lambda n: grid.rows[0].cell(n).isdecimal())]  # names over numbers
    exact = [n for n in headed if grid.key(n) == "label"] or headed
    if len(exact) == 1 and not (len(free) > 2 and _is_one_hot(grid, free)):
        return exact
    if len(free) > 1:
        free = [n for n in free if not _numbers_rows(grid, n)] or free
    if len(free) == 1:
        return free
    if grid.headings and free and all(_is_binary(grid, n) for n in free):
        return free
    choices = names.some((_with_examples(grid, n) for n in free), 12)
    advice = (
        f"Choose with --config.label_columns from: {choices}" if free else "Add one, headed label"
    )
    raise UnclearLabels(f"{grid.origin}: cannot tell which column holds the labels. {advice}.")


def _require_classes(grid: Grid, column: int) -> None:
    values = set(map(names.whole_number, grid.values(column)))
    fractions = [value for value in values if re.fullmatch(r"-?\d*[.,]\d+", value)]
    if len(fractions) > max(10, len(grid.rows) / 2):
        raise UnclearLabels(
            f"{grid.origin}: column {grid.title(column)} holds measurements such as "
            f"{min(fractions)}, not classes. Choose another with --config.label_columns."
        )


def _others(grid: Grid, taken: list[int]) -> list[int]:
    """The remaining columns, but for empty ones."""
    return [n for n in range(grid.width) if n not in taken and any(r.cell(n) for r in grid.rows)]


def _with_examples(grid: Grid, column: int) -> str:
    values = list(dict.fromkeys(grid.values(column)))
    return (
        f"{grid.title(column)} ({names.counted(len(values), 'value')}, such as {values[0][:20]!r})"
    )


def _numbers_rows(grid: Grid, column: int) -> bool:
    values = grid.values(column)
    is_serial = len(set(values)) == len(values) and all(map(str.isdecimal, values))
    return is_serial and bool(grid.headings and _ROW_NUMBER.fullmatch(grid.key(column)))


def _are_synonyms(grid: Grid, columns: list[int]) -> bool:
    combinations = set(zip(*map(grid.values, columns), strict=True))
    return all(len(set(grid.values(n))) == len(combinations) for n in columns)


def _is_binary(grid: Grid, column: int) -> bool:
    return all(_truth(row.cell(column)) in _YES + _NO for row in grid.rows)


def _is_one_hot(grid: Grid, columns: list[int]) -> bool:
    if not all(_is_binary(grid, n) for n in columns):
        return False
    return all(sum(_truth(row.cell(n)) in _YES for n in columns) == 1 for row in grid.rows)


@functools.lru_cache(maxsize=64)
def _truth(cell: str) -> str:
    return names.whole_number(cell.lower())


_split_in = functools.lru_cache(maxsize=64)(names.split_in)
