"""The ViT's fields and published sizes, and what the rest of the package needs to know of it."""

import dataclasses
import logging
import math
from collections.abc import Sequence
from typing import Any, Literal, Self

import flax.linen as nn
import numpy as np
from jaxtyping import Array

from vit_jax.config.parsing import Count, FieldError, NonNegative, Width
from vit_jax.models import positions, stems
from vit_jax.models.family import HeatMap, ImageFamily, Layout, Size, Weights, block_outputs
from vit_jax.models.tracing import Layer, Tree
from vit_jax.models.transformer import Block, TransformerConfig
from vit_jax.models.vit import analysis, initialization
from vit_jax.models.vit.model import ViT
from vit_jax.system.errors import UserError

_SIZES = {  # width, depth, heads
    "Ti": (192, 12, 3),
    "S": (384, 12, 6),
    "B": (768, 12, 12),
    "L": (1024, 24, 16),
    "H": (1280, 32, 16),
}

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class ViTConfig(TransformerConfig, ImageFamily):
    kind: Literal["vit"] = "vit"
    patch_size: Count = 4
    sequence_length: Count | None = None  # the number of patches; overrides patch_size
    stem: Literal["patches", "conv"] = "patches"
    stem_widths: tuple[Width, ...] = (64,)  # of the conv stem's layers before its last
    pool: Literal["token", "average", "both"] = "token"
    pre_logits: Width | None = None  # the width of a tanh layer before the head
    positions: Literal["learned", "sincos", "none"] = "learned"
    init: Literal["standard", "mimetic"] = "standard"
    local_init: NonNegative = 0.0  # how strongly each head starts out looking at one neighbour
    whiten: bool = False  # start the patch embedding as a whitening of the training patches
    rotary: bool = False  # this and the next two are in ../locality.py
    relative_bias: bool = False
    mlp_conv: bool = False

    title = "ViT"
    block_types = (Block,)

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
    def has_class_token(self) -> bool:
        return self.pool != "average"

    def patch_for(self, height: int, width: int) -> int:
        """The side of a patch, for images of this size."""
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

    def grid_for(self, height: int, width: int) -> tuple[int, int]:
        patch = self.patch_for(height, width)
        return height // patch, width // patch

    def backbone(self, image_size: Size | None) -> nn.Module:
        return ViT(self, image_size)

    def layout(self, layers: Sequence[Layer]) -> Layout:
        layout = dataclasses.replace(super().layout(layers), fixed=(stems.WHITENING,))
        if self.pool != "token" or self.mlp_conv:
            return layout
        last = layout.blocks[-1]  # its keys and values still come from every token
        names = ("attention", "attention_post_norm", "mlp_norm", "mlp", "mlp_post_norm")
        paths = (*((*last, name) for name in names), (*last[:-1], "norm"))
        return dataclasses.replace(layout, first_token_only=paths)

    def size_unit(self, image_size: Size) -> int:
        return self.patch_for(*image_size)

    def initial_weights(self, images: np.ndarray, seed: int) -> Weights:
        return initialization.initial_weights(self, images, seed)

    def resized(self, params: Tree, old: Size, new: Size) -> tuple[Self, Tree]:
        patch = self.patch_for(*old)
        if new[0] % patch or new[1] % patch:
            raise UserError(f"config.image_size must be a multiple of the patch size, {patch}.")
        config = dataclasses.replace(self, patch_size=patch, sequence_length=None)
        grids, backbone = (config.grid_for(*old), config.grid_for(*new)), params["backbone"]
        if "positions" in backbone and old != new:
            backbone = {**backbone, "positions": positions.resize(backbone["positions"], *grids)}
            log.info("Resized the positions from %dx%d to %dx%d patches.", *grids[0], *grids[1])
        return config, {**params, "backbone": backbone}

    def poolings(self) -> dict[str, Self]:
        if not self.has_class_token or self.pre_logits:
            return super().poolings()
        return {
            "class token": dataclasses.replace(self, pool="token"),
            "class token and mean patch": dataclasses.replace(self, pool="both"),
        }

    def feature_maps(
        self, network: nn.Module, variables: Tree, images: Array, layout: Layout
    ) -> list[Array]:
        rows, columns = self.grid_for(*images.shape[1:3])
        outputs = block_outputs(network, variables, images, layout)[1]
        return [z[:, -rows * columns :].reshape(len(z), rows, columns, -1) for z in outputs]

    def inspect(
        self, network: nn.Module, variables: Tree, images: Array, layout: Layout
    ) -> dict[str, Any]:
        return analysis.inspect(self, network, variables, images, layout)

    def heat_maps(self, inspected: dict[str, np.ndarray]) -> list[HeatMap]:
        who = "the class token" if self.has_class_token else "all patches, on average"
        heads = analysis.as_read(self, inspected["attention"], inspected["rollout"].shape)
        return [
            HeatMap("heads", f"Attention of {who}", heads),
            HeatMap("rollout", "attention rollout", inspected["rollout"]),
        ]

    def measures(self, params: Tree, images: np.ndarray, inspected: Any) -> dict[str, Any]:
        return analysis.measures(self, params["backbone"], images, inspected)
