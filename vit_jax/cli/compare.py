"""`vit-jax compare`."""

from vit_jax.api.reports import compare as command

__all__ = ["command"]
