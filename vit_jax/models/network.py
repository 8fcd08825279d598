"""A backbone of either family, with a linear head."""

from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp

from vit_jax.config.models import ModelConfig, ViTConfig
from vit_jax.models.dropout import Seeds
from vit_jax.models.kernels import FeatureMap, Kernels
from vit_jax.models.layers import Dense
from vit_jax.models.resnet import PooledResNet, ResNet
from vit_jax.models.vit import ViT


class Output(NamedTuple):
    """JAX arrays, or NumPy arrays once they are on the host."""

    logits: Any
    features: Any


class Network(nn.Module):
    config: ModelConfig
    classes: int
    image_size: tuple[int, int]
    kernels: Kernels = Kernels()

    @nn.compact
    def __call__(self, images: FeatureMap, seeds: Seeds = None) -> Output:
        """Trains when given `seeds`, one an example, and evaluates without them."""
        backbone: nn.Module
        if isinstance(self.config, ViTConfig):
            backbone = ViT(self.config, self.image_size, self.kernels, name="backbone")
        else:
            design = PooledResNet if self.config.design == "pooled" else ResNet
            backbone = design(self.config, self.kernels, name="backbone")
        features = backbone(images, seeds).astype(jnp.float32)
        head = Dense(self.classes, Kernels(), nn.initializers.zeros, name="head")
        return Output(head(features), features)
