"""`vit-jax evaluate`."""

import json

from vit_jax.api.evaluation import score
from vit_jax.api.models import Model
from vit_jax.system import runtime


def command(model: str, dataset: str | None, split: str | None, as_json: bool) -> None:
    runtime.configure()
    opened = Model.open(model)
    scores = score(opened, dataset, split)
    print(json.dumps(scores) if as_json else opened.task.describe(scores))
