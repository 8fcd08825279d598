"""What attention remembers while a decoder writes one token at a time.

Each cache is handed the attention module, and a function that computes its keys and values.
"""

from collections.abc import Callable

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

KeysAndValues = tuple[Array, Array]
Cache = Callable[[nn.Module, Callable[[], KeysAndValues]], KeysAndValues]


def growing(position: Array, length: int) -> Cache:
    """For self-attention: files the newest token's key and value under its position."""

    def cache(module: nn.Module, compute: Callable[[], KeysAndValues]) -> KeysAndValues:
        newest = compute()
        batch, _, heads, size = newest[0].shape
        blank = jnp.zeros((batch, length, heads, size), newest[0].dtype)
        past = module.variable("past", "keys_and_values", lambda: (blank, blank))
        keys, values = (
            old.at[:, position].set(new[:, 0]) for old, new in zip(past.value, newest, strict=True)
        )
        past.value = keys, values
        return past.value

    return cache


def constant(module: nn.Module, compute: Callable[[], KeysAndValues]) -> KeysAndValues:
    """For cross-attention: the source does not change, so it is projected once."""
    return module.variable("source", "keys_and_values", compute).value
