"""A depthwise convolution as a sum of shifted images, with a hand-written backward pass.

Autodiff would pad and store one whole gradient for each tap of the kernel.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from vit_jax.models.layers import FeatureMap, Pair

Kernel = Float[Array, "rows columns 1 channels"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve(x: FeatureMap, kernel: Kernel, strides: Pair, pads: Sequence[Pair]) -> FeatureMap:
    return _forward(x, kernel, strides, pads)[0]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _forward(x: FeatureMap, kernel: Kernel, strides: Pair, pads: Sequence[Pair]) -> tuple:
    padded = _padded(x, [(*pad, 0) for pad in pads])
    return _weighted(padded, kernel, strides), (padded, kernel)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(strides: Pair, pads: Sequence[Pair], saved: tuple, dy: FeatureMap) -> tuple:
    """dx is dy, spread out by the strides, under the mirrored kernel."""
    (padded, kernel), dy = saved, lax.optimization_barrier(dy)
    margins = []
    for axis, (before, after) in enumerate(pads):
        spread = (dy.shape[1 + axis] - 1) * strides[axis] + 1
        first, last = kernel.shape[axis] - 1 - before, padded.shape[1 + axis] - spread - after
        margins.append((first, last, strides[axis] - 1))
    dx = _weighted(_padded(dy, margins), kernel[::-1, ::-1], (1, 1))

    def add(sums: list[Array], example: tuple[Array, Array]) -> tuple[list[Array], None]:
        taps = _taps(example[0][None], kernel, strides)
        return [total + tap[0] * example[1] for total, tap in zip(sums, taps, strict=True)], None

    zeros = [jnp.zeros(dy.shape[1:])] * (kernel.shape[0] * kernel.shape[1])
    sums = jnp.stack(lax.scan(add, zeros, (padded, dy))[0])  # one image at a time stays in cache
    return dx, sums.sum(axis=(1, 2)).reshape(kernel.shape)


convolve.defvjp(_forward, _backward)


def _padded(x: FeatureMap, margins: Sequence[tuple[int, int, int]]) -> FeatureMap:
    return lax.optimization_barrier(lax.pad(x, 0.0, [(0, 0, 0), *margins, (0, 0, 0)]))


def _weighted(x: FeatureMap, kernel: Kernel, strides: Pair) -> FeatureMap:
    weights = kernel.reshape(-1, 1, 1, 1, kernel.shape[-1])
    terms = (tap * weights[n] for n, tap in enumerate(_taps(x, kernel, strides)))
    return functools.reduce(jnp.add, terms)


def _taps(x: FeatureMap, kernel: Kernel, strides: Pair) -> list[FeatureMap]:
    """What each weight of the kernel meets."""
    batch, height, width, channels = x.shape
    rows, columns = height - kernel.shape[0] + 1, width - kernel.shape[1] + 1
    return [
        lax.slice(x, (0, i, j, 0), (batch, i + rows, j + columns, channels), (1, *strides, 1))
        for i, j in np.ndindex(kernel.shape[:2])
    ]
