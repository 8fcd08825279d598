"""A study: named variants of a config, each with some seeds, and the questions they answer."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from ml_collections import ConfigDict

from vit_jax.config.loading import freeze
from vit_jax.config.schema import Config
from vit_jax.system.errors import UserError, suggestion

_FIELDS = ("variants", "seeds", "questions")


@dataclasses.dataclass(frozen=True)
class Study:
    variants: dict[str, list[Config]]  # one config per seed
    questions: dict[str, list[str]]  # the variants that each compares


def freeze_study(study: ConfigDict, flags: Mapping[str, str]) -> Study:
    """Checks every variant before any trains. A flag applies to all that have its field."""
    values = study.to_dict()
    if not isinstance(values.get("variants"), Mapping) or not values["variants"]:
        raise UserError(
            "A study's config needs `variants`, a dict from names to configs. See "
            "configs/vit_vs_resnet.py, or use the train command for a single run."
        )
    for name in values.keys() - _FIELDS:
        raise UserError(f"A study has no field {name!r}. {suggestion(name, _FIELDS)}")
    variants, seeds = values["variants"], values.get("seeds", 1)
    seeds = seeds if isinstance(seeds, Mapping) else dict.fromkeys(variants, seeds)
    questions = {title: list(names) for title, names in values.get("questions", {}).items()}
    for name in {*seeds, *(name for names in questions.values() for name in names)} - set(variants):
        raise UserError(f"The study has no variant {name!r}. {suggestion(str(name), variants)}")
    return Study(
        {
            name: _seeded(name, fields, _its_own(flags, fields, variants), seeds.get(name, 1))
            for name, fields in variants.items()
        },
        questions,
    )


def _its_own(flags: Mapping[str, str], fields: Any, variants: Mapping[str, Any]) -> dict[str, str]:
    """Without the flags that are for another variant's kind of model."""

    def has(fields: Any, flag: str) -> bool:
        return isinstance(fields, Mapping) and flag.removeprefix("model.") in fields.get(
            "model", ()
        )

    others = {flag for flag in flags if any(has(other, flag) for other in variants.values())}
    others = {flag for flag in others if flag.startswith("model.") and not has(fields, flag)}
    return {flag: text for flag, text in flags.items() if flag not in others}


def _seeded(name: str, fields: Any, flags: Mapping[str, str], seeds: Any) -> list[Config]:
    if not re.fullmatch(r"\w[\w +=,-]*", name) or not isinstance(fields, Mapping):
        raise UserError(f"The variant {name!r} must be a config, with a name that suits a folder.")
    if type(seeds) is not int or seeds < 1:
        raise UserError(f"The seeds of {name} must be a count from 1 up, not {seeds!r}.")
    try:
        config = freeze(fields, flags)
    except UserError as error:
        raise UserError(f"In the variant {name}: {error}") from None
    return [dataclasses.replace(config, seed=config.seed + n) for n in range(seeds)]
