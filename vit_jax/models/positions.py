"""Position embeddings, for a row of tokens and for a grid of patches."""

import jax
import numpy as np
from jaxtyping import Array, Float

Grid = tuple[int, int]


def sinusoidal(length: int, width: int) -> np.ndarray:
    """PE[p, 2i] = sin(p / 10000^(2i / width)), and PE[p, 2i + 1] is the cosine."""
    angles = np.arange(length)[:, None] * 10_000.0 ** -(np.arange(0, width, 2) / width)
    return np.stack([np.sin(angles), np.cos(angles)], -1).reshape(length, width).astype(np.float32)


def sincos(grid: Grid, width: int, fastest: float = 1.0, ratio: float = 10_000.0) -> np.ndarray:
    """[sin x, cos x, sin y, cos y] for each patch, at rates from `fastest` down by `ratio`."""
    rows, columns = np.mgrid[: grid[0], : grid[1]].reshape(2, -1, 1)
    rates = fastest * ratio ** -np.linspace(0, 1, width // 4)
    waves = [wave(place * rates) for place in (columns, rows) for wave in (np.sin, np.cos)]
    return np.concatenate(waves, axis=1, dtype=np.float32)


def resize(table: Float[Array, "old width"], old: Grid, new: Grid) -> Float[Array, "new width"]:
    if old == new:
        return table
    width = table.shape[-1]
    return jax.image.resize(table.reshape(*old, width), (*new, width), "cubic").reshape(-1, width)
