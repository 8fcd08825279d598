"""Reads a column of numbers as a spreadsheet in any country writes them."""

import math
import re
from collections.abc import Iterable

from vit_jax.data.own.listing import Refusal

_NOTATIONS = (",.", ".,", " ,", " .", "'.", "',")  # between thousands, and before the fraction
_QUANTITY = re.compile(r"([-+]?) ?([$€£¥]?) ?([-+]?[\d.,][\d.,' ]*?(?:[eE][-+]?\d+)?) ?(\D*)")
_PLAIN = str.maketrans({"\u2212": "-", "\u2019": "'", "\u00a0": " ", "\u202f": " "})
_LARGEST = 1e18  # whose square still fits float32


def read_numbers(cells: Iterable[str], where: str) -> dict[str, float]:
    """Maps each cell to its number. They share one notation, and one unit such as `kg` or `%`.

    Args:
      where: names the cells in an error.
    """
    digits = _without_unit(list(dict.fromkeys(cells)), where)
    readings = [{c: _number(text, *marks) for c, text in digits.items()} for marks in _NOTATIONS]
    whole = [reading for reading in readings if not any(map(math.isnan, reading.values()))]
    if not whole:
        best = min(readings, key=lambda reading: sum(map(math.isnan, reading.values())))
        odd = next(cell for cell, number in best.items() if math.isnan(number))
        raise Refusal(f"{where}: {odd!r} is not written like the other numbers. Correct it.")
    has_commas = any("," in text for text in digits.values())
    for cell, number in whole[0].items():
        if has_commas and (others := {reading[cell] for reading in whole} - {number}):
            raise Refusal(
                f"{where}: {cell!r} may mean {number:g} or {others.pop():g}. "
                "Save the numbers with a decimal point, and nothing between the thousands."
            )
        if abs(number) > _LARGEST:
            raise Refusal(f"{where}: {cell} is beyond the limit of 1e18. Use a larger unit.")
    return whole[0]


def is_quantity(cell: str) -> bool:
    return bool(_QUANTITY.fullmatch(cell.translate(_PLAIN)))


def _without_unit(cells: list[str], where: str) -> dict[str, str]:
    digits, units = {}, dict[str, str]()
    for cell in cells:
        if not (match := _QUANTITY.fullmatch(cell.translate(_PLAIN))):
            raise Refusal(
                f"{where}: {cell!r} is not a number. Correct it, leave it empty, or choose a "
                "column of numbers with --config.label_columns."
            )
        sign, currency, digits[cell], suffix = match.groups()
        digits[cell] = sign + digits[cell]
        units.setdefault((currency + suffix).casefold(), cell)
    if len(units) > 1:
        one, other, *_ = units.values()
        raise Refusal(f"{where}: {one!r} and {other!r} differ in their unit. Use one throughout.")
    return digits


def _number(text: str, thousands: str, point: str) -> float:
    """NaN if it is not in this notation."""
    grouped = rf"[1-9]\d{{0,2}}({re.escape(thousands)}\d{{3}})+"
    pattern = rf"[-+]?(?=\D?\d)({grouped}|\d*)({re.escape(point)}\d*)?([eE][-+]?\d+)?"
    if not re.fullmatch(pattern, text):
        return math.nan
    return float(text.replace(thousands, "").replace(point, "."))
