"""`vit-jax evaluate`."""

import json
from collections.abc import Mapping, Sequence

from vit_jax.api.evaluation import score
from vit_jax.api.models import Model
from vit_jax.config.loading import freeze
from vit_jax.config.schema import READING_FIELDS
from vit_jax.system import runtime
from vit_jax.system.errors import UserError, suggestion


def command(
    model: str,
    dataset: str | None,
    split: str | None,
    as_json: bool,
    overrides: Mapping[str, str],
    precision: float | None,
    csv: str | None,
    classes: Sequence[str] | None,
) -> None:
    for name in overrides.keys() - READING_FIELDS:
        raise UserError(f"evaluate takes no --config.{name}. {suggestion(name, READING_FIELDS)}")
    parsed = freeze({}, overrides)
    runtime.configure()
    opened = Model.open(model, classes=classes)
    reading = {name: getattr(parsed, name) for name in overrides}
    scores = score(opened, dataset, split, reading, precision, csv)
    print(json.dumps(scores) if as_json else opened.task.describe(scores))
