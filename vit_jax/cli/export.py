"""`vit-jax export`."""

from collections.abc import Sequence
from typing import Any

from vit_jax.api.classifier import load
from vit_jax.api.exporting import export
from vit_jax.system import runtime


def command(model: str, classes: Sequence[str] | None, **options: Any) -> None:
    runtime.configure()
    export(model if classes is None else load(model, classes=classes), **options)
