"""The base of every model family's fields. Defining a subclass with a `kind` registers it."""

import functools
import importlib
import pkgutil
import re
from typing import Any, ClassVar, Self

from vit_jax.system.errors import UserError, suggestion

_FAMILIES: dict[str, type["ModelConfig"]] = {}


class ModelConfig:
    """A frozen dataclass of the fields in `config.model`. `models/family.py` adds the facts."""

    kind: str
    title: ClassVar[str]  # for messages, as in "ViT"
    task: ClassVar[str] = "classification"  # the one that it is trained for
    unused_fields: ClassVar[tuple[str, ...]] = ()  # of the run's config

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _FAMILIES[cls.kind] = cls

    @classmethod
    def sizes(cls) -> dict[str, Self]:
        """The architectures that can be asked for by name."""
        return {cls.kind: cls()}

    @classmethod
    def subclass_for(cls, values: Any, path: str) -> type["ModelConfig"]:
        """Tells `parse` which family some values describe."""
        _import_families()
        kind = values.get("kind", getattr(cls, "kind", "vit"))
        known = {name: family for name, family in _FAMILIES.items() if issubclass(family, cls)}
        if not isinstance(kind, str) or kind not in known:
            raise UserError(f"{path}.kind cannot be {kind!r}. {suggestion(str(kind), known)}")
        return known[kind]


def named_model(name: str) -> ModelConfig:
    """Returns a family's defaults, as for `vit`, or a published size such as `ViT-B/16`."""
    _import_families()
    known = {name: size for family in _FAMILIES.values() for name, size in family.sizes().items()}
    for spelling, size in known.items():
        if _plain(spelling) == _plain(str(name)):
            return size
    raise UserError(f"There is no model {name!r}. {suggestion(str(name), known)}")


def _plain(name: str) -> str:
    """So that `vit_b16` and `resnet50` are understood."""
    return re.sub(r"[-_/ ]", "", name.lower())


@functools.cache
def _import_families() -> None:
    package = importlib.import_module("vit_jax.models")
    for module in pkgutil.walk_packages(package.__path__, "vit_jax.models."):
        importlib.import_module(module.name)
