"""A backbone of any image family, with a linear head."""

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float

from vit_jax.models.layers import FeatureMap


class Network(nn.Module):
    backbone: nn.Module  # (images, *, train) -> pooled features
    outputs: int

    @nn.compact
    def __call__(self, images: FeatureMap, train: bool = False) -> Float[Array, "batch outputs"]:
        """Takes normalised images. Training needs a `dropout` key if the model has dropout."""
        features = self.backbone(images, train=train)
        zeros = nn.initializers.zeros
        return nn.Dense(self.outputs, dtype=jnp.float32, kernel_init=zeros, name="head")(features)
