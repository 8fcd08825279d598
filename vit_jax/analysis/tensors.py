"""The tensors that a model computes on its way to an answer, and maps of where it looks."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from vit_jax.config.models import ViTConfig
from vit_jax.models.kernels import attention_weights
from vit_jax.storage.card import ModelCard
from vit_jax.storage.checkpoints import Tree


@functools.partial(jax.jit, static_argnums=0)
def trace(card: ModelCard, variables: Tree, pixels: Array) -> dict[str, Array]:
    """For one fitted image. `Classifier.inspect` lists the keys."""
    images = card.preprocessing.normalize(pixels[None])
    output, sown = _apply(card, variables, images)
    logits = output.logits[0]
    if not isinstance(card.model, ViTConfig):
        last, kernel = sown["layers"][-1][0], variables["params"]["head"]["kernel"]
        cam = {"grad_cam": grad_cam(last, kernel[:, logits.argmax()])} if len(logits) else {}
        return {"logits": logits, "feature_map": last, **cam}

    blocks = (sown["encoder"][f"block{n}"] for n in range(card.model.depth))
    heads = [block["attention"]["heads"][0] for block in blocks]
    query, key, value = (jnp.concatenate(layers) for layers in zip(*heads, strict=True))
    attention = attention_weights(query, key, None)
    return {
        "logits": logits,
        "tokens": jnp.concatenate([*sown["tokens"], *sown["encoder"]["layers"]]),
        "query": query.swapaxes(1, 2),
        "key": key.swapaxes(1, 2),
        "value": value.swapaxes(1, 2),
        "attention": attention,
        "rollout": read_by_head(rollout(attention), card),
    }


def feature_maps(card: ModelCard, variables: Tree, images: Array) -> list[Array]:
    """After each block, as [batch, rows, columns, width]."""
    _, sown = _apply(card, variables, images)
    if not isinstance(card.model, ViTConfig):
        return list(sown["layers"])
    rows, columns = card.model.grid_for(*card.image_size)
    layers = sown["encoder"]["layers"]
    return [z[:, -rows * columns :].reshape(len(z), rows, columns, -1) for z in layers]


def rollout(attention: Float[Array, "layers heads n n"]) -> Float[Array, "n n"]:
    """Abnar and Zuidema (2020): the product of the layers' mean attention, each averaged with the
    identity for the path that skips it."""
    layers = (attention.mean(axis=1) + jnp.eye(attention.shape[-1])[None]) / 2
    return functools.reduce(lambda below, layer: layer @ below, layers)


def read_by_head(attention: Array | np.ndarray, card: ModelCard) -> Array | np.ndarray:
    """[..., n, n] to [..., rows, columns]: the class token's row, or with average pooling the mean
    row, over the patches."""
    assert isinstance(card.model, ViTConfig)
    row = attention.mean(axis=-2) if card.model.pool == "average" else attention[..., 0, 1:]
    return row.reshape(*row.shape[:-1], *card.model.grid_for(*card.image_size))


def grad_cam(last: Float[Array, "h w c"], column: Float[Array, " c"]) -> Float[Array, "h w"]:
    """Selvaraju et al. (2017), up to a factor. Only pooling and the head follow the last map, so a
    channel's mean gradient is proportional to its weight in the class's column of the head."""
    return jax.nn.relu(last @ column)


def _apply(card: ModelCard, variables: Tree, images: Array) -> tuple[Tree, Tree]:
    output, state = card.network().apply(variables, images, mutable="intermediates")
    return output, state["intermediates"]["backbone"]
