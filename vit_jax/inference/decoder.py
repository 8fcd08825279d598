"""Decodes one token at a time. The cache of keys and values is applied from outside."""

from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array

from vit_jax.models.tracing import Path, Tree
from vit_jax.models.transformer import Memory

Apply = Callable[..., Any]  # the translator's `apply`, in evaluation mode, given its variables


class Cache(NamedTuple):
    """By the path of a layer. Every array has one row per sentence."""

    past: dict[Path, Tree]  # self-attention's keys and values, [batch, length, heads, size]
    source: dict[Path, Array]  # cross-attention's, which never change


def decode_step(
    apply: Apply, previous: Array, position: Array, length: int, memory: Memory, cache: Cache
) -> tuple[Array, Cache]:
    """Returns the logits [batch, subwords] at `position` of `length`, from the token before it.

    The first step takes an empty cache.
    """
    past, source = dict(cache.past), dict(cache.source)

    def intercept(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
        path, method = context.module.path, context.method_name
        if method == "positions":
            return call(length)[position][None]
        if method == "attend" and path[-1:] == ("attention",):
            query, *newest = args[:3]
            blank = jnp.zeros_like(query, shape=(len(query), length, *query.shape[2:]))
            stored = zip(past.get(path, (blank, blank)), newest, strict=True)
            past[path] = tuple(old.at[:, position].set(new[:, 0]) for old, new in stored)
            return call(query, *past[path], (jnp.arange(length) <= position)[None, None, None])
        if path[-2:] in (("cross_attention", "key"), ("cross_attention", "value")):
            if path not in source:
                source[path] = call(*args, **kwargs)
            return source[path]
        return call(*args, **kwargs)

    with nn.intercept_methods(intercept):
        logits = apply(previous[:, None], memory, method="decode")
    return logits[:, 0], Cache(past, source)
