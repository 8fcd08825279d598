"""3x3 convolution by Winograd's F(4x4, 3x3) (Lavin and Gray, 2016): 36 products, not 144.

Each 6x6 tile d of the input gives a 4x4 tile of the output,

    y = A^T [(G k G^T) * (B^T d B)] A,

where `*` multiplies the 36 positions one by one and sums over the input channels. That is 36
matrix products. The transforms are written as broadcast multiply-adds, one axis at a time, which
XLA turns into single vectorised loops; a few images go through at once, to stay in cache.
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float

from vit_jax.fast.chunks import chunked
from vit_jax.fast.products import product
from vit_jax.models.layers import FeatureMap

Tiles = Float[Array, "36 _tiles _channels"]


def _powers(count: int) -> np.ndarray:
    """Evaluates a polynomial of `count` terms at five points and at infinity."""
    points = np.array([0, 4, -4, 9, -9]) / 6  # less than half the rounding error of 0, +-1, +-2
    return np.vstack([np.vander(points, count, increasing=True), np.eye(count)[-1]])


_A, _G, _BT = (m.astype(np.float32) for m in (_powers(4), _powers(3), np.linalg.inv(_powers(6)).T))


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def conv3x3(x: FeatureMap, kernel: Float[Array, "3 3 i o"], dtype: Any) -> FeatureMap:
    """Stride 1, padding 1. Transforms and sums are float32, and `dtype` holds what they pass on."""
    return _forward(x, kernel, dtype)[0]


@functools.partial(jax.jit, static_argnums=2)
def _forward(x: FeatureMap, kernel: Array, dtype: Any) -> tuple[FeatureMap, tuple]:
    x, filters = x.astype(dtype), _filters(_G, kernel, dtype)

    def one(x: FeatureMap) -> FeatureMap:
        tiles = _tiles(_BT, _pad(x, 1), dtype)
        return _outputs(product("pti,pio->pto", tiles, filters, dtype), x.shape).astype(dtype)

    y = lax.map(one, _split(x, kernel)).reshape(*x.shape[:3], -1)
    return y.astype(jnp.float32), (x, kernel)


@functools.partial(jax.jit, static_argnums=0)
def _backward(dtype: Any, saved: tuple[Array, Array], dy: FeatureMap) -> tuple[Array, Array]:
    """dx is dy convolved with the mirrored kernel, and the same tiles of dy give the kernel's."""
    x, kernel = saved
    filters = _filters(_G[:, ::-1], kernel, dtype)

    def one(total: Array, parts: tuple[Array, Array]) -> tuple[Array, Array]:
        x, dy = parts
        tiles = _tiles(_BT, _pad(dy, 1), dtype)
        total += product("pti,pto->pio", _tiles(_A, _pad(x, 0), dtype), tiles, dtype)
        dx = _outputs(product("pto,pio->pti", tiles, filters, dtype), dy.shape)
        return total, dx.astype(dtype)

    zero = jnp.zeros((36, *kernel.shape[2:]))
    total, dx = lax.scan(one, zero, (_split(x, kernel), _split(dy.astype(dtype), kernel)))
    d_kernel = jnp.matmul(np.kron(_G.T[::-1], _G.T[::-1]), total.reshape(36, -1))
    return dx.reshape(x.shape).astype(jnp.float32), d_kernel.reshape(kernel.shape)


conv3x3.defvjp(_forward, _backward)


def _split(x: FeatureMap, kernel: Array) -> Array:
    """Wide layers take more tiles at once, because each product reads all of their filters."""
    tiles = max(128, 2 * min(kernel.shape[2:]))
    return chunked(x, tiles // (_count(x.shape[1]) * _count(x.shape[2])))


def _tiles(matrix: np.ndarray, x: FeatureMap, dtype: Any) -> Tiles:
    """M d M^T, for the tiles d that start every 4 pixels: 6x6 for B^T, and 4x4 for A.

    It works across first, so that the second and larger pass runs along whole rows.
    """

    def taps(x: Array) -> list[Array]:
        side = matrix.shape[1]
        return [lax.slice_in_dim(x, j, j + x.shape[2] - side + 1, 4, axis=2) for j in range(side)]

    x = lax.optimization_barrier(x.astype(jnp.float32))
    across = _combine(matrix, taps(x), 0).reshape(6, *x.shape[:2], -1)
    return _combine(matrix, taps(across), 0, dtype).reshape(36, -1, x.shape[-1])


def _outputs(products: Tiles, shape: tuple[int, ...]) -> FeatureMap:
    """A^T m A for each tile m, joined into images of the height and width in `shape`."""
    batch, height, width, _ = shape
    m = products.reshape(6, 6, batch, _count(height), _count(width), -1)
    m = _combine(_A.T, [m[:, j] for j in range(6)], 4).reshape(6, batch, _count(height), -1)
    y = _combine(_A.T, list(m), 2).reshape(batch, 4 * _count(height), 4 * _count(width), -1)
    return y[:, :height, :width]


def _filters(matrix: np.ndarray, kernel: Array, dtype: Any) -> Array:
    """G g G^T, for each filter g."""
    down = _combine(matrix, list(kernel.reshape(3, 3, -1)), 0)
    return _combine(matrix, list(down.swapaxes(0, 1)), 1, dtype).reshape(36, *kernel.shape[2:])


def _combine(
    matrix: np.ndarray, parts: Sequence[Array], axis: int, dtype: Any = jnp.float32
) -> Array:
    """out[i] = sum over j of matrix[i, j] * parts[j], with i as a new axis at `axis`."""
    shape = [-1 if n == axis else 1 for n in range(parts[0].ndim + 1)]
    terms = [matrix[:, j].reshape(shape) * lax.expand_dims(p, [axis]) for j, p in enumerate(parts)]
    total = sum(terms[1:], terms[0]).astype(dtype)
    return lax.optimization_barrier(total)  # fusing two passes repeats work


def _pad(x: FeatureMap, border: int) -> FeatureMap:
    sides = [(border, border + -size % 4) for size in x.shape[1:3]]
    return jnp.pad(x, [(0, 0), *sides, (0, 0)])


def _count(pixels: int) -> int:
    return -(-pixels // 4)
