"""What a model has learnt to see: receptive fields, attention distance, positions and filters."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.analysis import tensors
from vit_jax.config.models import ViTConfig
from vit_jax.data.source import Source
from vit_jax.models import positions
from vit_jax.models.initialization import patches_of
from vit_jax.storage.arrays import Inside
from vit_jax.storage.card import ModelCard
from vit_jax.storage.checkpoints import Tree

_DEPTHS = 4  # at which the receptive field is measured
_PIXELS = 2**16  # in all the sample images together
_FILTERS = 24


def measure(card: ModelCard, variables: Tree, source: Source) -> Inside:
    count = min(len(source), max(2, _PIXELS // math.prod(card.image_size)), 64)
    indices = np.linspace(0, len(source) - 1, count, dtype=int)
    pixels = card.preprocessing.fit_all(source.read(indices)[0])
    variables = jax.device_put(variables)
    blocks, fields = receptive_fields(card, variables, pixels)
    if not isinstance(card.model, ViTConfig):
        return Inside(blocks, fields)
    attention = (np.asarray(tensors.trace(card, variables, x)["attention"]) for x in pixels)
    distance = np.mean([attention_distance(x, card) for x in attention], axis=0)
    backbone = jax.device_get(variables["params"]["backbone"])
    filters = None
    if card.model.stem == "patches":
        images = pixels / 255 / np.array(card.preprocessing.std)
        filters = patch_filters(backbone["embedding"]["kernel"], images)
    return Inside(blocks, fields, distance, position_similarity(card, backbone), filters)


def receptive_fields(
    card: ModelCard, variables: Tree, pixels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Luo et al. (2016): how much each pixel moves the central feature, as a mean |gradient|."""
    maps = functools.partial(tensors.feature_maps, card)
    images = jax.jit(card.preprocessing.normalize)(pixels)
    depth = len(jax.eval_shape(maps, variables, images))
    blocks = np.unique(np.linspace(0, depth - 1, _DEPTHS).round().astype(int))

    def centre(images: jax.Array, variables: Tree, choice: jax.Array) -> jax.Array:
        features = [x[:, x.shape[1] // 2, x.shape[2] // 2] for x in maps(variables, images)]
        # Along a random direction, because a plain sum is constant after a LayerNorm.
        sums = [(x @ np.random.RandomState(0).randn(x.shape[-1])).sum() for x in features]
        return jnp.stack(sums) @ choice

    gradient = jax.jit(jax.grad(centre))  # one program serves every depth
    fields = [np.abs(gradient(images, variables, choice)) for choice in np.eye(depth)[blocks]]
    return blocks + 1, np.mean(fields, axis=(1, 4))


def attention_distance(attention: np.ndarray, card: ModelCard) -> np.ndarray:
    """How far, in pixels, a patch's attention to other patches reaches on average."""
    assert isinstance(card.model, ViTConfig)
    rows, columns = card.model.grid_for(*card.image_size)
    places = np.mgrid[:rows, :columns].reshape(2, -1).T * card.model.patch_for(*card.image_size)
    distances = np.linalg.norm(places[:, None] - places[None], axis=-1)
    weights = attention[..., -len(places) :, -len(places) :]
    return ((weights * distances).sum(-1) / weights.sum(-1).clip(1e-30)).mean(-1)


def position_similarity(card: ModelCard, backbone: Tree) -> np.ndarray | None:
    """The cosine between each two patches' position embeddings."""
    assert isinstance(card.model, ViTConfig)
    if card.model.positions == "none":
        return None
    grid = card.model.grid_for(*card.image_size)
    is_learned = card.model.positions == "learned"
    table = backbone["positions"] if is_learned else positions.sincos(grid, card.model.width)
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
