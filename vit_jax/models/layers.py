"""Layers with parameters. They own the weights and leave the arithmetic to `Kernels`."""

import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array

from vit_jax.models.kernels import FeatureMap, Kernels, affine, standardize

_BATCH_NORM_MOMENTUM = 0.9


class Dense(nn.Module):
    features: int
    kernels: Kernels
    kernel_init: Any = nn.initializers.xavier_uniform()

    @nn.compact
    def __call__(self, x: Array) -> Array:
        kernel = self.param("kernel", self.kernel_init, (x.shape[-1], self.features))
        return _add_bias(self, self.kernels.dense(x, kernel))


class Conv(nn.Module):
    features: int
    size: int
    kernels: Kernels
    stride: int = 1
    padding: int = 0
    use_bias: bool = False
    kernel_init: Any = nn.initializers.he_normal()

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        shape = (self.size, self.size, x.shape[-1], self.features)
        kernel = self.param("kernel", self.kernel_init, shape)
        y = self.kernels.conv(x, kernel, self.stride, self.padding)
        return _add_bias(self, y) if self.use_bias else y


class LayerNorm(nn.Module):
    epsilon: float
    kernels: Kernels

    @nn.compact
    def __call__(self, x: Array) -> Array:
        return self.kernels.layer_norm(x, *_scale_and_bias(self, x), self.epsilon)


class FeatureNorm(nn.Module):
    """Normalises a feature map: `batch`, `group` (up to 32 groups), or `layer` (one group)."""

    kind: str
    epsilon: float
    kernels: Kernels

    @nn.compact
    def __call__(self, x: FeatureMap, train: bool) -> FeatureMap:
        scale, bias = _scale_and_bias(self, x)
        if self.kind == "batch":
            return self._batch_norm(x, scale, bias, train)
        groups = math.gcd(32, x.shape[-1]) if self.kind == "group" else 1
        y = standardize(x.reshape(*x.shape[:3], groups, -1), (1, 2, 4), self.epsilon)
        return affine(y.reshape(x.shape), scale, bias).astype(x.dtype)

    def _batch_norm(self, x: FeatureMap, scale: Array, bias: Array, train: bool) -> FeatureMap:
        mean = self.variable("batch_stats", "mean", jnp.zeros, x.shape[-1])
        variance = self.variable("batch_stats", "variance", jnp.ones, x.shape[-1])
        if not train:
            gain = scale * jax.lax.rsqrt(variance.value + self.epsilon)
            return affine(x, gain, bias - mean.value * gain).astype(x.dtype)
        y, *statistics = self.kernels.batch_norm(x, scale, bias, self.epsilon)
        for running, current in zip((mean, variance), statistics, strict=True):
            running.value += (1 - _BATCH_NORM_MOMENTUM) * (current - running.value)
        return y


def _scale_and_bias(module: nn.Module, x: Array) -> tuple[Array, Array]:
    shape = x.shape[-1:]
    return (
        module.param("scale", nn.initializers.ones, shape),
        module.param("bias", nn.initializers.zeros, shape),
    )


def _add_bias(module: nn.Module, y: Array) -> Array:
    bias = module.param("bias", nn.initializers.zeros, y.shape[-1:])
    return y + jnp.broadcast_to(bias.astype(y.dtype), y.shape)
