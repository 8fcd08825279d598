"""The Vision Transformer (Dosovitskiy et al., 2021)."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.config.models import ViTConfig
from vit_jax.models import positions
from vit_jax.models.blocks import Stack
from vit_jax.models.dropout import Dropout, Seeds
from vit_jax.models.kernels import FeatureMap, Kernels
from vit_jax.models.layers import Conv, Dense
from vit_jax.models.stems import ConvUnit, Whitening


class ViT(nn.Module):
    config: ViTConfig
    image_size: tuple[int, int]  # that the positions are stored for; other sizes interpolate them
    kernels: Kernels

    @nn.compact
    def __call__(self, images: FeatureMap, seeds: Seeds = None) -> Float[Array, "batch width"]:
        config = self.config
        patches = self._embed(images, train=seeds is not None)
        batch, rows, columns, width = patches.shape
        z = patches.reshape(batch, rows * columns, width)

        has_token = config.pool != "average"
        if has_token:
            token = self.param("class_token", nn.initializers.zeros, (width,))
            z = jnp.concatenate([jnp.broadcast_to(token.astype(z.dtype), (batch, 1, width)), z], 1)
        if config.positions != "none":
            z += self._positions((rows, columns), has_token)[None].astype(z.dtype)
        z = Dropout(config.dropout, name="dropout")(z, seeds)
        self.sow("intermediates", "tokens", z)

        wanted = 1 if config.pool == "token" and self.kernels.skip_unread_rows else None
        z = Stack(config, self.kernels, wanted, name="encoder")(z, seeds)
        y = z[:, 0] if has_token else z.mean(axis=1)
        if config.pool == "both":
            y = jnp.concatenate([y, z[:, 1:].mean(axis=1)], axis=-1)
        if config.pre_logits:
            y = jnp.tanh(Dense(config.pre_logits, self.kernels, name="pre_logits")(y))
        return y

    @nn.nowrap
    def _embed(self, x: FeatureMap, train: bool) -> FeatureMap:
        """One vector a patch."""
        config, kernels = self.config, self.kernels
        patch = config.patch_for(*self.image_size)
        if config.stem == "patches":
            init = nn.initializers.lecun_normal()
            return Conv(config.width, patch, kernels, patch, 0, True, init, name="embedding")(x)
        x = kernels.activate(config.activation, Whitening(kernels, name="whitening")(x))
        for index, width in enumerate((*config.stem_widths, config.width)):
            pool = 2**index < patch
            unit = ConvUnit(
                width, "batch", config.activation, 1e-5, kernels, pool, name=f"stem{index}"
            )
            x = unit(x, train)
        return x

    @nn.nowrap
    def _positions(self, grid: positions.Grid, has_token: bool) -> Float[Array, "tokens width"]:
        config, first = self.config, int(has_token)
        stored = config.grid_for(*self.image_size)
        if config.positions == "sincos":
            table = jnp.pad(positions.sincos(stored, config.width), ((first, 0), (0, 0)))
        else:
            shape = (first + stored[0] * stored[1], config.width)
            table = self.param("positions", nn.initializers.normal(0.02), shape)
        return jnp.concatenate([table[:first], positions.resize(table[first:], stored, grid)])
