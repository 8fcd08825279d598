"""Residual networks: He et al.'s (2016), and a shallow, wide design for short runs."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.config.models import ResNetConfig
from vit_jax.models.dropout import Seeds
from vit_jax.models.kernels import FeatureMap, Kernels
from vit_jax.models.layers import Conv, FeatureNorm
from vit_jax.models.stems import ConvUnit, Whitening


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions, or at depth 50 a bottleneck of 1x1, 3x3 and 1x1, plus the input."""

    config: ResNetConfig
    kernels: Kernels
    width: int
    stride: int
    train: bool

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        config, width, stride = self.config, self.width, self.stride
        activate = functools.partial(self.kernels.activate, config.activation)
        if config.depth == 50:
            y = activate(self._layer("1", x, width, 1, 1))
            y = activate(self._layer("2", y, width, 3, stride))
            y = self._layer("3", y, 4 * width, 1, 1)
        else:
            y = activate(self._layer("1", x, width, 3, stride))
            y = self._layer("2", y, width, 3, 1)

        if (stride > 1 or x.shape != y.shape) and config.shortcut == "project":
            x = self._layer("_shortcut", x, y.shape[-1], 1, stride)
        elif x.shape != y.shape:
            extra = y.shape[-1] - x.shape[-1]
            x = jax.lax.slice(x, (0, 0, 0, 0), x.shape, (1, stride, stride, 1))
            x = jnp.pad(x, [(0, 0)] * 3 + [(extra // 2, extra - extra // 2)])
        return activate(x + y)

    @nn.nowrap
    def _layer(self, suffix: str, x: FeatureMap, width: int, size: int, stride: int) -> FeatureMap:
        x = Conv(width, size, self.kernels, stride, size // 2, name=f"conv{suffix}")(x)
        norm = FeatureNorm(
            self.config.norm, self.config.epsilon, self.kernels, name=f"norm{suffix}"
        )
        return norm(x, self.train)


class ResNet(nn.Module):
    config: ResNetConfig
    kernels: Kernels

    @nn.compact
    def __call__(self, x: FeatureMap, seeds: Seeds = None) -> Float[Array, "batch width"]:
        config, kernels, train = self.config, self.kernels, seeds is not None
        size, stride = (7, 2) if config.stem == "imagenet" else (3, 1)
        width = config.stem_width or config.stage_widths[0]
        x = Conv(width, size, kernels, stride, size // 2, name="embedding")(x)
        x = FeatureNorm(config.norm, config.epsilon, kernels, name="norm")(x, train)
        x = kernels.activate(config.activation, x)
        if config.stem == "imagenet":
            x = kernels.max_pool(x, 3, 2, 1)

        block = kernels.wrap(ResidualBlock)
        for stage, (count, width) in enumerate(
            zip(config.blocks, config.stage_widths, strict=True)
        ):
            for index in range(count):
                stride = 2 if stage > 0 and index == 0 else 1
                x = block(config, kernels, width, stride, train, name=f"stage{stage}_{index}")(x)
                self.sow("intermediates", "layers", x)
        return x.mean(axis=(1, 2))


class PooledResNet(nn.Module):
    """Whitening, then three stages that each convolve, pool, and add one residual branch."""

    config: ResNetConfig
    kernels: Kernels

    @nn.compact
    def __call__(self, x: FeatureMap, seeds: Seeds = None) -> Float[Array, "batch width"]:
        config, kernels, train = self.config, self.kernels, seeds is not None
        x = kernels.activate(config.activation, Whitening(kernels, name="whitening")(x))
        for stage, width in enumerate(config.stage_widths):
            unit = functools.partial(
                ConvUnit, width, config.norm, config.activation, config.epsilon, kernels
            )
            y = x = unit(pool=True, name=f"stage{stage}_0")(x, train)
            for index in range(1, (config.depth - 2) // 3):
                y = unit(name=f"stage{stage}_{index}")(y, train)
            x += y
            self.sow("intermediates", "layers", x)
        # Maxima are large. Scaled down, they let the head share the norms' learning rate.
        return x.max(axis=(1, 2)) / 10
