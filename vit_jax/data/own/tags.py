"""Tells whether a column's cells hold several labels each, and what stands between them."""

import ast
import collections
import contextlib
from collections.abc import Set

from vit_jax.data.own.rows import LIST_MARK


def unwrapped(cell: str) -> str:
    """Undoes what pandas makes of a list: `['cat', 'dog']`."""
    if cell.startswith("[") and cell.endswith("]"):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError):
            return LIST_MARK.join(map(str, ast.literal_eval(cell.replace("' '", "', '"))))
    return cell


def split(cell: str, mark: str) -> list[str]:
    return [" ".join(tag.split()) for tag in cell.split(mark) if tag.strip()]


def separator(cells: Set[str], is_plural: bool, is_multilabel: bool) -> str:
    """A name may hold a comma or a space too, so a mark counts only if its tags recur.

    Args:
      is_plural: whether the heading is, as `tags` is.
      is_multilabel: whether the config says that there are several labels.
    """
    if any(LIST_MARK in cell for cell in cells):
        return LIST_MARK
    for mark in "|;, " if is_plural or is_multilabel else "|;,":
        lists = [split(cell, mark) for cell in cells]
        if not (several := [tags for tags in lists if len(tags) > 1]):
            continue
        stand_alone = any(cells >= set(tags) for tags in several)
        if stand_alone or _recur(lists, mark, is_plural or is_multilabel):
            return mark
        if is_multilabel and mark != " ":
            return mark
    return LIST_MARK


def _recur(lists: list[list[str]], mark: str, is_expected: bool) -> bool:
    places = collections.defaultdict(list)
    for tags in lists:
        for place, tag in enumerate(tags):
            places[tag].append(place)
    moves = any(len(set(found)) > 1 for found in places.values())
    is_combinatorial = moves and len(places) <= len(lists)
    if mark == " " or not is_expected:
        return is_combinatorial
    return is_combinatorial or 2 * sum(len(found) > 1 for found in places.values()) >= len(places)
