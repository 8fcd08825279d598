"""Convolutions for XLA's CPU backend. Each shape goes to the method that is fastest for it.

XLA's own convolution has slow gradients there, and inside a loop, as under gradient accumulation,
they are many times slower still. The depthwise convolution has a hand-written gradient, because
autodiff would pad and store one whole gradient for each tap of the kernel.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from vit_jax.fast import compiled, winograd
from vit_jax.fast.arithmetic import Arithmetic
from vit_jax.fast.products import chunked
from vit_jax.models.layers import FeatureMap, Pair

Kernel = Float[Array, "rows columns 1 channels"]

_KEEP_THE_SIZE = ((3, 3, 1, 1), (2, 2, 0, 1), (2, 2, 1, 0))  # a small kernel, and its padding


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def depthwise_convolve(
    x: FeatureMap, kernel: Kernel, strides: Pair, pads: Sequence[Pair]
) -> FeatureMap:
    return _depthwise_forward(x, kernel, strides, pads)[0]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _depthwise_forward(x: FeatureMap, kernel: Kernel, strides: Pair, pads: Sequence[Pair]) -> tuple:
    padded = _padded(x, [(*pad, 0) for pad in pads])
    return _weighted(padded, kernel, strides), (padded, kernel)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _depthwise_backward(strides: Pair, pads: Sequence[Pair], saved: tuple, dy: FeatureMap) -> tuple:
    """Returns the gradients of the input and of the kernel.

    The input's is dy, dilated by the strides and convolved with the mirrored kernel.
    """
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


depthwise_convolve.defvjp(_depthwise_forward, _depthwise_backward)


def _padded(x: FeatureMap, margins: Sequence[tuple[int, int, int]]) -> FeatureMap:
    return lax.optimization_barrier(lax.pad(x, 0.0, [(0, 0, 0), *margins, (0, 0, 0)]))


def _weighted(x: FeatureMap, kernel: Kernel, strides: Pair) -> FeatureMap:
    weights = kernel.reshape(-1, 1, 1, 1, kernel.shape[-1])
    terms = (tap * weights[n] for n, tap in enumerate(_taps(x, kernel, strides)))
    return functools.reduce(jnp.add, terms)


def _taps(x: FeatureMap, kernel: Kernel, strides: Pair) -> list[FeatureMap]:
    """Returns, for each position in the kernel, the slice of the input that it multiplies."""
    batch, height, width, channels = x.shape
    rows, columns = height - kernel.shape[0] + 1, width - kernel.shape[1] + 1
    return [
        lax.slice(x, (0, i, j, 0), (batch, i + rows, j + columns, channels), (1, *strides, 1))
        for i, j in np.ndindex(kernel.shape[:2])
    ]


def convolve(
    x: Array,
    kernel: Array,
    strides: Sequence[int],
    padding: Any,
    *,
    arithmetic: Arithmetic,
    **options: Any,
) -> Array:
    """Stands in for `lax.conv_general_dilated`, as `nn.Conv` calls it: with the channels last."""
    if x.ndim > 4 or x.dtype != jnp.float32 or max(options["lhs_dilation"]) > 1:
        return lax.conv_general_dilated(x, kernel, strides, padding, **options)
    dilation, groups = tuple(options["rhs_dilation"]), options["feature_group_count"]
    pads = _pads(x, kernel, strides, padding, dilation)
    if x.ndim == 3:  # a sequence is an image of one row
        geometry = (1, *strides), ((0, 0), *pads), (1, *dilation)
        return _by_patches(x[:, None], kernel[None], *geometry, groups, arithmetic)[:, 0]

    if kernel.shape[2:] == (1, groups) and groups > 1 and dilation == (1, 1):
        return depthwise_convolve(x, kernel, (strides[0], strides[1]), pads)
    if (*kernel.shape[:2], *strides, groups) == (1,) * 5 and pads == ((0, 0), (0, 0)):
        y = arithmetic.matmul(x.reshape(-1, x.shape[-1]), kernel[0, 0])
        return y.reshape(*x.shape[:3], -1)
    kernels = arithmetic.kernels if x.size else None
    if winograd_pads(x, kernel, strides, pads, **options):
        if kernels:
            return compiled.winograd_convolve(kernels, x, kernel, pads[0])
        return winograd.convolve(x, kernel, pads[0], arithmetic.dtype)
    if kernels and (*dilation, groups) == (1, 1, 1) and strides[0] == strides[1]:
        return compiled.convolve(kernels, x, kernel, strides[0], pads)
    return _by_patches(x, kernel, tuple(strides), pads, dilation, groups, arithmetic)


def winograd_pads(
    x: Array, kernel: Array, strides: Sequence[int], padding: Any, **options: Any
) -> Pair | None:
    """Returns the padding of both axes if Winograd's method suits a convolution, or else None."""
    steps = *strides, *options["lhs_dilation"], *options["rhs_dilation"]
    if x.ndim != 4 or x.dtype != jnp.float32 or max(*steps, options["feature_group_count"]) > 1:
        return None
    down, across = _pads(x, kernel, strides, padding, (1, 1))
    keeps_size = down == across and (*kernel.shape[:2], *down) in _KEEP_THE_SIZE
    return down if keeps_size and x.shape[-1] >= 8 else None


def _pads(
    x: Array, kernel: Array, strides: Sequence[int], padding: Any, dilation: Sequence[int]
) -> tuple[Pair, ...]:
    if isinstance(padding, str):
        spans = [(size - 1) * gap + 1 for size, gap in zip(kernel.shape, dilation, strict=False)]
        padding = lax.padtype_to_pads(x.shape[1:-1], spans, strides, padding)
    return tuple((int(before), int(after)) for before, after in padding)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6))
def _by_patches(
    x: FeatureMap,
    kernel: Array,
    strides: Pair,
    pads: Sequence[Pair],
    dilation: Pair,
    groups: int,
    arithmetic: Arithmetic,
) -> FeatureMap:
    """Convolves by im2col: lays each window out as a row, and multiplies by the kernel."""
    # A tap lies some whole strides, and a remainder, from its window's corner.
    taps = [[divmod(n * dilation[a], strides[a]) for n in range(kernel.shape[a])] for a in (0, 1)]
    spans = [(kernel.shape[a] - 1) * dilation[a] + 1 for a in (0, 1)]
    rows, columns = ((x.shape[1 + a] + sum(pads[a]) - spans[a]) // strides[a] + 1 for a in (0, 1))
    cells = rows + taps[0][-1][0], columns + taps[1][-1][0]
    margins = [(pads[a][0], cells[a] * strides[a] - x.shape[1 + a] - pads[a][0], 0) for a in (0, 1)]

    def part(x: FeatureMap) -> Array:
        # With the strides as axes of their own, every slice below is contiguous.
        x = lax.pad(x, 0.0, [(0, 0, 0), *margins, (0, 0, 0)])
        x = x.reshape(len(x), cells[0], strides[0], cells[1], strides[1], -1)
        if kernel.shape[:2] == strides and (*dilation, groups) == (1, 1, 1):
            return _times_kernel([x.swapaxes(2, 3)], kernel, groups, arithmetic)
        x = lax.optimization_barrier(x)
        slices = [x[:, i : i + rows, a, j : j + columns, b] for i, a in taps[0] for j, b in taps[1]]
        return _times_kernel(slices, kernel, groups, arithmetic)

    parts = chunked(x, max(512, 2 * kernel.shape[-1]) // (rows * columns))
    outputs = lax.map(jax.checkpoint(part, prevent_cse=False), parts)
    return outputs.reshape(len(x), rows, columns, -1)


def _times_kernel(taps: list[Array], kernel: Array, groups: int, arithmetic: Arithmetic) -> Array:
    channels, features = kernel.shape[2:]  # the channels of one group
    if groups == 1:
        windows = jnp.concatenate(taps, axis=-1).reshape(-1, kernel.size // features)
        return arithmetic.matmul(windows, kernel.reshape(-1, features))
    windows = jnp.stack([tap.reshape(-1, groups, channels) for tap in taps], axis=2)
    return jnp.einsum("ngti,tigo->ngo", windows, kernel.reshape(len(taps), channels, groups, -1))
