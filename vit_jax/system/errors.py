"""The exceptions that the command line prints as one message, without a traceback."""

import difflib
from collections.abc import Iterable, Sequence


class UserError(Exception):
    """Something the user can mend. The message names the cause and the cure."""


class DataUnavailable(UserError):
    """A known dataset is not on this machine, and cannot be fetched."""


class Interrupted(KeyboardInterrupt):
    """Training stopped on a signal and saved its state. The same call resumes it."""


def suggestion(wrong: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, or else all of them."""
    names = list(known)
    if close := difflib.get_close_matches(wrong, names, n=1):
        return f"Did you mean {close[0]}?"
    return f"Choose from: {', '.join(names)}."


def listed(lines: Sequence[str], most: int | None = None) -> str:
    """Indented lines to follow a heading: the first `most`, and a count of the rest."""
    shown = list(lines[:most])
    if len(shown) < len(lines):
        shown.append(f"and {len(lines) - len(shown):,} more")
    return "".join(f"\n  {line}" for line in shown)
