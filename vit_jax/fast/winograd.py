"""3x3 and 2x2 convolutions by Winograd's method (Lavin and Gray, 2016).

For a 3x3 kernel k, each 6x6 tile d of the input gives a 4x4 tile of the output,

    y = A^T [(G k G^T) * (B^T d B)] A,

where `*` multiplies the 36 positions one by one and sums over the input channels. That is 36
matrix products, not 144. A 2x2 kernel has 5x5 tiles, and takes 25, not 64.

The transforms are written as broadcast multiply-adds, one axis at a time, which XLA turns into
single vectorised loops; a few images go through at once, to stay in cache.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from vit_jax.fast.products import chunked, product
from vit_jax.models.layers import FeatureMap, Pair

Tiles = Float[Array, "_positions _tiles _channels"]

# Interpolation points, with less than half the rounding error of the usual 0, +-1 and +-2.
_POINTS = np.array([0, 4, -4, 9, -9]) / 6


def matrices(size: int, pixels: int = 4) -> list[np.ndarray]:
    """Returns the transforms A, G and B^T, for kernels of `size` and output tiles of `pixels`."""
    side = pixels + size - 1

    def powers(count: int) -> np.ndarray:
        """Returns the matrix that evaluates `count` coefficients at the points and infinity."""
        finite = np.vander(_POINTS[: side - 1], count, increasing=True)
        return np.vstack([finite, np.eye(count)[-1]])

    transforms = powers(pixels), powers(size), np.linalg.inv(powers(side)).T
    return [matrix.astype(np.float32) for matrix in transforms]


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def convolve(x: FeatureMap, kernel: Float[Array, "k k i o"], pads: Pair, dtype: Any) -> FeatureMap:
    """Convolves with stride 1. `pads`, before and after each axis, must keep the size.

    Transforms and sums are float32, and `dtype` holds what they pass on.
    """
    return _forward(x, kernel, pads, dtype)[0]


@functools.partial(jax.jit, static_argnums=(2, 3))
def _forward(x: FeatureMap, kernel: Array, pads: Pair, dtype: Any) -> tuple[FeatureMap, tuple]:
    a, g, bt = matrices(len(kernel))
    x, filters = x.astype(dtype), _filters(g, kernel, dtype)

    def one(x: FeatureMap) -> FeatureMap:
        tiles = _tiles(bt, _pad(x, *pads), dtype)
        return _outputs(a, product("pti,pio->pto", tiles, filters, dtype), x.shape).astype(dtype)

    y = lax.map(one, _split(x, kernel)).reshape(*x.shape[:3], -1)
    return y.astype(jnp.float32), (x, kernel)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _backward(pads: Pair, dtype: Any, saved: tuple, dy: FeatureMap) -> tuple[Array, Array]:
    """Returns the gradients of the input and of the kernel.

    The input's is dy convolved with the mirrored kernel. The same tiles of dy give the kernel's.
    """
    x, kernel = saved
    a, g, bt = matrices(len(kernel))
    filters = _filters(g[:, ::-1], kernel, dtype)

    def one(total: Array, parts: tuple[Array, Array]) -> tuple[Array, Array]:
        x, dy = parts
        tiles = _tiles(bt, _pad(dy, *pads[::-1]), dtype)
        total += product("pti,pto->pio", _tiles(a, _pad(x, 0, 0), dtype), tiles, dtype)
        dx = _outputs(a, product("pto,pio->pti", tiles, filters, dtype), dy.shape)
        return total, dx.astype(dtype)

    zero = jnp.zeros(filters.shape)
    total, dx = lax.scan(one, zero, (_split(x, kernel), _split(dy.astype(dtype), kernel)))
    d_kernel = jnp.matmul(np.kron(g.T[::-1], g.T[::-1]), total.reshape(len(total), -1))
    return dx.reshape(x.shape).astype(jnp.float32), d_kernel.reshape(kernel.shape)


convolve.defvjp(_forward, _backward)


def _split(x: FeatureMap, kernel: Array) -> Array:
    """Splits a batch into chunks that stay in cache.

    Wide layers take more tiles at once, because each product reads all of their filters.
    """
    tiles = max(128, 2 * min(kernel.shape[2:]))
    return chunked(x, tiles // (_count(x.shape[1]) * _count(x.shape[2])))


def _tiles(matrix: np.ndarray, x: FeatureMap, dtype: Any) -> Tiles:
    """Returns M d M^T for the tiles d that start every 4 pixels. They overlap for B^T, not for A.

    It works across first, so that the second and larger pass runs along whole rows.
    """

    def taps(x: Array) -> list[Array]:
        side = matrix.shape[1]
        return [lax.slice_in_dim(x, j, j + x.shape[2] - side + 1, 4, axis=2) for j in range(side)]

    x = lax.optimization_barrier(x.astype(jnp.float32))
    across = _combine(matrix, taps(x), 0).reshape(len(matrix), *x.shape[:2], -1)
    return _combine(matrix, taps(across), 0, dtype).reshape(len(matrix) ** 2, -1, x.shape[-1])


def _outputs(a: np.ndarray, products: Tiles, shape: tuple[int, ...]) -> FeatureMap:
    """Returns A^T m A for each tile m, joined into images of the height and width in `shape`."""
    (batch, height, width, _), side = shape, len(a)
    m = products.reshape(side, side, batch, _count(height), _count(width), -1)
    m = _combine(a.T, [m[:, j] for j in range(side)], 4).reshape(side, batch, _count(height), -1)
    y = _combine(a.T, list(m), 2).reshape(batch, 4 * _count(height), 4 * _count(width), -1)
    return y[:, :height, :width]


def _filters(matrix: np.ndarray, kernel: Array, dtype: Any) -> Array:
    """Returns the transformed filters: G g G^T for each filter g."""
    down = _combine(matrix, list(kernel.reshape(*kernel.shape[:2], -1)), 0)
    return _combine(matrix, list(down.swapaxes(0, 1)), 1, dtype).reshape(-1, *kernel.shape[2:])


def _combine(
    matrix: np.ndarray, parts: Sequence[Array], axis: int, dtype: Any = jnp.float32
) -> Array:
    """Returns out[i] = sum over j of matrix[i, j] * parts[j], with i as a new axis at `axis`."""
    shape = [-1 if n == axis else 1 for n in range(parts[0].ndim + 1)]
    terms = [matrix[:, j].reshape(shape) * lax.expand_dims(p, [axis]) for j, p in enumerate(parts)]
    total = sum(terms[1:], terms[0]).astype(dtype)
    return lax.optimization_barrier(total)  # fusing two passes repeats work


def _pad(x: FeatureMap, before: int, after: int) -> FeatureMap:
    sides = [(before, after + -size % 4) for size in x.shape[1:3]]
    return jnp.pad(x, [(0, 0), *sides, (0, 0)])


def _count(pixels: int) -> int:
    return -(-pixels // 4)
