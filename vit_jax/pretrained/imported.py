"""A model as its source stores it, and the changes that fit it to a new size or new classes."""

import dataclasses
import logging
import math
from collections.abc import Sequence

import jax
import numpy as np

from vit_jax.config.models import ViTConfig
from vit_jax.models.positions import Grid
from vit_jax.storage.card import ModelCard
from vit_jax.storage.checkpoints import Tree, by_path
from vit_jax.system.errors import UserError, listed

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Imported:
    origin: str
    card: ModelCard
    variables: Tree  # NumPy arrays; the head may be missing
    grid: Grid | None = None  # that the positions are stored for, if it is not the card's
    dtype: str = "auto"  # to compute in

    def fitted(
        self, image_size: int | None = None, class_names: Sequence[str] | None = None
    ) -> tuple[ModelCard, Tree]:
        """The card and the variables, at another resolution or with a new head if asked."""
        card, variables = self.card, jax.tree.map(lambda x: x, self.variables)
        params = variables["params"]
        if isinstance(card.model, ViTConfig):
            old = self.grid or card.model.grid_for(*card.image_size)
            patch = card.model.patch_for(*card.image_size)
            model = dataclasses.replace(card.model, patch_size=patch, sequence_length=None)
            card = dataclasses.replace(card, model=model)
            if image_size and image_size % patch:
                raise UserError(f"config.image_size must be a multiple of the patch size, {patch}.")
        if image_size:
            card = dataclasses.replace(card, preprocessing=card.preprocessing.resized(image_size))
        if isinstance(card.model, ViTConfig) and "positions" in params["backbone"]:
            table, new = params["backbone"]["positions"], card.model.grid_for(*card.image_size)
            if new != old:
                params["backbone"]["positions"] = resize_positions(table, old, new)
                log.info("Resized the positions from %dx%d to %dx%d patches.", *old, *new)

        if class_names is not None and tuple(class_names) != card.class_names:
            log.info(
                f"Reset the head, from {len(card.class_names):,} to {len(class_names):,} classes."
            )
            card = dataclasses.replace(card, class_names=tuple(class_names))
            params.pop("head", None)
        shapes = card.shapes()
        zeros = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), shapes["params"]["head"])
        params.setdefault("head", zeros)
        self._require_shapes(variables, shapes)
        return card, variables

    def _require_shapes(self, variables: Tree, shapes: Tree) -> None:
        have, need = (
            {k: x.shape for k, x in by_path(tree).items()} for tree in (variables, shapes)
        )
        if wrong := sorted(k for k in have | need if have.get(k) != need.get(k)):
            lines = [f"{k} is {have.get(k, 'missing')}, not {need.get(k, 'wanted')}" for k in wrong]
            raise UserError(
                f"The weights of {self.origin} do not fit its config:" + listed(lines, 4)
            )


def square_grid(patches: int, origin: str) -> Grid:
    side = math.isqrt(patches)
    if side * side != patches:
        raise UserError(f"{origin} has positions for {patches} patches, which is no square grid.")
    return side, side


def resize_positions(table: np.ndarray, old: Grid, new: Grid) -> np.ndarray:
    """Bicubic, as PyTorch and so transformers compute it. A class token's row stays."""
    token, patches = np.split(table, [len(table) - math.prod(old)])
    rows, columns = map(_bicubic, old, new)
    resized = np.einsum("yh,hwd,xw->yxd", rows, patches.reshape(*old, -1), columns, optimize=True)
    return np.concatenate([token, resized.reshape(-1, table.shape[-1])], dtype=np.float32)


def _bicubic(old: int, new: int) -> np.ndarray:
    """Keys' kernel with a = -0.75, between pixel centres, with the edge repeated."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    d, a = np.abs(taps - centres[:, None]), -0.75
    weights = np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix
