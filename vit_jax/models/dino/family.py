"""DINO's fields. DINOv2 without registers is a plain ViT, and belongs to that family."""

import dataclasses
from typing import Annotated, Literal

import flax.linen as nn

from vit_jax.config.parsing import Count, FieldError, Layers, Positive, Rule, Width
from vit_jax.models.dino.model import Dino
from vit_jax.models.family import Size
from vit_jax.models.transformer import TransformerConfig
from vit_jax.models.vit.patches import PatchFamily


@dataclasses.dataclass(frozen=True)
class DinoConfig(TransformerConfig, PatchFamily):
    """The defaults are DINOv3 ViT-S/16."""

    kind: Literal["dino"] = "dino"
    width: Width = 384
    depth: Layers = 12
    heads: Count = 6
    activation: Literal["gelu", "gelu_tanh", "swiglu"] = "gelu"  # type: ignore[assignment]
    epsilon: Positive = 1e-5
    layer_scale: bool = True
    patch_size: Count = 16
    registers: Annotated[int, Rule(lambda x: 0 <= x <= 1024, "from 0 to 1,024")] = 4
    """More tokens beside the class token."""
    positions: Literal["learned", "rotary"] = "rotary"
    """DINOv2's, or DINOv3's."""
    rotary_base: Positive = 100.0
    pool: Literal["token", "average", "both"] = "token"

    antialias = True

    def check(self) -> None:
        super().check()
        if self.positions == "rotary" and self.width // self.heads % 4:
            raise FieldError("heads", "must leave each head a multiple of 4 features, to rotate.")

    @property
    def title(self) -> str:  # type: ignore[override]
        return "DINOv3" if self.positions == "rotary" else "DINOv2"

    def backbone(self, image_size: Size | None) -> nn.Module:
        return Dino(self, image_size)
