"""What a trained ViT computes on its way to an answer, and what it has learnt to see."""

import functools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.models.family import Layout, Size
from vit_jax.models.stems import patches_of
from vit_jax.models.tracing import Tree, record
from vit_jax.models.transformer import attention_weights

if TYPE_CHECKING:
    from vit_jax.models.vit.patches import PatchFamily

_FILTERS = 24


def inspect(
    config: "PatchFamily", network: nn.Module, variables: Tree, images: Array, layout: Layout
) -> dict[str, Array]:
    apply = functools.partial(network.apply, variables, images, train=False)
    logits, calls = record(apply, lambda path, method: path in layout.blocks or method == "attend")
    blocks = [calls[*path, "__call__"] for path in layout.blocks]
    heads = [calls[*path, "attention", "attend"].inputs for path in layout.blocks]
    query, key, value = (jnp.concatenate([layer[n] for layer in heads]) for n in range(3))
    attention = jnp.concatenate([attention_weights(q, k, None, *bias) for q, k, _, *bias in heads])
    grid = config.grid_for(*images.shape[1:3])
    found = {
        "logits": logits[0],
        "tokens": jnp.concatenate([blocks[0].inputs[0], *(block.output for block in blocks)]),
        "query": query.swapaxes(1, 2),
        "key": key.swapaxes(1, 2),
        "value": value.swapaxes(1, 2),
        "attention": attention,
        "rollout": as_read(config, rollout(attention), grid),
    }
    if pooling := calls.get(("backbone", "pooling", "attention", "attend")):
        found["pooling"] = attention_weights(*pooling.inputs[:2]).reshape(-1, *grid)
    return found


def rollout(attention: Float[Array, "layers heads n n"]) -> Float[Array, "n n"]:
    """Abnar and Zuidema (2020): the product of the layers' mean attention, each averaged with the
    identity for the path that skips it."""
    layers = (attention.mean(axis=1) + jnp.eye(attention.shape[-1])[None]) / 2
    return functools.reduce(lambda below, layer: layer @ below, layers)


def as_read(config: "PatchFamily", attention: Any, grid: tuple[int, ...]) -> Any:
    """[..., n, n] to [..., rows, columns]: the class token's row, or with average pooling the mean
    row, over the patches."""
    row = attention[..., 0, :] if config.has_class_token else attention.mean(axis=-2)
    return row[..., -math.prod(grid) :].reshape(*row.shape[:-1], *grid)


def measures(
    config: "PatchFamily", backbone: Tree, images: np.ndarray, inspected: Iterable[dict[str, Any]]
) -> dict[str, Any]:
    size = images.shape[1:3]
    distances = [attention_distance(config, size, found["attention"]) for found in inspected]
    kernel = backbone["embedding"]["kernel"] if "embedding" in backbone else None
    return {
        "attention_distance": np.mean(distances, axis=0),
        "position_similarity": position_similarity(config, size, backbone),
        "filters": None if kernel is None else patch_filters(kernel, images),
    }


def attention_distance(config: "PatchFamily", size: Size, attention: np.ndarray) -> np.ndarray:
    """How far, in pixels, a patch's attention to other patches reaches on average."""
    rows, columns = config.grid_for(*size)
    places = np.mgrid[:rows, :columns].reshape(2, -1).T * config.patch_for(*size)
    distances = np.linalg.norm(places[:, None] - places[None], axis=-1)
    weights = attention[..., -len(places) :, -len(places) :]
    return ((weights * distances).sum(-1) / weights.sum(-1).clip(1e-30)).mean(-1)


def position_similarity(config: "PatchFamily", size: Size, backbone: Tree) -> np.ndarray | None:
    """The cosine between each two patches' position embeddings."""
    if (table := config.position_table(backbone, size)) is None:
        return None
    grid = config.grid_for(*size)
    table = table[-math.prod(grid) :]
    units = table / np.linalg.norm(table, axis=1, keepdims=True).clip(1e-12)
    return (units @ units.T).reshape(*grid, *grid)


def patch_filters(kernel: np.ndarray, images: np.ndarray) -> np.ndarray:
    """The principal components of the patch embedding, by how much they vary on the images.

    By their own size, a whitening embedding would show only the faintest patterns, which it boosts.
    """
    directions, sizes, _ = np.linalg.svd(kernel.reshape(-1, kernel.shape[-1]), full_matrices=False)
    strengths = sizes * (patches_of(images, len(kernel)) @ directions).std(axis=0)
    return directions.T[np.argsort(-strengths)[:_FILTERS]].reshape(-1, *kernel.shape[:3])
