"""What is being learnt: how a batch is prepared, and what its loss is."""

import dataclasses
from collections.abc import Hashable
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from vit_jax.config.schema import AugmentConfig, FinetuneConfig
from vit_jax.data import augment
from vit_jax.data.loader import Batch
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.randaugment import randaugment
from vit_jax.models.network import Network
from vit_jax.training.layerwise import with_frozen
from vit_jax.training.state import Tree


class Task(Hashable, Protocol):
    def prepare(self, key: PRNGKeyArray, batch: Batch) -> Batch:
        """Sees the whole batch, so examples may be mixed."""

    def loss(self, params: Tree, model_state: Tree, batch: Batch) -> tuple[Array, Tree]:
        """The weighted sum of the losses, and the new model state. May see a part of a batch."""


@dataclasses.dataclass(frozen=True, eq=False)
class ImageClassification:
    network: Network
    preprocessing: Preprocessing
    augmentation: AugmentConfig
    label_smoothing: float
    size: tuple[int, int]  # to train at; early steps may use less than the preprocessing's
    finetune: FinetuneConfig = dataclasses.field(default_factory=FinetuneConfig)
    class_weights: np.ndarray | None = None

    def prepare(self, key: PRNGKeyArray, batch: Batch) -> Batch:
        config, images = self.augmentation, batch.inputs
        keys = jax.random.split(key, 6)
        if config.flip == "random":
            images = augment.flip(images, jax.random.bernoulli(keys[0], shape=images.shape[:1]))
        if config.flip == "alternate":
            images = augment.flip(images, batch.turns % 2 == 1)
        if config.crop:
            images = augment.crop(keys[1], images, config.crop)
        if config.randaugment:
            images = randaugment(keys[2], images, config.randaugment, config.magnitude)

        images = self.preprocessing.normalize(images)
        targets = jax.nn.one_hot(batch.targets, self.network.classes)
        if config.cutout:
            images = augment.cutout(keys[3], images, config.cutout)
        if config.erase:
            images = augment.erase(keys[4], images, config.erase)
        if config.mixup or config.cutmix:
            images, targets = augment.mix(keys[5], images, targets, config)
        if self.size != images.shape[1:3]:
            shape = (len(images), *self.size, images.shape[-1])
            images = jax.image.resize(images, shape, "linear", antialias=False)
        if self.class_weights is not None:
            batch = batch._replace(weights=batch.weights * (targets @ self.class_weights))
        targets = optax.smooth_labels(targets, self.label_smoothing)
        return batch._replace(inputs=images, targets=targets)

    def loss(self, params: Tree, model_state: Tree, batch: Batch) -> tuple[Array, Tree]:
        variables = {"params": with_frozen(params, self.finetune), **model_state}
        output, model_state = self.network.apply(
            variables, batch.inputs, batch.seeds, mutable=list(model_state)
        )
        losses = optax.softmax_cross_entropy(output.logits, batch.targets)
        return jnp.sum(losses * batch.weights), model_state
