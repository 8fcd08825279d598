"""Reads a column of numbers as a spreadsheet in any country writes them."""

import math
import re
import unicodedata
from collections.abc import Iterable, Mapping

from vit_jax.data.own.listing import Refusal

_NOTATIONS = (",.", ".,", " ,", " .", "'.", "',")  # between thousands, and before the fraction
_QUANTITY = re.compile(
    r"([-+]?) ?([$€£¥]?) ?([-+]?[\d.,][\d.,' ]*?(?:[eE][-+]?\d+)?) ?([^\d.,]\D*|)"
)
_PLAIN = str.maketrans({"\u2212": "-", "\u2019": "'"})
_LARGEST = 1e18  # whose square still fits float32


def read_numbers(columns: Mapping[str, Iterable[str]]) -> list[dict[str, float]]:
    """Maps each column's cells to their numbers. A column has one unit, such as `kg` or `%`.

    Args:
      columns: their cells, by what an error is to call them. They settle each other's doubts.
    """
    digits = {where: _without_unit(cells, where) for where, cells in columns.items()}
    fitting = {where: _notations(texts, where) for where, texts in digits.items()}
    shared = [marks for marks in _NOTATIONS if all(marks in found for found in fitting.values())]
    return [_numbers(digits[where], shared or fitting[where], where) for where in columns]


def is_quantity(cell: str) -> bool:
    return bool(_QUANTITY.fullmatch(_plain(cell)))


def _plain(cell: str) -> str:
    """With ordinary characters, and with a minus in front where an accountant has `(3)` or `3-`."""
    text = unicodedata.normalize("NFKC", cell).translate(_PLAIN)
    return re.sub(r"^\((.+)\)$|^(.*\d)-$", r"-\1\2", text)


def _without_unit(cells: Iterable[str], where: str) -> dict[str, str]:
    digits, units = {}, dict[str, str]()
    for cell in dict.fromkeys(cells):
        if not (match := _QUANTITY.fullmatch(_plain(cell))):
            raise Refusal(
                f"{where}: {cell!r} is not a number. Correct it, leave it empty, or choose a "
                "column of numbers with --config.label_columns."
            )
        sign, currency, number, suffix = match.groups()
        digits[cell] = sign + number
        units.setdefault((currency + suffix).casefold(), cell)
    if len(units) > 1:
        one, other, *_ = units.values()
        raise Refusal(f"{where}: {one!r} and {other!r} differ in their unit. Use one throughout.")
    return digits


def _notations(digits: Mapping[str, str], where: str) -> list[str]:
    """Those in which every cell is a number."""
    odd = {
        marks: [cell for cell, text in digits.items() if math.isnan(_number(text, *marks))]
        for marks in _NOTATIONS
    }
    if fewest := min(odd.values(), key=len):
        raise Refusal(f"{where}: {fewest[0]!r} is not written like the other numbers. Correct it.")
    return [marks for marks in _NOTATIONS if not odd[marks]]


def _numbers(digits: Mapping[str, str], notations: list[str], where: str) -> dict[str, float]:
    """A point starts the fraction, but for `1.500` beside `750`: nobody pads only some numbers."""
    numbers, has_whole = {}, any("." not in text and len(text) > 1 for text in digits.values())
    for cell, text in digits.items():
        numbers[cell] = number = _number(text, *notations[0])
        is_doubtful = "," in text or (has_whole and text.endswith("0"))
        if is_doubtful and (others := {_number(text, *marks) for marks in notations} - {number}):
            raise Refusal(
                f"{where}: {cell!r} may mean {number:g} or {others.pop():g}. "
                "Save the numbers with nothing between the thousands, and a point for fractions."
            )
        if abs(number) > _LARGEST:
            raise Refusal(f"{where}: {cell} is beyond the limit of 1e18. Use a larger unit.")
    return numbers


def _number(text: str, thousands: str, point: str) -> float:
    """NaN if it is not in this notation."""
    grouped = rf"[1-9]\d{{0,2}}({re.escape(thousands)}\d{{3}})+"
    pattern = rf"[-+]?(?=\D?\d)({grouped}|\d*)({re.escape(point)}\d*)?([eE][-+]?\d+)?"
    if not re.fullmatch(pattern, text):
        return math.nan
    return float(text.replace(thousands, "").replace(point, "."))
