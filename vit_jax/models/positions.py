"""Position embeddings, for a row of tokens and for a grid of patches."""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np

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


def resize(table: Any, old: Grid, new: Grid, antialias: bool = False) -> Any:
    """Bicubic, as PyTorch and so transformers compute it. Rows before the patches' stay.

    Args:
      table: [tokens, width], as a NumPy or a JAX array.
    """
    if old == new:
        return table
    first = len(table) - math.prod(old)
    rows, columns = map(_antialiased if antialias else _bicubic, old, new)
    grid = table[first:].reshape(*old, -1)
    grid = (rows[:, :, None, None] * grid[None]).sum(axis=1)
    grid = (columns[None, :, :, None] * grid[:, None]).sum(axis=2)
    join = np.concatenate if isinstance(table, np.ndarray) else jnp.concatenate
    return join([table[:first], grid.reshape(-1, table.shape[-1])])


def _bicubic(old: int, new: int) -> np.ndarray:
    """Keys' kernel with a = -0.75, between pixel centres, with the edge repeated: [new, old]."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    taps = np.floor(centres).astype(int)[:, None] + np.arange(-1, 3)
    weights = _keys(taps - centres[:, None], -0.75)
    matrix = np.zeros((new, old))
    np.add.at(matrix, (np.arange(new)[:, None], taps.clip(0, old - 1)), weights)
    return matrix.astype(np.float32)


def _antialiased(old: int, new: int) -> np.ndarray:
    """With a = -0.5, widened when shrinking, and without the taps that fall outside."""
    centres = (np.arange(new) + 0.5) * old / new - 0.5
    weights = _keys((np.arange(old) - centres[:, None]) / max(old / new, 1), -0.5)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


def _keys(offsets: np.ndarray, a: float) -> np.ndarray:
    d = np.abs(offsets).clip(max=2)
    return np.where(d <= 1, ((a + 2) * d - a - 3) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
