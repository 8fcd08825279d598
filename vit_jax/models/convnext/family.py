"""ConvNeXt's fields."""

import dataclasses
from typing import Any, Literal

import flax.linen as nn

from vit_jax.config.parsing import FieldError, Fraction, Layers, Positive, Width
from vit_jax.models.convnext.model import ConvNeXt, ConvNeXtBlock
from vit_jax.models.convolutional import ConvolutionalFamily
from vit_jax.models.family import Size
from vit_jax.system.errors import UserError


@dataclasses.dataclass(frozen=True)
class ConvNeXtConfig(ConvolutionalFamily):
    """The defaults are ConvNeXt-T."""

    kind: Literal["convnext"] = "convnext"
    widths: tuple[Width, ...] = (96, 192, 384, 768)
    stage_blocks: tuple[Layers, ...] = (3, 3, 9, 3)
    layer_scale: bool = True
    response_norm: bool = False
    """V2 has it in place of `layer_scale`."""
    epsilon: Positive = 1e-6
    last_epsilon: Positive = 1e-6
    """Of the norm after pooling."""
    stochastic_depth: Fraction = 0.0

    title = "ConvNeXt"
    block_types = (ConvNeXtBlock,)

    def check(self) -> None:
        if not self.widths or len(self.widths) != len(self.stage_blocks):
            raise FieldError("widths", "must have one value for each of model.stage_blocks.")

    @property
    def depth(self) -> int:
        return sum(self.stage_blocks)

    def check_network(self, network: nn.Module, image: Any, outputs: int) -> None:
        if min(image.shape[1:3]) < (least := self.size_unit(image.shape[1:3])):
            raise UserError(f"config.image_size must be at least {least} for this ConvNeXt.")

    def size_unit(self, image_size: Size) -> int:
        return 2 ** (len(self.widths) + 1)

    def backbone(self, image_size: Size | None) -> nn.Module:
        return ConvNeXt(self)
