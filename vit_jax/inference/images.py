"""An image model's logits and features."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from vit_jax.data.loader import ImageLoader
from vit_jax.data.source import Source
from vit_jax.inference.runner import BATCH, Runner
from vit_jax.models.card import ImageCard
from vit_jax.models.tracing import Tree, record
from vit_jax.storage.features import FeatureCache
from vit_jax.system import parallel, terminal


class Output(NamedTuple):
    logits: Any
    features: Any  # the head's input


class ImageRunner(Runner):
    card: ImageCard

    def outputs(self, variables: Tree, pixels: np.ndarray) -> Output:
        """For uint8 images that the preprocessing has fitted already."""
        return self.run(_forward, variables, pixels)

    def logits(self, variables: Tree, source: Source, batch: int) -> Iterator[tuple[Any, Any]]:
        """Yields the logits and the labels of a source's examples, in order, batch by batch."""
        forward = self.compiled(_forward)
        for part in ImageLoader(source, self.card.preprocessing, self.mesh).in_order(batch):
            found = forward(variables, part.inputs).logits, part.targets, part.weights
            logits, labels, weights = map(parallel.to_host, found)
            yield logits[weights > 0], labels[weights > 0]


class FrozenBackbone(ImageRunner):
    """For a model of which only the head changes: each image's features are computed once."""

    def for_training(self) -> "FrozenBackbone":
        """One whose features come from products in training's precision."""
        if self.execution.evaluation_dtype == self.execution.dtype:
            return self
        quick = FrozenBackbone(self.card, self.mesh)
        quick.execution = dataclasses.replace(self.execution, evaluation_dtype=self.execution.dtype)
        return quick

    def features(self, variables: Tree, source: Source) -> tuple[np.ndarray, np.ndarray]:
        """Returns the features and the labels of all the examples."""
        features, labels = list[np.ndarray](), np.zeros(len(source), np.int32)
        cache = FeatureCache(self.card, variables, jnp.dtype(self.execution.evaluation_dtype).name)
        with (
            contextlib.closing(cache),
            terminal.progress_bar("Features", len(source), " images") as bar,
        ):
            for first in range(0, len(source), 2 * BATCH):
                indices = np.arange(first, min(first + 2 * BATCH, len(source)))
                pictures, labels[indices] = source.read(indices)
                pixels = self.card.preprocessing.fit_all(pictures)
                features.extend(cache.features(pixels, lambda x: self.outputs(variables, x)[1]))
                bar.update(len(indices))
        return np.array(features), labels

    def logits(self, variables: Tree, source: Source, batch: int) -> Iterator[tuple[Any, Any]]:
        (features, labels), head = self.features(variables, source), variables["params"]["head"]
        kernel, bias = np.asarray(head["kernel"]), np.asarray(head["bias"])
        for first in range(0, len(labels), batch):
            yield features[first : first + batch] @ kernel + bias, labels[first : first + batch]


def forward(apply: Any, card: ImageCard, variables: Tree, pixels: Any) -> Output:
    """`apply(variables, images, mutable=...)` runs the card's network in evaluation mode."""
    key = None if card.layout.head is None else (*card.layout.head, "__call__")
    call = functools.partial(apply, variables, card.preprocessing.normalize(pixels))
    logits, calls = record(call, lambda path, method: (*path, method) == key)
    features = calls[key].inputs[0] if key in calls else logits
    if features.ndim > 2:  # a head that is applied at every position
        features = features.mean(axis=tuple(range(1, features.ndim - 1)))
    if features.shape[0] != logits.shape[0]:
        features = features.reshape(logits.shape[0], -1, features.shape[-1]).mean(axis=1)
    return Output(logits.astype(jnp.float32), features.astype(jnp.float32))


def _forward(runner: ImageRunner, variables: Tree, pixels: Any) -> Output:
    return forward(runner.apply, runner.card, variables, pixels)
