"""MobileNetV4's fields. Its blocks were found by a search, so they are listed one by one."""

import dataclasses
from typing import Literal

import flax.linen as nn

from vit_jax.config.parsing import Count, Whole, Width
from vit_jax.models.convolutional import ConvolutionalFamily
from vit_jax.models.family import Size
from vit_jax.models.mobilenet.model import MobileBlock, MobileNet


@dataclasses.dataclass(frozen=True)
class BlockShape:
    kind: Literal["conv", "fused", "universal"]
    width: Width
    size: Whole  # of the main kernel; 0: a universal block has none
    hidden: Whole = 0
    first_size: Whole = 0  # of a universal block's first kernel; 0: none
    stride: Count = 1


_SMALL = (
    BlockShape("conv", 32, 3, stride=2),
    BlockShape("conv", 32, 1),
    BlockShape("conv", 96, 3, stride=2),
    BlockShape("conv", 64, 1),
    BlockShape("universal", 96, 5, 192, 5, stride=2),
    *[BlockShape("universal", 96, 3, 192)] * 4,
    BlockShape("universal", 96, 0, 384, 3),
    BlockShape("universal", 128, 3, 576, 3, stride=2),
    BlockShape("universal", 128, 5, 512, 5),
    BlockShape("universal", 128, 5, 512),
    BlockShape("universal", 128, 5, 384),
    *[BlockShape("universal", 128, 3, 512)] * 2,
    BlockShape("conv", 960, 1),
)


@dataclasses.dataclass(frozen=True)
class MobileNetConfig(ConvolutionalFamily):
    """The defaults are MobileNetV4-Conv-S."""

    kind: Literal["mobilenet"] = "mobilenet"
    stem_width: Width = 32
    blocks: tuple[BlockShape, ...] = _SMALL
    """Each block's kind, widths, kernel sizes and stride."""
    last_width: Width = 1280

    title = "MobileNetV4"
    block_types = (MobileBlock,)

    def backbone(self, image_size: Size | None) -> nn.Module:
        return MobileNet(self)
