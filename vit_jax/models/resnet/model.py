"""Residual networks: He et al.'s (2016), and a shallow, wide design for short runs."""

import functools
from typing import TYPE_CHECKING

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.layers import ACTIVATIONS, FeatureMap, MaxPool, feature_norm
from vit_jax.models.stems import ConvUnit, Whitening, paddings

if TYPE_CHECKING:
    from vit_jax.models.resnet.family import ResNetConfig

Conv = functools.partial(nn.Conv, use_bias=False, kernel_init=nn.initializers.he_normal())


class ResidualBlock(nn.Module):
    """Two 3x3 convolutions, or a bottleneck of 1x1, 3x3 and 1x1, plus the input."""

    config: "ResNetConfig"
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        config, width, stride = self.config, self.width, self.stride
        activate = ACTIVATIONS[config.activation]

        def layer(suffix: str, x: FeatureMap, width: int, size: int, stride: int = 1) -> FeatureMap:
            x = Conv(width, (size, size), stride, size // 2, name=f"conv{suffix}")(x)
            return feature_norm(x, config.norm, config.epsilon, train, name=f"norm{suffix}")

        if config.has_bottlenecks:
            y = activate(layer("1", x, width, 1))
            y = activate(layer("2", y, width, 3, stride))
            y = layer("3", y, 4 * width, 1)
        else:
            y = activate(layer("1", x, width, 3, stride))
            y = layer("2", y, width, 3)

        if (stride > 1 or x.shape != y.shape) and config.shortcut == "project":
            x = layer("_shortcut", x, y.shape[-1], 1, stride)
        elif x.shape != y.shape:
            extra = y.shape[-1] - x.shape[-1]
            x = jax.lax.slice(x, (0, 0, 0, 0), x.shape, (1, stride, stride, 1))
            x = jnp.pad(x, [(0, 0)] * 3 + [(extra // 2, extra - extra // 2)])
        return activate(x + y)


class ResNet(nn.Module):
    config: "ResNetConfig"

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> Float[Array, "batch features"]:
        config = self.config
        size, stride = (7, 2) if config.stem == "imagenet" else (3, 1)
        width = config.stem_width or config.stage_widths[0]
        x = Conv(width, (size, size), stride, size // 2, name="embedding")(x)
        x = feature_norm(x, config.norm, config.epsilon, train, name="norm")
        x = ACTIVATIONS[config.activation](x)
        if config.stem == "imagenet":
            x = MaxPool(3, 2, 1)(x)

        for stage, width in enumerate(config.stage_widths):
            for index in range(config.blocks[stage]):
                stride = 2 if stage > 0 and index == 0 else 1
                block = ResidualBlock(config, width, stride, name=f"stage{stage}_{index}")
                x = block(x, train=train)
        return x.mean(axis=(1, 2))


class PooledResNet(nn.Module):
    """Whitening, then three stages that each convolve, pool, and add one residual branch.

    The design follows Keller Jordan's airbench.
    """

    config: "ResNetConfig"

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> Float[Array, "batch features"]:
        config = self.config
        x = ACTIVATIONS[config.activation](Whitening(name="whitening")(x))
        padding = paddings(config.small_kernels)
        for stage, width in enumerate(config.stage_widths):
            unit = functools.partial(
                ConvUnit, width, config.norm, config.activation, config.epsilon
            )
            y = x = unit(pool=True, padding=next(padding), name=f"stage{stage}_0")(x, train=train)
            for index in range(1, config.units_per_stage):
                y = unit(padding=next(padding), name=f"stage{stage}_{index}")(y, train=train)
            x = x + y
        # Maxima are large. Scaled down, they let the head share the norms' learning rate.
        return x.max(axis=(1, 2)) / 10
