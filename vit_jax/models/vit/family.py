"""The ViT's fields and published sizes, and what the rest of the package needs to know of it."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Literal, Self

import flax.linen as nn
import numpy as np

from vit_jax.config.parsing import Count, FieldError, NonNegative, Width
from vit_jax.models import positions, stems
from vit_jax.models.family import ImageFamily, Layout, Size, Weights
from vit_jax.models.tracing import Layer, Tree
from vit_jax.models.transformer import TransformerConfig
from vit_jax.models.vit import initialization
from vit_jax.models.vit.model import ViT
from vit_jax.models.vit.patches import PatchFamily
from vit_jax.system.errors import UserError

_SIZES = {  # width, depth, heads
    "Ti": (192, 12, 3),
    "S": (384, 12, 6),
    "B": (768, 12, 12),
    "L": (1024, 24, 16),
    "H": (1280, 32, 16),
}


@dataclasses.dataclass(frozen=True)
class ViTConfig(TransformerConfig, PatchFamily):
    kind: Literal["vit"] = "vit"
    patch_size: Count = 4
    """Must divide both sides of the image."""
    sequence_length: Count | None = None
    """The number of patches; overrides `patch_size`."""
    stem: Literal["patches", "conv"] = "patches"
    """`conv` is whitening, then convolutions with pooling and BatchNorm."""
    stem_widths: tuple[Width, ...] = (64,)
    """Of the conv stem's layers before its last."""
    pool: Literal["token", "average", "both"] = "token"
    """The class token, the mean of the patches, or both side by side."""
    pre_logits: Width | None = None
    """The width of a tanh layer before the head."""
    positions: Literal["learned", "sincos", "none"] = "learned"
    init: Literal["standard", "mimetic"] = "standard"
    """`mimetic` also starts learned positions as sine-cosine waves."""
    local_init: NonNegative = 0.0
    """With `relative_bias` or `mimetic`: how strongly each head starts out looking at one
    neighbouring patch."""
    whiten: bool = False
    """Starts the patch embedding as a whitening of the training patches."""
    rotary: bool = False
    """Turns half of each head's queries and keys by the patch's place."""
    relative_bias: bool = False
    """Adds a learned score for each head and each offset between two patches, up to 7 apart."""
    mlp_conv: bool = False
    """Adds a depthwise 3x3 convolution inside each feed-forward layer."""
    small_kernels: bool = False
    """Conv stem only: 2x2 kernels, and a residual branch of two after each layer but the last."""

    title = "ViT"

    def check(self) -> None:
        super().check()
        if self.width % 4 and (self.positions == "sincos" or self.init == "mimetic"):
            raise FieldError("width", "must be a multiple of 4 for sine-cosine positions.")
        has_places = self.relative_bias or (self.init, self.positions) == ("mimetic", "learned")
        if self.local_init and not has_places:
            raise FieldError(
                "local_init",
                "needs relative_bias, or else mimetic init and learned positions. Set it to 0.",
            )

    @classmethod
    def sizes(cls) -> dict[str, Self]:
        return super().sizes() | {
            f"ViT-{size}/{patch}": cls(width, depth, heads, patch_size=patch)
            for size, (width, depth, heads) in _SIZES.items()
            for patch in (14, 16, 32)
        }

    @property
    def reads_only_the_class_token(self) -> bool:
        return self.pool == "token" and not self.mlp_conv

    def patch_for(self, height: int, width: int) -> int:
        if self.sequence_length is None:
            patch, field = self.patch_size, "patch_size"
        else:
            patch = max(1, math.isqrt(height * width // self.sequence_length))
            field = "sequence_length"
        sides = [side for side in range(1, height + 1) if height % side == width % side == 0]
        choices = {s if field == "patch_size" else height * width // s**2: s for s in sides}
        if getattr(self, field) not in choices:
            raise UserError(
                f"config.model.{field} ({getattr(self, field)}) does not cut {height}x{width} "
                f"images into whole square patches. Choose from {sorted(choices)}."
            )
        halvings = len(self.stem_widths) + 1
        if self.stem == "conv" and patch not in [2**n for n in range(halvings + 1)]:
            raise UserError(
                f"config.model.{field} gives patches of {patch}, but each layer of the conv stem "
                f"halves the image: use a power of two up to {2**halvings}, or more stem_widths."
            )
        return patch

    def position_table(self, backbone: Tree, size: Size) -> np.ndarray | None:
        if self.positions == "sincos":
            return positions.sincos(self.grid_for(*size), self.width)
        return super().position_table(backbone, size)

    def backbone(self, image_size: Size | None) -> nn.Module:
        return ViT(self, image_size)

    def layout(self, layers: Sequence[Layer]) -> Layout:
        return dataclasses.replace(super().layout(layers), fixed=(stems.WHITENING,))

    def initial_weights(self, images: np.ndarray, seed: int) -> Weights:
        return initialization.initial_weights(self, images, seed)

    def resized(self, params: Tree, old: Size, new: Size) -> tuple[Self, Tree]:
        config = dataclasses.replace(self, patch_size=self.patch_for(*old), sequence_length=None)
        return config, super().resized(params, old, new)[1]

    def poolings(self) -> dict[str, Self]:
        return ImageFamily.poolings(self) if self.pre_logits else super().poolings()
