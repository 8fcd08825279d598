"""Starting weights that save a short run from learning what is known beforehand.

These run once, in NumPy, and replace some of the arrays that `Network.init` draws.
"""

from typing import TYPE_CHECKING, Any

import numpy as np

from vit_jax.models import locality, positions
from vit_jax.models.family import Weights
from vit_jax.models.stems import patches_of, whitening, whitening_filters

if TYPE_CHECKING:
    from vit_jax.models.vit.family import ViTConfig

_NEIGHBOURS = ((0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (-1, -1), (1, -1), (-1, 1))


def initial_weights(config: "ViTConfig", images: np.ndarray, seed: int) -> Weights:
    random, size = np.random.RandomState(seed), images.shape[1:3]
    weights: Weights = {}
    if config.stem == "conv":
        weights["whitening/filters"] = whitening_filters(images)
    elif config.whiten:
        patch = config.patch_for(*size)
        weights["embedding/kernel"] = _whitened_embedding(images, patch, config.width, random)
    if config.init == "mimetic":
        weights |= _mimetic(config, config.grid_for(*size), random)
    if config.relative_bias:
        table = config.local_init / locality.GAIN * _bumps(config.heads)
        weights |= {
            f"encoder/block{n}/attention/relative/table": table for n in range(config.depth)
        }
    return weights


def _bumps(heads: int) -> np.ndarray:
    """[heads, offset down, offset across]: for each head, a bump of height 1 at its neighbour."""
    reach = np.arange(-locality.REACH, locality.REACH + 1)
    offsets = np.stack(np.meshgrid(reach, reach, indexing="ij"), axis=-1)
    return np.stack([_bump(offsets - _NEIGHBOURS[head % 8]) for head in range(heads)])


def _bump(offsets: np.ndarray) -> np.ndarray:
    return np.exp(-np.square(offsets).sum(-1) / 4)


def _whitened_embedding(images: np.ndarray, patch: int, width: int, random: Any) -> np.ndarray:
    patches = patches_of(images, patch)
    directions = whitening(patches, 0.01)[:, :width]
    rotation = np.linalg.qr(random.randn(width, directions.shape[1]))[0].T
    kernel = directions @ rotation
    return (kernel / max((patches @ kernel).std(), 0.1)).reshape(patch, patch, -1, width)


def _mimetic(config: "ViTConfig", grid: positions.Grid, random: Any) -> Weights:
    """Trockman and Kolter (2023): Wq Wk^T is about 0.7 (Z + I), and Wv Wo is 0.4 (Z - I)."""
    width, size = config.width, config.width // config.heads
    identity = np.eye(width)
    table = positions.sincos(grid, width, np.pi / 2, 2.5 * max(grid)).astype(np.float64)
    table = (table - table.mean(0)) / max(np.sqrt(table.var(0).mean()), 1e-6)

    def noise() -> np.ndarray:
        return random.randn(width, width) / np.sqrt(width)

    def scores(head: int) -> np.ndarray:
        product = 0.7 * (noise() + identity)
        if config.relative_bias or not config.local_init:
            return product
        # The scores are divided by sqrt(size), and the positions are half of a token's variance.
        local = _looking_at(_NEIGHBOURS[head % 8], table / np.sqrt(2), grid)
        return 0.3 * product + config.local_init * np.sqrt(size) * local

    weights = {}
    if config.positions == "learned":
        weights["positions"] = np.pad(table, ((int(config.has_class_token), 0), (0, 0)))
    for block in range(config.depth):
        heads = [_factors(scores(head), size) for head in range(config.heads)]
        query, key = (np.concatenate(parts, axis=1) for parts in zip(*heads, strict=True))
        value, out = _factors(0.4 * (noise() - identity), width)
        for name, kernel in {"query": query, "key": key, "value": value, "out": out.T}.items():
            weights[f"encoder/block{block}/attention/{name}/kernel"] = kernel
    return weights


def _looking_at(offset: tuple[int, int], table: np.ndarray, grid: positions.Grid) -> np.ndarray:
    """A matrix A, by ridge regression, such that P A P^T is a bump around the patch at `offset`."""
    places = np.mgrid[: grid[0], : grid[1]].reshape(2, -1).T
    bump = _bump(places[:, None] + offset - places[None])
    inverse = np.linalg.solve(table.T @ table + 0.3 * len(table) * np.eye(table.shape[1]), table.T)
    return inverse @ bump @ inverse.T


def _factors(matrix: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """L and R such that L R^T is the nearest matrix of that rank."""
    left, values, right = np.linalg.svd(matrix)
    root = np.sqrt(values[:rank])
    return left[:, :rank] * root, right[:rank].T * root
