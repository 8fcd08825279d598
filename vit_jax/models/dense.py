"""Heads that answer for every place in the picture: a decoder, and a memory of good patches."""

from collections.abc import Sequence
from typing import Any, ClassVar

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.models.layers import FeatureMap, gelu

FINE_STRIDE = 4  # the pixels that one place of the decoder's fine layers stands for, on each side
_SOFTNESS = 0.04  # the temperature of the softmax over good patches
_BLUR = 0.12  # the deviation of the Gaussian that smooths a defect map, as a share of its side
_NOISE = 0.3  # about what the largest of nine good patches scores
_FAINT = 0.7  # the most that a patch adds to the blur, so that a strong defect is not smeared


class DenseHead(nn.Module):
    """A head on the tokens of some blocks, counted from 1."""

    features: int
    blocks: tuple[int, ...] = ()

    reads_tokens: ClassVar[bool] = True

    @nn.nowrap
    def grids(self, features: Any) -> list[FeatureMap]:
        """Returns the blocks' tokens, each standardised, since their scales differ."""
        chosen = (features.blocks[n - 1].tokens.astype(jnp.float32) for n in self.blocks)
        return [nn.standardize(tokens) for tokens in chosen]


class Decoder(DenseHead):
    """A light segmentation decoder. It gives logits at half the picture's height and width.

    The tokens say what is there, and two convolutions on the picture itself say where its edges
    are. Joining the two is the idea of DeepLabv3+ (Chen et al., 2018).
    """

    width: int = 128
    fine_width: int = 48

    @nn.nowrap
    def select(self, features: Any, images: FeatureMap) -> tuple[FeatureMap, FeatureMap]:
        grids = self.grids(features)
        return joined(grids, grids[len(grids) // 2].shape[1:3]), images

    @nn.compact
    def __call__(self, tokens: FeatureMap, images: FeatureMap) -> FeatureMap:
        x = nn.Dense(self.width, name="reduce")(tokens)
        x = x + nn.Conv(self.width, (3, 3), name="mix")(gelu(nn.LayerNorm(name="mix_norm")(x)))
        x = gelu(nn.LayerNorm(name="coarse_norm")(x))
        coarse = depth_to_space(nn.Dense(4 * self.fine_width, name="expand")(x))

        side = 2 * FINE_STRIDE
        edges = nn.Conv(self.fine_width, (side, side), FINE_STRIDE, 2, name="edges")(images)
        edges = nn.Dense(self.fine_width, name="edge_mix")(nn.relu(edges))

        x = nn.relu(edges + resized(coarse, edges.shape[1:3]).astype(edges.dtype))
        x = x + nn.relu(nn.Conv(self.fine_width, (3, 3), name="refine")(x))
        last = nn.Dense(4 * self.features, kernel_init=nn.initializers.zeros, name="logits")
        return depth_to_space(last(x))


class Memory(DenseHead):
    """Gives each patch its distance from the nearest good patch, as PatchCore and AnomalyDINO do.

    Where good patches differ much from each other, as on edges, they give a new patch more slack.
    Distances are scaled so that a typical good patch has 0, and a photo at the threshold scores 1.
    The first output is that distance, and the second is the smoother map that a person is shown.
    """

    size: int = 8192  # the good patches that it holds
    width: int = 128  # of each block's part of a patch's descriptor

    @nn.nowrap
    def select(self, features: Any, images: FeatureMap) -> tuple[list[FeatureMap]]:
        return (self.grids(features),)

    @nn.compact
    def __call__(self, grids: Sequence[FeatureMap]) -> Float[Array, "batch rows columns 2"]:
        zeros = nn.initializers.zeros
        projections = [
            self.param(f"projection{n}", zeros, (grid.shape[-1], min(grid.shape[-1], self.width)))
            for n, grid in enumerate(grids)
        ]
        patches = descriptors(grids, projections)
        good = self.param("patches", zeros, (self.size, patches.shape[-1]))
        centre = self.param("centre", zeros, good.shape[1:])
        distances = excess_distances(
            patches - centre, good, self.param("slack", zeros, (self.size,))
        )
        typical, threshold = self.param("scale", zeros, (2,))
        distances = (distances - typical) / (threshold - typical)
        return jnp.stack([distances, smoothed(distances)], axis=-1)


def smoothed(distances: Float[Array, "batch rows columns"]) -> Float[Array, "batch rows columns"]:
    """Blurs a map, which brings out faint, wide defects. Peaks near the threshold stay sharp."""

    def blur(length: int) -> np.ndarray:
        offsets = np.arange(length) - np.arange(length)[:, None]
        weights = np.exp(-0.5 * np.square(offsets / (_BLUR * length)), dtype=np.float32)
        return weights / weights.sum(axis=0)

    widened = nn.max_pool(distances[..., None], (3, 3), padding="SAME")[..., 0] - _NOISE
    blurred = jnp.einsum(
        "brc,ry,cx->byx", jnp.minimum(widened, _FAINT), *map(blur, distances.shape[1:])
    )
    return jnp.maximum(blurred, jnp.minimum(distances, 3 * distances - 2))


def descriptors(grids: Sequence[FeatureMap], projections: Sequence[Any]) -> FeatureMap:
    """Returns each patch's descriptor: the projected tokens of all blocks, on the finest grid."""
    parts = [grid @ projection for grid, projection in zip(grids, projections, strict=True)]
    return joined(parts, parts[0].shape[1:3])


def nearest_distances(patches: Array, good: Array, excluded: Array | None = None) -> Array:
    """Returns each patch's Euclidean distance from the nearest good one that is not excluded."""
    return _distances(patches, _nearness(patches, good, excluded).max(-1))


def excess_distances(
    patches: Array, good: Array, slack: Array, excluded: Array | None = None
) -> Array:
    """Returns `nearest_distances`, less the slack of the nearest good patches.

    Their slack is averaged with softmax weights, so that a near tie cannot make the result jump.
    """
    nearness = _nearness(patches, good, excluded)
    nearest = nearness.max(-1, keepdims=True)
    weights = jnp.exp(jnp.maximum((nearness - nearest) / _SOFTNESS, -30))
    return _distances(patches, nearest[..., 0]) - (weights * slack).sum(-1) / weights.sum(-1)


def _nearness(patches: Array, good: Array, excluded: Array | None) -> Array:
    """Returns minus half of each squared distance, without the term of the new patch alone."""
    halves = jnp.square(good).sum(-1) / 2
    return patches @ good.T - (halves if excluded is None else jnp.where(excluded, jnp.inf, halves))


def _distances(patches: Array, nearness: Array) -> Array:
    return jnp.sqrt(jnp.maximum(jnp.square(patches).sum(-1) - 2 * nearness, 0))


def joined(grids: Sequence[FeatureMap], size: tuple[int, ...]) -> FeatureMap:
    return jnp.concatenate([resized(grid, size) for grid in grids], axis=-1)


def resized(x: FeatureMap, size: tuple[int, ...]) -> FeatureMap:
    return jax.image.resize(x, (x.shape[0], *size, x.shape[-1]), "linear")


def depth_to_space(x: FeatureMap) -> FeatureMap:
    """Turns each place into 2x2 places, with a quarter of its channels (Shi et al., 2016)."""
    batch, rows, columns, _ = x.shape
    blocks = x.reshape(batch, rows, columns, 2, 2, -1).swapaxes(2, 3)
    return blocks.reshape(batch, 2 * rows, 2 * columns, -1)
