"""Data augmentation inside the compiled step, as a list of transforms from batch to batch.

A geometric transform moves every spatial entry of the batch alike, so that a mask or a second view
stays aligned with its image. An entry is spatial if it has the images' height and width.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from vit_jax.config.schema import AugmentConfig
from vit_jax.data.loader import Batch
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.randaugment import Images, randaugment

Transform = Callable[[PRNGKeyArray, Batch], Batch]  # all of a step's transforms get the same key

# Each kind draws from its own stream, so turning one on or off changes no other's draws.
_STREAMS = ("flip", "crop", "randaugment", "cutout", "erase", "mix", "turn")


def transforms(config: AugmentConfig, preprocessing: Preprocessing) -> list[Transform]:
    """Returns the augmentations that the config turns on, in order, with the normalisation.

    RandAugment's changes of colour are for photos. Measurements get only its warps, after the
    normalisation, so that the 0 with which those fill is each band's mean.
    """
    are_photos = preprocessing.bands is None
    warps = functools.partial(
        randaugment, count=config.randaugment, magnitude=config.magnitude, only_warps=True
    )
    steps = [
        config.flip != "none" and functools.partial(mirror, alternate=config.flip == "alternate"),
        config.turn and geometric("turn", turn),
        config.crop and geometric("crop", functools.partial(crop, shift=config.crop)),
        config.randaugment and are_photos and functools.partial(_randaugment, config=config),
        normalisation(preprocessing),
        config.randaugment and not are_photos and geometric("randaugment", warps),
        config.cutout and on_images("cutout", functools.partial(cutout, side=config.cutout)),
        config.erase and on_images("erase", functools.partial(erase, probability=config.erase)),
        (config.mixup or config.cutmix) and functools.partial(mix, config=config),
        to_resolution,
    ]
    return [step for step in steps if callable(step)]


def apply(steps: list[Transform], key: PRNGKeyArray, batch: Batch) -> Batch:
    for step in steps:
        batch = step(key, batch)
    return batch


def normalisation(preprocessing: Preprocessing) -> Transform:
    return lambda key, batch: batch | {"images": preprocessing.normalize(batch["images"])}


def on_images(stream: str, change: Callable[[PRNGKeyArray, Array], Array]) -> Transform:
    """Returns a transform that changes the images, and no other entry."""
    return lambda key, batch: batch | {"images": change(_key_of(stream, key), batch["images"])}


def geometric(stream: str, move: Callable[[PRNGKeyArray, Array], Array]) -> Transform:
    """Returns a transform that moves every spatial entry with the same random draws."""
    return lambda key, batch: _moved(batch, functools.partial(move, _key_of(stream, key)))


def mirror(key: PRNGKeyArray, batch: Batch, alternate: bool) -> Batch:
    """Flips half of the images: at random, or each one in every second epoch (as in airbench)."""
    if alternate:
        chosen = batch["parity"] == 1
    else:
        chosen = jax.random.bernoulli(_key_of("flip", key), shape=batch["images"].shape[:1])
    return _moved(batch, functools.partial(flip, chosen=chosen))


def to_resolution(key: PRNGKeyArray, batch: Batch) -> Batch:
    """Resizes to the batch's `resolution`, if it has one.

    Integer entries, such as masks, use nearest-neighbour interpolation.
    """
    size = batch.get("resolution")
    if not size or size == batch["images"].shape[1:3]:
        return batch

    def resize(x: Array) -> Array:
        method = "linear" if jnp.issubdtype(x.dtype, jnp.floating) else "nearest"
        x = jax.lax.optimization_barrier(x)  # fused with its transposes, a crop is far slower
        return jax.image.resize(x, (len(x), *size, x.shape[-1]), method, antialias=False)

    return _moved(batch, resize)


def _randaugment(key: PRNGKeyArray, batch: Batch, config: AugmentConfig) -> Batch:
    change = functools.partial(
        randaugment,
        _key_of("randaugment", key),
        count=config.randaugment,
        magnitude=config.magnitude,
    )
    warped = _moved(batch, functools.partial(change, only_warps=True), but="images")
    return warped | {"images": change(batch["images"])}


def _moved(batch: Batch, move: Callable[[Array], Array], but: str = "") -> Batch:
    """Applies `move`, which takes [batch, height, width, channels], to the spatial entries."""
    size, moved = batch["images"].shape[1:3], {}
    for name, x in batch.items():
        if getattr(x, "shape", ())[1:3] == size and name != but:
            moved[name] = move(x) if x.ndim == 4 else move(x[..., None])[..., 0]
    return batch | moved


def _key_of(stream: str, key: PRNGKeyArray) -> PRNGKeyArray:
    return jax.random.split(key, len(_STREAMS))[_STREAMS.index(stream)]


def flip(images: Images, chosen: Bool[Array, " batch"]) -> Images:
    return jnp.where(chosen[:, None, None, None], images[:, :, ::-1], images)


def turn(key: PRNGKeyArray, images: Images) -> Images:
    """Turns each image by a multiple of 90 degrees, or of 180 if it is not square."""
    half, quarter = jax.random.bernoulli(key, shape=(2, len(images), 1, 1, 1))
    images = jnp.where(half, images[:, ::-1, ::-1], images)
    is_square = images.shape[1] == images.shape[2]
    return jnp.where(quarter, jnp.rot90(images, axes=(1, 2)), images) if is_square else images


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
    """Applies random erasing: noise fills 2% to 33% of the area, at aspect ratios of 0.3 to 3.3."""
    box_key, noise_key = jax.random.split(key)
    chance, area, ratio, *place = jax.random.uniform(box_key, (5, len(images)))
    size = jnp.array([images.shape[1:3]])
    area, ratio = (0.02 + 0.31 * area) * size.prod(), 3.3 ** (2 * ratio - 1)
    sides = jnp.minimum(jnp.sqrt(jnp.stack([area * ratio, area / ratio], 1)).astype(int), size)
    sides = jnp.where(chance[:, None] < probability, sides, 0)
    corners = (jnp.stack(place, 1) * (size - sides + 1)).astype(int)
    noise = jax.random.normal(noise_key, images.shape, images.dtype)
    return jnp.where(_boxes(images, corners, corners + sides), noise, images)


def mix(key: PRNGKeyArray, batch: Batch, config: AugmentConfig) -> Batch:
    """Applies Mixup or CutMix to each image and the one before it. With both on, each gets half.

    The entries whose names end in `targets` are blended in the same proportion as the pixels.
    """
    images = batch["images"]
    choice_key, share_key = jax.random.split(_key_of("mix", key))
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

    def mixed(x: Array, amount: Array) -> Array:
        if jnp.issubdtype(x.dtype, jnp.floating):
            return x + amount * (jnp.roll(x, 1, axis=0) - x)
        return jnp.where(amount > 0.5, jnp.roll(x, 1, axis=0), x)

    rows = {k: mixed(x, share) for k, x in batch.items() if k.endswith("targets") and x.ndim == 2}
    return _moved(batch, functools.partial(mixed, amount=partner)) | rows


def beta(key: PRNGKeyArray, alpha: float, count: int) -> Float[Array, " count"]:
    """Returns `count` samples of Beta(alpha, alpha), drawn from 4,096 of its quantiles.

    JAX's own rejection sampler would loop until every device has accepted its draws.
    """
    quantiles = scipy.special.betaincinv(alpha, alpha, (np.arange(4096) + 0.5) / 4096)
    return jax.random.choice(key, jnp.asarray(quantiles, jnp.float32), (count,))


def _boxes(
    images: Images, start: Int[Array, "batch 2"], stop: Int[Array, "batch 2"]
) -> Bool[Array, "batch height width 1"]:
    def inside(axis: int) -> Array:
        positions = jnp.arange(images.shape[1 + axis])[None]
        return (positions >= start[:, axis, None]) & (positions < stop[:, axis, None])

    return (inside(0)[:, :, None] & inside(1)[:, None, :])[..., None]
