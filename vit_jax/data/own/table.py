"""Turns one table into a listing."""

import dataclasses
from collections.abc import Set
from pathlib import Path

from vit_jax.config.schema import Config
from vit_jax.data.own import names
from vit_jax.data.own.column_choice import find_columns
from vit_jax.data.own.columns import Columns
from vit_jax.data.own.grid import Grid, find_grid
from vit_jax.data.own.listing import Entry, LeftOut, Listing, Refusal
from vit_jax.data.own.locating import Locator
from vit_jax.data.own.rows import Row, Sheet


@dataclasses.dataclass(frozen=True)
class Table:
    columns: Columns
    locator: Locator
    skipped: list[Row]  # they name no image, as a row of totals does not

    @classmethod
    def of(
        cls, sheet: Sheet, locator: Locator, config: Config, classes: Set[str] = frozenset()
    ) -> "Table":
        grid, path = find_grid(sheet, locator, config.path_column)
        is_named = [names.is_image_name(cell) for cell in grid.values(path)]
        has_suffixes = 2 * sum(is_named) > len(is_named)
        rows: dict[bool, list[Row]] = {True: [], False: []}
        for row, named in zip(grid.rows, is_named, strict=True):
            cell = row.cell(path)
            rows[named or (locator.knows(cell) if has_suffixes else bool(cell))].append(row)
        grid = dataclasses.replace(grid, rows=rows[True])
        _require_whole_rows(grid)
        return cls(find_columns(grid, path, config, classes), locator, rows[False])

    @property
    def origin(self) -> str:
        return self.columns.grid.origin

    def listing(self, split: str | None = None) -> Listing:
        """`split` is for the rows, unless a column gives theirs."""
        columns, rows = self.columns, self.columns.grid.rows
        cells = columns.grid.values(columns.path)
        splits = [columns.split_of(row) or split for row in rows]
        labels = [tuple(map(names.class_name, columns.labels_of(row))) for row in rows]
        hint = names.split_in(Path(self.origin).stem)
        paths = self.locator.locate(cells, [split or hint for split in splits], labels)
        listing = Listing(notes=[f"Read {self.origin}: {columns.described()}."])
        listing.value_names, listing.has_flags = columns.value_names, len(columns.labels) > 1
        for n, path in enumerate(paths):
            if path:
                listing.entries.append(Entry(path, labels[n], splits[n], columns.group_of(rows[n])))
            else:
                missing = str(self.locator.base / cells[n])
                listing.left_out.append(LeftOut(missing, "the table names it, but it is missing"))
        listing.left_out += [
            LeftOut(f"{self.origin}, line {row.line:,}", "the row names no image")
            for row in self.skipped
        ]
        return listing


def with_splits_from_folders(entries: list[Entry], locator: Locator) -> list[Entry]:
    """For a table without splits whose files all lie in `train/` and `test/`."""
    if any(entry.split for entry in entries):
        return entries
    splits = [locator.split_of(entry.path) for entry in entries]
    if None in splits or "train" not in splits or len(set(splits)) < 2:
        return entries
    return [entry._replace(split=split) for entry, split in zip(entries, splits, strict=True)]


def _require_whole_rows(grid: Grid) -> None:
    if not grid.rows:
        raise Refusal(f"{grid.origin}: that column names no images. Set --config.path_column.")
    longer = [row for row in grid.rows if len(row.cells) > len(grid.headings) > 0]
    if 0 < len(longer) < len(grid.rows):
        raise Refusal(
            f"{grid.origin}, line {longer[0].line:,}, has more cells than there are headings. Put "
            "quotes around a cell that holds the separator, or add the missing heading."
        )
