"""What each format's reader yields, and how it chooses among an example's fields."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from vit_jax.data.own import names
from vit_jax.data.own.listing import Refusal

_USUAL = {
    "path_column": ("image", "img", "image/encoded", "jpg", "png", "picture", "photo"),
    "label_columns": (
        *("label", "labels", "cls", "class", "image/class/label"),
        *("category", "target", "class_id", "class_name"),
    ),
}


class Example(NamedTuple):
    name: str  # for messages
    picture: bytes | None
    label: object  # a class's number or name, or None
    position: int | None = None  # of the picture in its shard; None: it cannot be read from there


@dataclasses.dataclass(frozen=True)
class Fields:
    """The user's choices, each a name or a number from 1."""

    path_column: str | int | None = None
    label_columns: str | int | None = None

    def choose(self, flag: str, every: Sequence[str], fitting: Sequence[str]) -> str:
        """The field that `flag` names; or of those that fit, the usual one or the only one."""
        noun, wanted = "picture" if flag == "path_column" else "label", getattr(self, flag)
        if str(wanted).isdecimal() and 0 < int(wanted) <= len(every):
            wanted = every[int(wanted) - 1]
        by_name = {name.casefold(): name for name in fitting}
        for name in _USUAL[flag] if wanted is None else [str(wanted).casefold()]:
            if name in by_name:
                return by_name[name]
        if wanted is None and len(fitting) == 1:
            return fitting[0]
        if not fitting:
            raise Refusal(f"it has no {noun}s: its fields are {names.some(every, 12)}")
        problem = f"its {noun}s could be" if wanted is None else f"{wanted} is none of its {noun}s,"
        raise Refusal(f"{problem} {names.some(fitting)}. Choose with --config.{flag}")

    def label_among(self, every: Sequence[str], fitting: Sequence[str]) -> str | None:
        """None where there is none, as in a competition's test split."""
        fitting = [name for name in fitting if self.label_columns or not _is_identifier(name)]
        return self.choose("label_columns", every, fitting) if fitting else None


def _is_identifier(field: str) -> bool:
    """`image_id` and `width` say nothing of a class."""
    plain = {"id", "key", "index", "idx", "name", "filename", "path", "url", "width", "height"}
    is_usual = field.casefold() in _USUAL["label_columns"]
    words = set(names.words(field))
    return not is_usual and not words & {"label", "class", "category"} and bool(words & plain)
