"""The Vision Transformer (Dosovitskiy et al., 2021). Its blocks are in ../transformer.py."""

from typing import TYPE_CHECKING

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models import positions
from vit_jax.models.layers import ACTIVATIONS, FeatureMap
from vit_jax.models.locality import Locality
from vit_jax.models.stems import ConvUnit, Whitening, paddings
from vit_jax.models.transformer import Dense, Stack

if TYPE_CHECKING:
    from vit_jax.models.vit.family import ViTConfig


class ViT(nn.Module):
    config: "ViTConfig"
    image_size: tuple[int, int] | None = None  # that the positions are for; None: the input's

    @nn.compact
    def __call__(self, images: FeatureMap, *, train: bool) -> Float[Array, "batch features"]:
        config, size = self.config, self.image_size or images.shape[1:3]
        patches = self.embed(images, config.patch_for(*size), train)
        batch, rows, columns, width = patches.shape
        z = patches.reshape(batch, rows * columns, width)

        if config.has_class_token:
            token = self.param("class_token", nn.initializers.zeros, (width,))
            z = jnp.concatenate([jnp.broadcast_to(token.astype(z.dtype), (batch, 1, width)), z], 1)
        if config.positions != "none":
            table = positions.resize(self.table(size), config.grid_for(*size), (rows, columns))
            z = z + table[None].astype(z.dtype)
        z = nn.Dropout(config.dropout, name="dropout")(z, deterministic=not train)

        locality = Locality((rows, columns), config.rotary, config.relative_bias, config.mlp_conv)
        z = Stack(config, locality, name="encoder")(z, train=train)

        y = z[:, 0] if config.has_class_token else z.mean(axis=1)
        if config.pool == "both":
            y = jnp.concatenate([y, z[:, 1:].mean(axis=1)], axis=-1)
        if config.pre_logits:
            y = jnp.tanh(Dense(config.pre_logits, name="pre_logits")(y))
        return y

    @nn.nowrap
    def embed(self, x: FeatureMap, patch: int, train: bool) -> FeatureMap:
        """One vector per patch. A convolution with a stride of its size is a linear map of each."""
        config = self.config
        if config.stem == "patches":
            return nn.Conv(config.width, (patch, patch), patch, "VALID", name="embedding")(x)
        x = ACTIVATIONS[config.activation](Whitening(name="whitening")(x))
        padding = paddings(config.small_kernels)

        def unit(x: FeatureMap, width: int, name: str, pool: bool = False) -> FeatureMap:
            options = "batch", config.activation, 1e-5, pool, next(padding)
            return ConvUnit(width, *options, name=f"stem{name}")(x, train=train)

        for index, width in enumerate((*config.stem_widths, config.width)):
            x = unit(x, width, f"{index}", pool=2**index < patch)
            if config.small_kernels and index < len(config.stem_widths):
                x = x + unit(unit(x, width, f"{index}_1"), width, f"{index}_2")
        return x

    @nn.nowrap
    def table(self, size: tuple[int, ...]) -> Float[Array, "tokens width"]:
        """The position embeddings: the class token's, if there is one, and then the patches'."""
        config, first = self.config, int(self.config.has_class_token)
        rows, columns = config.grid_for(*size)
        if config.positions == "sincos":
            return jnp.pad(positions.sincos((rows, columns), config.width), ((first, 0), (0, 0)))
        shape = (first + rows * columns, config.width)
        return self.param("positions", nn.initializers.normal(0.02), shape)
