"""ConvNeXt (Liu et al., 2022): a Transformer's block, with a convolution in place of attention."""

import functools
from typing import TYPE_CHECKING

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.layers import FeatureMap, gelu
from vit_jax.models.transformer import Dense, LayerNorm

if TYPE_CHECKING:
    from vit_jax.models.convnext.family import ConvNeXtConfig


class ConvNeXtBlock(nn.Module):
    config: "ConvNeXtConfig"
    skip_rate: float  # of stochastic depth

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        config, width = self.config, x.shape[-1]
        y = nn.Conv(width, (7, 7), feature_group_count=width, name="depthwise")(x)
        y = gelu(Dense(4 * width, name="up")(LayerNorm(config.epsilon, name="norm")(y)))
        if config.response_norm:
            y = ResponseNorm(name="response_norm")(y)
        y = Dense(width, name="down")(y)
        if config.layer_scale:
            scale = self.param("scale", nn.initializers.constant(1e-6), (width,))
            y = y * scale[None, None, None].astype(y.dtype)
        return x + nn.Dropout(self.skip_rate, broadcast_dims=(1, 2, 3), name="skip")(y, not train)


class ResponseNorm(nn.Module):
    """ConvNeXt V2's (Woo et al., 2023): it favours the channels that respond more than others."""

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        shape, zeros = x.shape[-1:], nn.initializers.zeros
        scale, bias = (
            self.param(name, zeros, shape)[None, None, None] for name in ("scale", "bias")
        )
        response = jnp.sqrt(jnp.square(x).sum(axis=(1, 2), keepdims=True) + 1e-20)
        relative = response / (response.mean(axis=-1, keepdims=True) + 1e-6)
        return (x + scale * relative * x + bias).astype(x.dtype)


class ConvNeXt(nn.Module):
    config: "ConvNeXtConfig"

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> Float[Array, "batch features"]:
        config, norm = self.config, functools.partial(LayerNorm, self.config.epsilon)
        x = norm(name="norm0")(nn.Conv(config.widths[0], (4, 4), 4, "VALID", name="embedding")(x))
        for stage, (width, blocks) in enumerate(
            zip(config.widths, config.stage_blocks, strict=True)
        ):
            if stage:
                x = norm(name=f"norm{stage}")(x)
                x = nn.Conv(width, (2, 2), 2, "VALID", name=f"shrink{stage}")(x)
            for index in range(blocks):
                depth = (sum(config.stage_blocks[:stage]) + index) / max(config.depth - 1, 1)
                name = f"stage{stage}_{index}"
                x = ConvNeXtBlock(config, config.stochastic_depth * depth, name=name)(
                    x, train=train
                )
        return LayerNorm(config.last_epsilon, name="norm")(x.mean(axis=(1, 2)))
