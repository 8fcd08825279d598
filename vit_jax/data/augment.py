"""Augmentation inside the compiled step. Each function takes a key and a batch of images."""

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from vit_jax.config.schema import AugmentConfig

Images = Shaped[Array, "batch height width channels"]
Targets = Float[Array, "batch classes"]


def flip(images: Images, chosen: Bool[Array, " batch"]) -> Images:
    return jnp.where(chosen[:, None, None, None], images[:, :, ::-1], images)


def crop(key: PRNGKeyArray, images: Images, shift: int) -> Images:
    """Pads by reflection, then crops back to size at a random place."""
    padded = jnp.pad(images, ((0, 0), (shift, shift), (shift, shift), (0, 0)), mode="reflect")
    corners = jax.random.randint(key, (len(images), 2), 0, 2 * shift + 1)

    def one(image: Array, corner: Array) -> Array:
        return jax.lax.dynamic_slice(image, (corner[0], corner[1], 0), images.shape[1:])

    return jax.vmap(one)(padded, corners)


def cutout(key: PRNGKeyArray, images: Images, side: int) -> Images:
    """Sets a square to zero, the mean colour. Its centre is anywhere, so it may stick out."""
    size = jnp.array([images.shape[1:3]])
    corners = jax.random.randint(key, (len(images), 2), 0, size) - side // 2
    return jnp.where(_boxes(images, corners, corners + side), 0, images)


def erase(key: PRNGKeyArray, images: Images, probability: float) -> Images:
    """Random erasing: fills 2% to 33% of the area with noise, at ratios from 0.3 to 3.3."""
    box_key, noise_key = jax.random.split(key)
    chance, area, ratio, *place = jax.random.uniform(box_key, (5, len(images)))
    size = jnp.array([images.shape[1:3]])
    area, ratio = (0.02 + 0.31 * area) * size.prod(), 3.3 ** (2 * ratio - 1)
    sides = jnp.minimum(jnp.sqrt(jnp.stack([area * ratio, area / ratio], 1)).astype(int), size)
    sides = jnp.where(chance[:, None] < probability, sides, 0)
    corners = (jnp.stack(place, 1) * (size - sides + 1)).astype(int)
    noise = jax.random.normal(noise_key, images.shape, images.dtype)
    return jnp.where(_boxes(images, corners, corners + sides), noise, images)


def mix(
    key: PRNGKeyArray, images: Images, targets: Targets, config: AugmentConfig
) -> tuple[Images, Targets]:
    """Mixup or CutMix, for each image with the one before it. With both on, each gets half."""
    choice_key, share_key = jax.random.split(key)
    chance, which, *place = jax.random.uniform(choice_key, (4, len(images)))
    cuts = which < (0.5 if config.mixup and config.cutmix else float(config.cutmix > 0))
    cut, blend = (beta(share_key, x or 1.0, len(images)) for x in (config.cutmix, config.mixup))
    share = jnp.where(chance < config.mix_probability, jnp.where(cuts, cut, blend), 0)

    size = jnp.array([images.shape[1:3]])
    sides = jnp.round(jnp.sqrt(share)[:, None] * size).astype(int)
    corners = (jnp.stack(place, 1) * size).astype(int) - sides // 2
    box = _boxes(images, corners, corners + sides)
    partner = jnp.where(cuts[:, None, None, None], box, share[:, None, None, None])
    share = partner.mean((1, 2))  # a box may stick out, so the targets follow the pixels
    return (
        images + partner * (jnp.roll(images, 1, axis=0) - images),
        targets + share * (jnp.roll(targets, 1, axis=0) - targets),
    )


def beta(key: PRNGKeyArray, alpha: float, count: int) -> Float[Array, " count"]:
    """Draws from 4,096 quantiles of Beta(alpha, alpha). JAX's own sampler loops until every device
    has accepted its draws."""
    quantiles = scipy.special.betaincinv(alpha, alpha, (np.arange(4096) + 0.5) / 4096)
    return jax.random.choice(key, jnp.asarray(quantiles, jnp.float32), (count,))


def _boxes(
    images: Images, start: Int[Array, "batch 2"], stop: Int[Array, "batch 2"]
) -> Bool[Array, "batch height width 1"]:
    def inside(axis: int) -> Array:
        positions = jnp.arange(images.shape[1 + axis])[None]
        return (positions >= start[:, axis, None]) & (positions < stop[:, axis, None])

    return (inside(0)[:, :, None] & inside(1)[:, None, :])[..., None]
