"""Attention for XLA's CPU backend, with the heads first and a hand-written backward pass."""

import functools
from typing import Any

import jax
import jax.numpy as jnp

from vit_jax.fast.products import product
from vit_jax.models.transformer import Bias, Heads, Mask


def attend(
    query: Heads,
    key: Heads,
    value: Heads,
    mask: Mask | None,
    bias: Bias | None = None,
    *,
    dtype: Any,
) -> Heads:
    """Stands in for `Attention.attend`. `dtype` is that of the products' operands."""
    return _attend(dtype, query, key, value, mask, bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(dtype: Any, *inputs: Any) -> Heads:
    return _forward(dtype, *inputs)[0]


def _forward(
    dtype: Any, query: Heads, key: Heads, value: Heads, mask: Mask | None, bias: Bias | None
) -> tuple:
    query = query * query.shape[-1] ** -0.5
    q, k, v = (x.swapaxes(1, 2).astype(dtype) for x in (query, key, value))
    scores = product("bhqd,bhkd->bhqk", q, k, dtype)
    if bias is not None:
        scores += bias[None]
    if mask is not None:
        scores = jnp.where(mask, scores, -1e30)
    weights = jnp.exp(scores - scores.max(axis=3, keepdims=True))
    weights = (weights * (1 / weights.sum(axis=3, keepdims=True))).astype(dtype)
    out = product("bhqk,bhkd->bhqd", weights, v, dtype)
    return out.swapaxes(1, 2), (q, k, v, weights, out, mask, bias)


def _backward(dtype: Any, saved: tuple, d_out: Heads) -> tuple:
    q, k, v, weights, out, mask, bias = saved
    d_out = d_out.swapaxes(1, 2).astype(dtype)
    d_weights = product("bhqd,bhkd->bhqk", d_out, v, dtype)
    # The weighted mean of d_weights, from arrays whose rows are a head's size and not the length.
    d_scores = weights * (d_weights - (d_out * out).sum(axis=3, keepdims=True))
    if mask is not None:  # a row that is masked whole has even weights, whatever its scores
        d_scores = jnp.where(mask, d_scores, 0)
    d_bias = None if bias is None else d_scores.sum(axis=0)
    d_q = product("bhqk,bhkd->bhqd", d_scores, k, dtype) * q.shape[-1] ** -0.5
    d_k = product("bhqk,bhqd->bhkd", d_scores, q, dtype)
    d_v = product("bhqk,bhqd->bhkd", weights, d_out, dtype)
    return d_q.swapaxes(1, 2), d_k.swapaxes(1, 2), d_v.swapaxes(1, 2), None, d_bias


_attend.defvjp(_forward, _backward)
