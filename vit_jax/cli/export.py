"""`vit-jax export`."""

from vit_jax.api.exporting import export
from vit_jax.system import runtime


def command(model: str, out: str | None, format: str | None, force: bool) -> None:
    runtime.configure()
    export(model, out, format=format, force=force)
