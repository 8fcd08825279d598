"""Finds the row of a TSV that says which column holds which language."""

import functools
import re
from typing import NamedTuple

import babel

from vit_jax.system import terminal
from vit_jax.system.errors import UserError

_MOST_ROWS = 10  # a title and blank lines may stand above the headings
_ROLES = (("source", "src"), ("target", "tgt", "trg"))
_FILLERS = re.compile(r"\b(texts?|sentences?|words?|phrases?|translations?|original|lang(uage)?)\b")


class Heading(NamedTuple):
    row: int
    source: int  # a column
    target: int


def find_heading(
    rows: list[list[str]], languages: tuple[str, str], origin: object
) -> Heading | None:
    """A heading is a language's code or name, as `de`, `German` or `Deutsch`, or else its role."""
    spellings = [_spellings(language, languages) for language in languages]
    first = next((n for n, row in enumerate(rows) if sum(map(bool, row)) > 1), None)
    for number, row in enumerate(rows[:_MOST_ROWS]):
        cells = [_readings(cell) for cell in row]
        for known in (spellings, _ROLES):
            source, target = ([n for n, c in enumerate(cells) if c & set(side)] for side in known)
            if len(source) == len(target) == 1 and source != target:
                return Heading(number, source[0], target[0])
            if known is spellings and number == first and not (source and target):
                _refuse_other_languages(row, bool(source or target), languages, origin)
    return None


def _refuse_other_languages(
    row: list[str], has_ours: bool, languages: tuple[str, str], origin: object
) -> None:
    """Two codes alone prove nothing, because `no` and `so` are also words."""
    names = _english_names()
    codes = {code: code for code in names.values() if has_ours and len(code) == 2}
    found = {(names | codes).get(text) for cell in row for text in _readings(cell)} - {None}
    if len(found) > 1:
        headings = terminal.printable(", ".join(cell.strip() for cell in row))
        raise UserError(
            f"{origin} is headed {headings}, but the model translates {languages[0]} to "
            f"{languages[1]}. Set --config.model.source and --config.model.target to the codes "
            "of its languages."
        )


def _readings(cell: str) -> set[str]:
    """`German (de-DE)` may be read as `german` or `de`, and `text_en` as `en`."""
    text = re.sub(r"\b([a-z]{2,3})[-_][A-Z]{2}\b", r"\1", cell).casefold().replace("_", " ")
    text = re.sub(r"\b(source|src|target|tgt) (?=\w)", "", _FILLERS.sub("", text))
    parts = (part.strip(' :#"/') for part in re.split(r"[()\[\]]", text))
    return {cell.strip().casefold(), *filter(None, parts)}


def _spellings(language: str, languages: tuple[str, str]) -> set[str]:
    """Its codes, and its names in English and in both of the corpus's languages."""
    code = re.split(r"[-_]", language.casefold())[0]
    aliases = babel.core.get_global("language_aliases")
    code = _english_names().get(code) or aliases.get(code, code)
    readers = [
        babel.Locale(name) for name in ("en", code, *languages) if babel.localedata.exists(name)
    ]
    names = [reader.languages.get(code, code) for reader in readers]
    codes = [language, code, *(alias for alias, meant in aliases.items() if meant == code)]
    return {name.casefold() for name in names + codes}


@functools.cache
def _english_names() -> dict[str, str]:
    """Maps `german` to `de`."""
    return {name.casefold(): code for code, name in babel.Locale("en").languages.items()}
