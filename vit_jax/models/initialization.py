"""Starting weights that save a short run from learning what is known beforehand.

These run once, in NumPy, and replace some of the arrays that `Network.init` draws.
"""

from typing import Any

import numpy as np

from vit_jax.config.models import ModelConfig, ViTConfig
from vit_jax.models import positions

Weights = dict[str, np.ndarray]  # by path within the backbone, as in `embedding/kernel`

_NEIGHBOURS = ((0, 1), (1, 0), (0, -1), (-1, 0), (1, 1), (-1, -1), (1, -1), (-1, 1))


def structured_weights(config: ModelConfig, images: np.ndarray, seed: int) -> Weights:
    """The replacements that `config` asks for. `images` is a normalised training sample."""
    random = np.random.RandomState(seed)
    weights: Weights = {}
    if config.stem == "conv" or getattr(config, "design", None) == "pooled":
        filters = whitening(patches_of(images, 2), 5e-4)
        weights["whitening/filters"] = filters.reshape(2, 2, images.shape[-1], -1)
    if isinstance(config, ViTConfig):
        if config.whiten and config.stem == "patches":
            patch = config.patch_for(*images.shape[1:3])
            weights["embedding/kernel"] = _whitened_embedding(images, patch, config.width, random)
        if config.init == "mimetic":
            weights |= _mimetic(config, config.grid_for(*images.shape[1:3]), random)
    return {path: value.astype(np.float32) for path, value in weights.items()}


def whitening(patches: np.ndarray, epsilon: float) -> np.ndarray:
    """Principal directions, strongest first, each scaled to give about unit variance."""
    variances, directions = np.linalg.eigh(patches.T @ patches / len(patches))
    return (directions / np.sqrt(variances.clip(0) + epsilon))[:, ::-1]


def patches_of(images: np.ndarray, size: int) -> np.ndarray:
    count, height, width, channels = images.shape
    whole = images[:, : height - height % size, : width - width % size].astype(np.float64)
    cut = whole.reshape(count, height // size, size, width // size, size, channels)
    return cut.swapaxes(2, 3).reshape(-1, size * size * channels)


def _whitened_embedding(images: np.ndarray, patch: int, width: int, random: Any) -> np.ndarray:
    patches = patches_of(images, patch)
    directions = whitening(patches, 0.01)[:, :width]
    rotation = np.linalg.qr(random.randn(width, directions.shape[1]))[0].T
    kernel = directions @ rotation
    return (kernel / max((patches @ kernel).std(), 0.1)).reshape(patch, patch, -1, width)


def _mimetic(config: ViTConfig, grid: positions.Grid, random: Any) -> Weights:
    """Trockman and Kolter (2023): Wq Wk^T is about 0.7 (Z + I), and Wv Wo is 0.4 (Z - I)."""
    width, size = config.width, config.width // config.heads
    identity = np.eye(width)
    table = positions.sincos(grid, width, np.pi / 2, 2.5 * max(grid)).astype(np.float64)
    table = (table - table.mean(0)) / max(np.sqrt(table.var(0).mean()), 1e-6)

    def noise() -> np.ndarray:
        return random.randn(width, width) / np.sqrt(width)

    def scores(head: int) -> np.ndarray:
        product = 0.7 * (noise() + identity)
        if not config.local_init:
            return product
        # The scores are divided by sqrt(size), and the positions are half of a token's variance.
        local = _looking_at(_NEIGHBOURS[head % 8], table / np.sqrt(2), grid)
        return 0.3 * product + config.local_init * np.sqrt(size) * local

    weights = {}
    if config.positions == "learned":
        weights["positions"] = np.pad(table, ((int(config.pool != "average"), 0), (0, 0)))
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
    bump = np.exp(-np.square(places[:, None] + offset - places[None]).sum(-1) / 4)
    inverse = np.linalg.solve(table.T @ table + 0.3 * len(table) * np.eye(table.shape[1]), table.T)
    return inverse @ bump @ inverse.T


def _factors(matrix: np.ndarray, rank: int) -> tuple[np.ndarray, np.ndarray]:
    """L and R such that L R^T is the nearest matrix of that rank."""
    left, values, right = np.linalg.svd(matrix)
    root = np.sqrt(values[:rank])
    return left[:, :rank] * root, right[:rank].T * root
