"""A ViT with registers (Darcet et al., 2024), as in DINOv2 and DINOv3 (Siméoni et al., 2025).

Registers are learned tokens that nothing reads. The blocks use them to hold what concerns the whole
image, which would otherwise take over some patches of the background.
"""

from typing import TYPE_CHECKING

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models import positions
from vit_jax.models.layers import FeatureMap
from vit_jax.models.locality import Locality
from vit_jax.models.transformer import Stack

if TYPE_CHECKING:
    from vit_jax.models.dino.family import DinoConfig


class Dino(nn.Module):
    config: "DinoConfig"
    image_size: tuple[int, int] | None = None  # that the positions are for; None: the input's

    @nn.compact
    def __call__(self, images: FeatureMap, *, train: bool) -> Float[Array, "batch features"]:
        config, patch, normal = self.config, self.config.patch_size, nn.initializers.normal(0.02)
        patches = nn.Conv(config.width, (patch, patch), patch, "VALID", name="embedding")(images)
        batch, rows, columns, width = patches.shape
        z = patches.reshape(batch, rows * columns, width)

        prefix = self.param("class_token", normal, (width,))[None]
        if config.positions == "learned":
            stored = config.grid_for(*(self.image_size or images.shape[1:3]))
            table = self.param("positions", normal, (1 + stored[0] * stored[1], width))
            table = positions.resize(table, stored, (rows, columns), config.antialias)
            prefix, z = prefix + table[:1], z + table[None, 1:].astype(z.dtype)
        if config.registers:
            registers = self.param("registers", normal, (config.registers, width))
            prefix = jnp.concatenate([prefix, registers])
        z = jnp.concatenate(
            [jnp.broadcast_to(prefix.astype(z.dtype), (batch, *prefix.shape)), z], 1
        )

        base = config.rotary_base if config.positions == "rotary" else None
        z = Stack(config, Locality((rows, columns), axial_base=base), name="encoder")(
            z, train=train
        )

        if config.pool == "token":
            return z[:, 0]
        mean = z[:, len(prefix) :].mean(axis=1)
        return mean if config.pool == "average" else jnp.concatenate([z[:, 0], mean], axis=-1)
