"""Reads the labels, the split and the group of each row from the chosen columns."""

import contextlib
import dataclasses
import functools
import re

from vit_jax.data.own import names, numbers, tags
from vit_jax.data.own.grid import LABEL_HEADING, Grid
from vit_jax.data.own.listing import Refusal
from vit_jax.data.own.rows import Row

_GROUP_HEADING = re.compile(r"(group|patient|subject|lesion|session|burst|video|case)(id)?")
_TRUTHS = {
    **dict.fromkeys(("true", "yes", "y", "t", "x"), True),
    **dict.fromkeys(("false", "no", "n", "f", ""), False),
}
_MISSING = ("", "NA", "N/A", "n/a", "#N/A", "nan", "NaN", "<NA>", "null", "NULL")
_NO_NUMBER = {*map(str.casefold, _MISSING), "none", "-", "\u2013", "\u2014", "?"}


@dataclasses.dataclass(frozen=True)
class Columns:
    grid: Grid
    path: int
    labels: list[int]  # several for columns of 0 and 1, or of numbers, which their headings name
    splits: list[int]  # several for columns such as `is_valid` and `is_test`
    group: int | None
    is_named: bool  # whether the config names the labels' columns
    task: str = "auto"

    @property
    def has_label_heading(self) -> bool:
        return len(self.labels) > 1 or bool(LABEL_HEADING.fullmatch(self.grid.key(self.labels[0])))

    @property
    def holds_classes(self) -> bool:
        """As opposed to captions, for example."""
        values = self.grid.values(self.labels[0])
        return self.has_label_heading or 1 < len(set(values)) <= len(values) / 2

    @property
    def value_names(self) -> tuple[str, ...]:
        """For regression."""
        titles = (
            self.grid.title(n) if self.grid.headings else f"column {n + 1}" for n in self.labels
        )
        return tuple(titles) if self.task == "regression" else ()

    def labels_of(self, row: Row) -> tuple[str, ...]:
        """For regression they are the numbers, in Python's notation; or none, if one is missing."""
        if self.value_names:
            found = [self._numbers[n].get(row.cell(n)) for n in self.labels]
            return () if None in found else tuple(map(str, found))
        if len(self.labels) > 1 or self._is_one_flag:
            return tuple(self.grid.title(n) for n in self.labels if truth(row.cell(n)))
        cell = row.cell(self.labels[0])
        labels = [] if cell in _MISSING else tags.split(tags.unwrapped(cell), self._tag_separator)
        return tuple(map(names.whole_number, labels) if self._are_whole_floats else labels)

    def split_of(self, row: Row) -> str | None:
        if self._marked_splits:
            marked = [s for n, s in self._marked_splits.items() if truth(row.cell(n))]
            unmarked = (s for s in ("train", "test") if s not in self._marked_splits.values())
            return marked[0] if marked else next(unmarked, "validation")
        if not self.splits:
            return None
        if split := names.split_in(cell := row.cell(self.splits[0])):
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
        unused = other_columns(self.grid, [n for found in roles.values() for n in found])
        text += f"; not used: {names.some(map(self.grid.title, unused), 12)}" if unused else ""
        if not groups and (
            like := [n for n in unused if _GROUP_HEADING.fullmatch(self.grid.key(n))]
        ):
            text += f" (--config.group_column={self.grid.title(like[0])} keeps each in one split)"
        return text

    @functools.cached_property
    def _marked_splits(self) -> dict[int, str]:
        return {n: split for n in self.splits if (split := marked_split(self.grid, n))}

    @functools.cached_property
    def _are_whole_floats(self) -> bool:
        values = set(self.grid.values(self.labels[0])).difference(_MISSING)
        return all(names.whole_number(value) != value for value in values)

    @functools.cached_property
    def _is_one_flag(self) -> bool:
        """A single column of yes and no is two classes, unless the task says otherwise."""
        is_headed = self.task == "multilabel" and bool(self.grid.headings)
        return is_headed and is_binary(self.grid, self.labels[0])

    @functools.cached_property
    def _tag_separator(self) -> str:
        cells = set(map(tags.unwrapped, set(self.grid.values(self.labels[0])).difference(_MISSING)))
        is_plural = self.grid.key(self.labels[0]) in ("labels", "tags", "classes")
        return tags.separator(cells, is_plural, self.task == "multilabel")

    @functools.cached_property
    def _numbers(self) -> dict[int, dict[str, float]]:
        grid = self.grid
        cells = {
            f"{grid.origin}, column {grid.title(n)}": filled_cells(grid, n) for n in self.labels
        }
        return dict(zip(self.labels, numbers.read_numbers(cells), strict=True))


def filled_cells(grid: Grid, column: int) -> list[str]:
    """Of a column of numbers."""
    return [cell for cell in grid.values(column) if cell.casefold() not in _NO_NUMBER]


def marked_split(grid: Grid, column: int) -> str | None:
    """The split of the rows that say yes, in a column such as `is_valid`."""
    split = names.plain_split(re.sub(r"^(is|in|for)", "", grid.key(column)))
    split = split or names.plain_split(grid.heading(column))
    return split if split and is_binary(grid, column) else None


def other_columns(grid: Grid, taken: list[int]) -> list[int]:
    """The remaining columns, but for empty ones."""
    return [n for n in range(grid.width) if n not in taken and any(r.cell(n) for r in grid.rows)]


def is_binary(grid: Grid, column: int) -> bool:
    return all(truth(row.cell(column)) is not None for row in grid.rows)


@functools.lru_cache(maxsize=64)
def truth(cell: str) -> bool | None:
    """Reads `1`, `1.0`, `TRUE`, `yes` and their opposites. An empty cell is false."""
    with contextlib.suppress(ValueError):
        return {0.0: False, 1.0: True}.get(float(cell.replace(",", ".")))
    return _TRUTHS.get(cell.lower())
