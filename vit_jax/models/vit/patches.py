"""What the families of Transformers on patches have in common: ViT, DINO and SigLIP."""

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import flax.linen as nn
import numpy as np
from jaxtyping import Array

from vit_jax.models import positions
from vit_jax.models.family import HeatMap, ImageFamily, Layout, Size, block_outputs
from vit_jax.models.tracing import Layer, Tree
from vit_jax.models.transformer import Block
from vit_jax.models.vit import analysis
from vit_jax.system.errors import UserError

log = logging.getLogger(__name__)


class PatchFamily(ImageFamily):
    patch_size: int
    width: int
    pool: str

    block_types = (Block,)
    antialias: ClassVar[bool] = False  # in resizing the positions, as the source libraries do

    @property
    def has_class_token(self) -> bool:
        """That the head reads."""
        return self.pool != "average"

    @property
    def reads_only_the_class_token(self) -> bool:
        return self.pool == "token"

    def patch_for(self, height: int, width: int) -> int:
        """The side of a patch, for images of this size."""
        if min(height, width) < self.patch_size:
            raise UserError(
                f"config.image_size must be at least the patch size, {self.patch_size}."
            )
        return self.patch_size

    def grid_for(self, height: int, width: int) -> tuple[int, int]:
        patch = self.patch_for(height, width)
        return height // patch, width // patch

    def position_table(self, backbone: Tree, size: Size) -> np.ndarray | None:
        return backbone.get("positions")

    def layout(self, layers: Sequence[Layer]) -> Layout:
        layout = super().layout(layers)
        if not self.reads_only_the_class_token:
            return layout
        last = layout.blocks[-1]  # its keys and values still come from every token
        names = ("attention", "attention_post_norm", "mlp_norm", "mlp", "mlp_post_norm")
        paths = (*((*last, name) for name in names), (*last[:-1], "norm"))
        return dataclasses.replace(layout, first_token_only=paths)

    def size_unit(self, image_size: Size) -> int:
        return self.patch_for(*image_size)

    def resized(self, params: Tree, old: Size, new: Size) -> tuple[Self, Tree]:
        patch = self.patch_for(*old)
        if old != new and (new[0] % patch or new[1] % patch):
            raise UserError(f"config.image_size must be a multiple of the patch size, {patch}.")
        backbone, grids = params["backbone"], [(h // patch, w // patch) for h, w in (old, new)]
        if "positions" in backbone and old != new:
            table = positions.resize(backbone["positions"], grids[0], grids[1], self.antialias)
            backbone = {**backbone, "positions": table}
            log.info("Resized the positions from %dx%d to %dx%d patches.", *grids[0], *grids[1])
        return self, {**params, "backbone": backbone}

    def poolings(self) -> dict[str, Self]:
        if not self.has_class_token:
            return super().poolings()
        pools = {"class token": "token", "class token and mean patch": "both"}
        return {name: dataclasses.replace(self, pool=x) for name, x in pools.items()}  # type: ignore[type-var]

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
        maps = [
            HeatMap("heads", f"Attention of {who}", heads),
            HeatMap("rollout", "attention rollout", inspected["rollout"]),
        ]
        if "pooling" in inspected:
            maps.append(HeatMap("pooling", "attention pooling", inspected["pooling"].mean(axis=0)))
        return maps

    def measures(self, params: Tree, images: np.ndarray, inspected: Any) -> dict[str, Any]:
        return analysis.measures(self, params["backbone"], images, inspected)
