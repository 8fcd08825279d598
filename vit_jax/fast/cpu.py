"""Float32 kernels for XLA's CPU backend. They run under shard_map, on one device's examples.

No convolution here reaches XLA as a convolution: its gradients are slow, and inside a loop, as
under gradient accumulation, they are many times slower still.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from vit_jax.fast import winograd
from vit_jax.fast.chunks import chunked
from vit_jax.models.kernels import FeatureMap, Kernels, affine
from vit_jax.system.parallel import AXIS

_COSTLY = "costly"


class CpuKernels(Kernels):
    def dense(self, x: Array, kernel: Array) -> Array:
        return (x.reshape(-1, x.shape[-1]) @ kernel).reshape(*x.shape[:-1], -1)

    def conv(self, x: FeatureMap, kernel: Array, stride: int, padding: int) -> FeatureMap:
        size, _, channels, _ = kernel.shape
        if (size, stride, padding) == (3, 1, 1) and channels >= 8:
            return winograd.conv3x3(x, kernel)
        return _conv_by_patches(x, kernel, stride, padding)

    def activate(self, name: str, x: Array) -> Array:
        return _gelu(x) if name == "gelu" else super().activate(name, x)

    def batch_norm(
        self, x: FeatureMap, scale: Array, bias: Array, epsilon: float
    ) -> tuple[FeatureMap, Array, Array]:
        return _batch_norm(x, scale, bias, epsilon)

    def max_pool(self, x: FeatureMap, window: int, stride: int, padding: int) -> FeatureMap:
        if (window, stride, padding) != (2, 2, 0):
            return super().max_pool(x, window, stride, padding)
        return _max_pool(x[:, : x.shape[1] // 2 * 2, : x.shape[2] // 2 * 2])


class LeanCpuKernels(CpuKernels):
    """For wide ResNets. A block keeps its convolutions' outputs and recomputes the cheap rest."""

    def wrap(self, block: type[nn.Module]) -> Any:
        if self.remat:
            return super().wrap(block)
        return nn.remat(block, policy=jax.checkpoint_policies.save_only_these_names(_COSTLY))

    def conv(self, x: FeatureMap, kernel: Array, stride: int, padding: int) -> FeatureMap:
        return checkpoint_name(super().conv(x, kernel, stride, padding), _COSTLY)


@functools.partial(jax.jit, static_argnums=(2, 3))
def _conv_by_patches(x: FeatureMap, kernel: Array, stride: int, padding: int) -> FeatureMap:
    """Lays each window out as a row, and multiplies by the kernel."""
    size, _, channels, features = kernel.shape
    rows, columns = ((side + 2 * padding - size) // stride + 1 for side in x.shape[1:3])
    reach = (size - 1) // stride

    def convolve(x: FeatureMap) -> Array:
        # With the stride as axes of its own, every slice below is contiguous.
        sides = [
            (padding, (n + reach) * stride - side - padding, 0)
            for n, side in zip((rows, columns), x.shape[1:3], strict=True)
        ]
        x = lax.pad(x, 0.0, [(0, 0, 0), *sides, (0, 0, 0)])
        x = x.reshape(len(x), rows + reach, stride, columns + reach, stride, channels)
        if size == stride:
            windows = x.swapaxes(2, 3)
        else:
            x = lax.optimization_barrier(x)
            taps = [divmod(tap, stride) for tap in range(size)]
            slices = [x[:, i : i + rows, a, j : j + columns, b] for i, a in taps for j, b in taps]
            windows = jnp.concatenate(slices, axis=-1)
        return windows.reshape(-1, size * size * channels) @ kernel.reshape(-1, features)

    parts = chunked(x, max(512, 2 * features) // (rows * columns))
    return lax.map(jax.checkpoint(convolve, prevent_cse=False), parts).reshape(
        -1, rows, columns, features
    )


def _gelu(x: Array) -> Array:
    """`jax.nn.gelu` goes through erfc, which is four times slower here."""
    return 0.5 * x * (1 + lax.erf(x * 0.5**0.5))


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _batch_norm(
    x: FeatureMap, scale: Array, bias: Array, epsilon: float
) -> tuple[FeatureMap, Array, Array]:
    """Takes both moments in one exchange between devices. They carry no gradient of their own."""
    moments = lax.pmean(jnp.stack([x.mean((0, 1, 2)), (x * x).mean((0, 1, 2))]), AXIS)
    mean, square = checkpoint_name(moments, _COSTLY)
    variance = jnp.maximum(square - mean * mean, 0)
    gain = scale * lax.rsqrt(variance + epsilon)
    return affine(x, gain, bias - mean * gain), mean, variance


def _batch_norm_forward(x: FeatureMap, scale: Array, bias: Array, epsilon: float) -> tuple:
    y, mean, variance = _batch_norm.fun(x, scale, bias, epsilon)
    return (y, mean, variance), (x, scale, mean, lax.rsqrt(variance + epsilon))


def _batch_norm_backward(epsilon: float, saved: tuple, cotangents: tuple) -> tuple:
    (x, scale, mean, inverse_std), dy = saved, cotangents[0]
    d_bias = dy.sum((0, 1, 2))
    d_scale = ((dy * x).sum((0, 1, 2)) - mean * d_bias) * inverse_std
    offset, slope = lax.pmean(jnp.stack([d_bias, d_scale * inverse_std]), AXIS) / x[..., 0].size
    dx = (dy - affine(x, slope, offset - mean * slope)) * (scale * inverse_std)[None, None, None]
    return dx, d_scale, d_bias


_batch_norm.defvjp(_batch_norm_forward, _batch_norm_backward)


@jax.custom_vjp
def _max_pool(x: FeatureMap) -> FeatureMap:
    return _max_pool_forward(x)[0]


def _max_pool_forward(x: FeatureMap) -> tuple[FeatureMap, Array]:
    """Keeps only which corner won, so the input need not be stored."""
    a, b, c, d = (lax.slice(x, (0, i, j, 0), x.shape, (1, 2, 2, 1)) for i in (0, 1) for j in (0, 1))
    y = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    return y, jnp.where(a == y, 0.0, jnp.where(b == y, 1.0, jnp.where(c == y, 2.0, 3.0)))


def _max_pool_backward(winner: Array, dy: FeatureMap) -> tuple[FeatureMap]:
    batch, rows, columns, channels = dy.shape
    corners = jnp.arange(4.0).reshape(1, 1, 2, 1, 2, 1)
    dx = jnp.where(winner[:, :, None, :, None] == corners, dy[:, :, None, :, None], 0)
    return (dx.reshape(batch, 2 * rows, 2 * columns, channels),)


_max_pool.defvjp(_max_pool_forward, _max_pool_backward)
