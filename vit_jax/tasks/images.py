"""What all tasks on images share: the model's card, its starting weights, and augmentation."""

import abc
import dataclasses
import functools
import math
from typing import Any

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from vit_jax.config.schema import Config
from vit_jax.data import augment, catalog
from vit_jax.data.loader import Batch, ImageLoader
from vit_jax.data.preprocessing import (
    Preprocessing,
    choose_preprocessing,
    sample_pixels,
    with_statistics,
)
from vit_jax.data.randaugment import randaugment
from vit_jax.data.source import Dataset, Splits
from vit_jax.inference.images import ImageRunner
from vit_jax.models.card import Card, ImageCard
from vit_jax.models.family import ImageFamily
from vit_jax.models.tracing import Tree
from vit_jax.pretrained.sources import open_model
from vit_jax.system import parallel, runtime
from vit_jax.system.errors import UserError
from vit_jax.tasks.image_feed import ImageFeed
from vit_jax.tasks.task import Setup, Task

_REGULARISATION = ("dropout", "stochastic_depth")  # all that a fine-tune takes from `config.model`


class ImageTask(Task):
    unit = "images"
    runner_type = ImageRunner
    runner: ImageRunner

    @staticmethod
    def open_dataset(name: str, config: Config, legacy: bool = False) -> Dataset:
        return catalog.open_dataset(name, config, legacy=legacy)

    @classmethod
    def set_up(
        cls, config: Config, dataset: Dataset, splits: Splits, mesh: Mesh, stored: Card | None
    ) -> Setup:
        if config.pretrained:
            card, variables = _pretrained(config, dataset, cls.name)
            _require_sensible_sizes(config, card.preprocessing)
            initialize = functools.partial(parallel.place, variables)
        else:
            assert isinstance(config.model, ImageFamily)
            preprocessing = choose_preprocessing(dataset, config.image_size)
            _require_sensible_sizes(config, preprocessing)
            pixels = sample_pixels(splits.train, preprocessing)
            preprocessing = getattr(stored, "preprocessing", with_statistics(preprocessing, pixels))
            card = ImageCard(config.model, dataset.class_names, preprocessing, cls.name)
            initialize = functools.partial(_from_scratch, card, pixels, config.seed)
        feed = ImageFeed(config, card, ImageLoader(splits.train, card.preprocessing, mesh))
        return Setup(card, splits, feed, initialize)

    @abc.abstractmethod
    def targets(self, labels: Array) -> Array:
        """What the loss compares the logits with: [examples, outputs]. Mixup blends them."""

    @staticmethod
    @abc.abstractmethod
    def activate(logits: Any) -> Any:
        """Turns logits into what `predict` and the exports give."""

    @abc.abstractmethod
    def prediction(self, outputs: np.ndarray, top: int) -> dict[str, Any]:
        """One image's line of `vit-jax predict --json`, from its row of `predict`."""

    def predict(self, variables: Tree, pixels: np.ndarray) -> np.ndarray:
        self.require_head()
        return np.array(self.activate(self.runner.outputs(variables, pixels).logits))

    def require_head(self) -> None:
        if not self.runner.card.class_names:
            raise UserError(
                "This model has no head, so it gives features but no classes. Fine-tune it first: "
                "--config=configs/finetune.py --config.pretrained=MODEL --config.dataset=PHOTOS."
            )

    def prepare(self, key: PRNGKeyArray, batch: Batch) -> Batch:
        config, images = self.config.augment, batch.inputs
        keys = jax.random.split(key, 6)
        if config.flip == "random":
            images = augment.flip(images, jax.random.bernoulli(keys[0], shape=images.shape[:1]))
        if config.flip == "alternate":  # from airbench
            images = augment.flip(images, batch.epoch_parity == 1)
        if config.crop:
            images = augment.crop(keys[1], images, config.crop)
        if config.randaugment:
            images = randaugment(keys[2], images, config.randaugment, config.magnitude)

        images = self.runner.card.preprocessing.normalize(images)
        targets = self.targets(batch.targets)
        if config.cutout:
            images = augment.cutout(keys[3], images, config.cutout)
        if config.erase:
            images = augment.erase(keys[4], images, config.erase)
        if config.mixup or config.cutmix:
            images, targets = augment.mix(keys[5], images, targets, config)
        if batch.resolution and batch.resolution != images.shape[1:3]:
            shape = (len(images), *batch.resolution, images.shape[-1])
            images = jax.image.resize(images, shape, "linear", antialias=False)
        return batch._replace(inputs=images, targets=targets)


def _from_scratch(card: ImageCard, pixels: np.ndarray, seed: int, shardings: Tree) -> Tree:
    images = (pixels / 255 - card.preprocessing.mean) / card.preprocessing.std
    given = {k: x.astype(np.float32) for k, x in card.model.initial_weights(images, seed).items()}

    @functools.partial(jax.jit, out_shardings=shardings)
    def initialize(seed: int, given: Tree) -> Tree:
        flat = traverse_util.flatten_dict(card.initialize(jax.random.key(seed)))
        flat |= {("params", "backbone", *path.split("/")): x for path, x in given.items()}
        return traverse_util.unflatten_dict(flat)

    return initialize(seed, given)


def _pretrained(config: Config, dataset: Dataset, task: str) -> tuple[ImageCard, Tree]:
    """The pretrained model, fitted to the data."""
    imported = open_model(config.pretrained or "")
    card, variables = imported.fitted(config.image_size, dataset.class_names)
    shared = [n for n in _REGULARISATION if hasattr(card.model, n) and hasattr(config.model, n)]
    model = dataclasses.replace(card.model, **{n: getattr(config.model, n) for n in shared})  # type: ignore[type-var]
    levels = dataset.intensity_range or card.preprocessing.intensity_range
    preprocessing = dataclasses.replace(card.preprocessing, intensity_range=levels)
    return dataclasses.replace(card, model=model, preprocessing=preprocessing, task=task), variables


def _require_sensible_sizes(config: Config, preprocessing: Preprocessing) -> None:
    side = max(preprocessing.height, preprocessing.width, 32)
    if config.augment.crop > side:
        raise UserError(f"config.augment.crop must be at most the images' side, {side}.")
    runtime.require_memory(
        4 * config.batch * math.prod(preprocessing.shape) // jax.process_count(),
        f"A batch of {config.batch:,} images of {preprocessing.height}x{preprocessing.width}",
        "Lower config.image_size or config.batch.",
    )
