"""The primitive operations of the models, in their plain form.

A model computes through a `Kernels` object. `vit_jax.fast` has subclasses that compute the same
functions faster on one kind of hardware.
"""

import dataclasses
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float

Heads = Float[Array, "batch _length heads size"]
Mask = Bool[Array, "#batch #heads #queries keys"]
FeatureMap = Float[Array, "batch _height _width _channels"]


@dataclasses.dataclass(frozen=True)
class Kernels:
    dtype: Any = jnp.float32  # of products and activations; weights and statistics stay float32
    remat: bool = False  # recompute each block in the backward pass instead of storing it
    skip_unread_rows: bool = False  # in a ViT's last block, compute only the class token

    def wrap(self, block: type[nn.Module]) -> Any:
        """A block's class, as it keeps or recomputes its activations for the backward pass."""
        return nn.remat(block) if self.remat else block

    def dense(self, x: Float[Array, "*rows i"], kernel: Float[Array, "i o"]) -> Array:
        return x.astype(self.dtype) @ kernel.astype(self.dtype)

    def conv(self, x: FeatureMap, kernel: Array, stride: int, padding: int) -> FeatureMap:
        return lax.conv_general_dilated(
            x.astype(self.dtype),
            kernel.astype(self.dtype),
            window_strides=(stride, stride),
            padding=[(padding, padding)] * 2,
            dimension_numbers=("NHWC", "HWIO", "NHWC"),
        )

    def attend(self, query: Heads, key: Heads, value: Heads, mask: Mask | None) -> Heads:
        return jnp.einsum("bhqk,bkhd->bqhd", attention_weights(query, key, mask), value)

    def activate(self, name: str, x: Array) -> Array:
        if name == "relu":
            return jax.nn.relu(x)
        return jax.nn.gelu(x, approximate=name == "gelu_tanh")

    def layer_norm(self, x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
        return affine(standardize(x, (-1,), epsilon), scale, bias).astype(self.dtype)

    def batch_norm(
        self, x: FeatureMap, scale: Array, bias: Array, epsilon: float
    ) -> tuple[FeatureMap, Array, Array]:
        """Normalises by the batch's own mean and variance, and returns those as well."""
        x = x.astype(jnp.float32)
        mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
        gain = scale * lax.rsqrt(variance + epsilon)
        return affine(x, gain, bias - mean * gain).astype(self.dtype), mean, variance

    def max_pool(self, x: FeatureMap, window: int, stride: int, padding: int) -> FeatureMap:
        pads = ((0, 0), (padding, padding), (padding, padding), (0, 0))
        return lax.reduce_window(
            x, -jnp.inf, lax.max, (1, window, window, 1), (1, stride, stride, 1), pads
        )


def attention_weights(
    query: Heads, key: Heads, mask: Mask | None
) -> Float[Array, "batch heads queries keys"]:
    """softmax(QK^T / sqrt(d)), over the keys that `mask` allows."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key).astype(jnp.float32) / query.shape[-1] ** 0.5
    if mask is not None:
        scores = jnp.where(mask, scores, -1e30)  # finite, so a fully masked row gives no NaN
    return jax.nn.softmax(scores).astype(query.dtype)


def standardize(x: Array, axes: tuple[int, ...], epsilon: float) -> Array:
    """(x - mean) / sqrt(variance + epsilon), in float32."""
    x = x.astype(jnp.float32)
    x = x - x.mean(axes, keepdims=True)
    return x * lax.rsqrt(jnp.square(x).mean(axes, keepdims=True) + epsilon)


def affine(x: Array, scale: Array, bias: Array) -> Array:
    """x * scale + bias, along the last axis."""
    return x * jnp.broadcast_to(scale, x.shape) + jnp.broadcast_to(bias, x.shape)
