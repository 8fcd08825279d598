"""The fields of SigLIP's image tower."""

import dataclasses
from typing import Literal, Self

import flax.linen as nn

from vit_jax.config.parsing import Count, Layers, Width
from vit_jax.models.family import Size
from vit_jax.models.layers import Activation
from vit_jax.models.siglip.model import ImageTower
from vit_jax.models.transformer import TransformerConfig
from vit_jax.models.vit.patches import PatchFamily


@dataclasses.dataclass(frozen=True)
class SigLIPConfig(TransformerConfig, PatchFamily):
    """The defaults are the base size."""

    kind: Literal["siglip"] = "siglip"
    width: Width = 768
    depth: Layers = 12
    heads: Count = 12
    activation: Activation = "gelu_tanh"
    patch_size: Count = 16
    pool: Literal["attention", "average", "both"] = "attention"
    normalize: bool = False
    """Gives the features unit length, so that the head takes cosines."""

    title = "SigLIP"

    @property
    def has_class_token(self) -> bool:
        return False

    def backbone(self, image_size: Size | None) -> nn.Module:
        return ImageTower(self, image_size)

    def poolings(self) -> dict[str, Self]:
        if self.pool == "average" or self.normalize:
            return super().poolings()
        return {
            "attention pooling": dataclasses.replace(self, pool="attention"),
            "attention pooling and mean patch": dataclasses.replace(self, pool="both"),
        }
