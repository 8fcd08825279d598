"""An image model's logits and features."""

import contextlib
import dataclasses
import functools
import logging
import statistics
import timeit
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.data.loader import ImageLoader
from vit_jax.data.source import Source, checksum, labels_of
from vit_jax.inference.runner import BATCH, Runner
from vit_jax.models.card import ImageCard
from vit_jax.models.tracing import Tree, record
from vit_jax.storage.features import FeatureCache
from vit_jax.system import parallel, terminal

log = logging.getLogger(__name__)


class Output(NamedTuple):
    logits: Any
    features: Any  # the head's input


Batches = Iterator[tuple[Output, np.ndarray]]  # with their labels


class ImageRunner(Runner):
    card: ImageCard

    def for_training(self) -> "ImageRunner":
        """The runner that goes over training images most cheaply."""
        return self

    def outputs(self, variables: Tree, pixels: np.ndarray) -> Output:
        """For uint8 images that the preprocessing has fitted already."""
        return self.run(_forward, variables, pixels)

    def batches(self, variables: Tree, source: Source, batch: int, like: int = 0) -> Batches:
        """Goes through a source's examples in order. `ImageLoader.in_order` explains `like`."""
        forward = self.compiled(_forward)
        for part in ImageLoader(source, self.card.preprocessing, self.mesh).in_order(batch, like):
            is_real = parallel.to_host(part.weights) > 0
            found = *forward(variables, part.inputs), part.targets
            logits, features, labels = (parallel.to_host(x)[is_real] for x in found)
            yield Output(logits, features), labels

    def cost(self, variables: Tree) -> dict[str, float]:
        """The weights' size, and the time that one device takes for one fitted image."""
        pixels = np.zeros((self.mesh.size, *self.card.preprocessing.shape), np.uint8)
        inputs = variables, parallel.place(pixels, parallel.by_example(self.mesh))
        seconds = median_seconds(lambda: jax.block_until_ready(self.compiled(_forward)(*inputs)))
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(variables))
        return {"bytes": size, "seconds_per_image": seconds}

    def fingerprint(self, variables: Tree) -> str:
        return checksum(*map(parallel.to_host, jax.tree.leaves(variables)))


class FrozenBackbone(ImageRunner):
    """For a model of which only the head changes: each image's features are computed once."""

    def for_training(self) -> "FrozenBackbone":
        """One whose features come from products in training's precision."""
        if self.execution.evaluation_dtype == self.execution.dtype:
            return self
        quick = FrozenBackbone(self.card, self.mesh)
        quick.execution = dataclasses.replace(self.execution, evaluation_dtype=self.execution.dtype)
        return quick

    def features(self, variables: Tree, source: Source) -> np.ndarray:
        """Those of the family's widest pooling, so that one cache serves all of them."""
        runner, dtype = self._widest, jnp.dtype(self.execution.evaluation_dtype).name
        variables = with_zero_head(runner.card, variables)
        cache, features = FeatureCache(runner.card, variables, dtype), list[np.ndarray]()
        placed = runner.place(variables)
        with (
            contextlib.closing(cache),
            terminal.progress_bar("Features", len(source), " images") as bar,
        ):
            for first in range(0, len(source), 2 * BATCH):
                indices = np.arange(first, min(first + 2 * BATCH, len(source)))
                pixels = self.card.preprocessing.fit_all(source.read(indices)[0])
                features.extend(cache.features(pixels, lambda x: runner.outputs(placed, x)[1]))
                bar.update(len(indices))
        if cache.computed:
            log.info(f"Computed the features of {cache.computed:,} of {len(source):,} images.")
        return np.array(features).reshape(len(source), runner.card.feature_width)

    def batches(self, variables: Tree, source: Source, batch: int, like: int = 0) -> Batches:
        kernel, bias = (np.asarray(variables["params"]["head"][n]) for n in ("kernel", "bias"))
        features, labels = self.features(variables, source)[:, : len(kernel)], labels_of(source)
        for first in range(0, len(labels), batch):
            part = features[first : first + batch]
            yield Output(part @ kernel + bias, part), labels[first : first + batch]

    @functools.cached_property
    def _widest(self) -> ImageRunner:
        *_, model = self.card.model.poolings().values()
        runner = ImageRunner(dataclasses.replace(self.card, model=model, class_names=()), self.mesh)
        runner.execution = dataclasses.replace(self.execution, layout=runner.card.layout)
        return runner


def median_seconds(call: Callable[[], Any], times: int = 9) -> float:
    """The first call, which may compile, does not count."""
    return statistics.median(timeit.repeat(call, number=1, repeat=times + 1)[1:])


def with_zero_head(card: ImageCard, variables: Tree) -> Tree:
    head = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), card.shapes["params"]["head"])
    return {**variables, "params": {**variables["params"], "head": head}}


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
