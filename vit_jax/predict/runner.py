"""Runs a network on the devices, and gives an image model's logits and features."""

import contextlib
import dataclasses
import functools
import logging
import statistics
import timeit
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from vit_jax.data.loader import ImageLoader
from vit_jax.data.source import Source, checksum, labels_of
from vit_jax.fast.execution import choose
from vit_jax.models.card import Card, ImageCard, Output, forward
from vit_jax.models.network import Network
from vit_jax.models.tracing import Tree
from vit_jax.storage.features import FeatureCache
from vit_jax.system import parallel, terminal
from vit_jax.system.errors import UserError

BATCH = 32

# (runner, variables, *arrays, **options) -> a tree. All arrays have one row per example.
Rowwise = Callable[..., Tree]

Batches = Iterator[tuple[Output, np.ndarray]]  # with their labels

log = logging.getLogger(__name__)


class Runner:
    def __init__(
        self, card: Card, mesh: Mesh | None = None, dtype: str = "auto", **options: bool
    ) -> None:
        """Prepares the card's network. `options` go to `fast.execution.choose`."""
        self.card, self.mesh, self.network = card, mesh or parallel.make_mesh(), card.network
        self.execution = choose(card, self.mesh, dtype, **options)
        self.compiled = functools.cache(self._compile)
        self._batch = 0

    def apply(self, variables: Tree, *inputs: Any, **options: Any) -> Any:
        """Runs the network in evaluation mode, for use inside a `Rowwise` function."""
        return self.execution.apply(self.network, variables, *inputs, **options)

    def train(
        self, variables: Tree, *inputs: Any, seeds: jax.Array, **options: Any
    ) -> tuple[Any, Tree]:
        """Runs the network in training mode, and returns its output and the new model state."""
        return self.execution.train(self.network, variables, *inputs, seeds=seeds, **options)

    def in_training_precision(self) -> Self:
        """Returns a runner that evaluates in training's precision."""
        if self.execution.evaluation_dtype == self.execution.dtype:
            return self
        quick = type(self)(self.card, self.mesh)
        quick.execution = dataclasses.replace(self.execution, evaluation_dtype=self.execution.dtype)
        return quick

    def place(self, variables: Tree) -> Tree:
        """Copies NumPy weights to every device."""
        return parallel.place(variables, parallel.replicated(self.mesh))

    def run(
        self, function: Rowwise, variables: Tree, *arrays: np.ndarray, **options: Hashable
    ) -> Tree:
        """Calls `function` on any number of rows, and returns NumPy arrays.

        A short batch is padded to the size of the earlier ones, so it compiles nothing new.
        """
        count, devices = len(arrays[0]), self.mesh.size
        each = -(-min(count, BATCH) // devices)
        size = self._batch = max(self._batch, devices << (each - 1).bit_length())
        padded = [np.pad(x, [(0, -count % size)] + [(0, 0)] * (x.ndim - 1)) for x in arrays]
        compiled, layout = self.compiled(function, **options), parallel.by_example(self.mesh)
        outputs = [
            compiled(variables, *parallel.place([x[first : first + size] for x in padded], layout))
            for first in range(0, count, size)
        ]
        return jax.tree.map(
            lambda *x: np.concatenate([*map(parallel.to_host, x)])[:count], *outputs
        )

    def _compile(self, function: Rowwise, **options: Hashable) -> Callable[..., Tree]:
        def whole(variables: Tree, arrays: tuple) -> Tree:
            return function(self, variables, *arrays, **options)

        def in_parts(variables: Tree, arrays: tuple) -> Tree:
            count = len(arrays[0])
            parts = self.execution.micro_batches(arrays[0])
            split = tuple(x.reshape(parts, -1, *x.shape[1:]) for x in arrays)
            outputs = jax.lax.map(functools.partial(whole, variables), split)
            return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), outputs)

        rows = PartitionSpec(parallel.AXIS)
        specs: dict[str, Any] = {"in_specs": (PartitionSpec(), rows), "out_specs": rows}
        per_device = jax.shard_map(in_parts, mesh=self.mesh, check_vma=False, **specs)
        chosen = per_device if self.execution.per_device else whole
        return jax.jit(
            lambda variables, *arrays: chosen(variables, arrays),
            out_shardings=parallel.replicated(self.mesh),
            compiler_options=self.execution.compiler_options,
        )


class ImageRunner(Runner):
    card: ImageCard

    def for_training(self) -> "ImageRunner":
        """Returns the runner that computes the outputs of training images most cheaply."""
        return self

    def outputs(self, variables: Tree, pixels: np.ndarray) -> Output:
        """Returns the logits and features of images that already have the model's size."""
        return self.run(_forward, variables, pixels)

    def maps(self, variables: Tree, pixels: np.ndarray) -> np.ndarray:
        """Returns a dense head's output: [images, rows, columns, outputs]."""
        return self.run(_maps, variables, pixels)

    def tokens(self, variables: Tree, pixels: np.ndarray, block: int | None) -> np.ndarray:
        """Returns the grid of tokens after a block, counted from 1, or the backbone's own."""
        if not isinstance(self.card.network, Network):
            raise UserError(
                f"Only built-in models give tokens, and {self.card.model.title} is your own. "
                "Call its module for them."
            )
        return self.run(_tokens, variables, pixels, block=block)

    def batches(self, variables: Tree, source: Source, batch: int, like: int = 0) -> Batches:
        """Yields outputs and labels in order. `ImageLoader.in_order` explains `like`."""
        forward = self.compiled(_forward)
        for part in ImageLoader(source, self.card.preprocessing, self.mesh).in_order(batch, like):
            is_real = parallel.to_host(part["weights"]) > 0
            found = *forward(variables, part["images"]), part["labels"]
            logits, features, labels = (parallel.to_host(x)[is_real] for x in found)
            yield Output(logits, features), labels

    def cost(self, variables: Tree) -> dict[str, float]:
        """Returns the weights' size, and the time that one device takes for one resized image."""
        pixels = self.card.preprocessing.random_pixels(self.mesh.size)
        inputs = variables, parallel.place(pixels, parallel.by_example(self.mesh))
        seconds = median_seconds(lambda: jax.block_until_ready(self.compiled(_forward)(*inputs)))
        size = sum(leaf.nbytes for leaf in jax.tree.leaves(variables))
        return {"bytes": size, "seconds_per_image": seconds}

    def fingerprint(self, variables: Tree) -> str:
        return checksum(*map(parallel.to_host, jax.tree.leaves(variables)))


class FrozenBackbone(ImageRunner):
    """A runner for a model of which only the head changes. It caches each image's features."""

    def for_training(self) -> "FrozenBackbone":
        """Returns a runner that computes features in training's precision, which is faster."""
        return self.in_training_precision()

    @contextlib.contextmanager
    def caching(self, variables: Tree) -> Iterator[Callable[[np.ndarray], np.ndarray]]:
        """Yields a function from resized images to their features, which come from the cache.

        They are those of the card's widest pooling, so that one cache serves every pooling.
        """
        runner, dtype = self._widest, jnp.dtype(self.execution.evaluation_dtype).name
        variables = with_zero_head(runner.card, variables)
        placed = runner.place(variables)
        with contextlib.closing(FeatureCache(runner.card, variables, dtype)) as cache:
            yield lambda pixels: cache.features(pixels, lambda x: runner.outputs(placed, x)[1])
        if cache.computed:
            log.info(f"Computed the features of {cache.computed:,} images.")

    def features(self, variables: Tree, source: Source, width: int | None = None) -> np.ndarray:
        """Returns the first `width` features of every image: by default, those of the head."""
        features = np.empty((len(source), width or self.card.feature_width), np.float32)
        with (
            self.caching(variables) as features_of,
            terminal.progress_bar("Features", len(source), " images") as bar,
        ):
            for first in range(0, len(source), 2 * BATCH):
                indices = np.arange(first, min(first + 2 * BATCH, len(source)))
                pixels = self.card.preprocessing.fit_all(source.read(indices)[0])
                features[indices] = features_of(pixels)[:, : features.shape[1]]
                bar.update(len(indices))
        return features

    def batches(self, variables: Tree, source: Source, batch: int, like: int = 0) -> Batches:
        kernel, bias = (np.asarray(variables["params"]["head"][n]) for n in ("kernel", "bias"))
        features, labels = self.features(variables, source, len(kernel)), labels_of(source)
        for first in range(0, len(labels), batch):
            part = features[first : first + batch]
            yield Output(part @ kernel + bias, part), labels[first : first + batch]

    @functools.cached_property
    def _widest(self) -> ImageRunner:
        *_, widest = self.card.poolings().values()
        runner = ImageRunner(dataclasses.replace(widest, class_names=()), self.mesh)
        runner.execution = dataclasses.replace(self.execution, layout=runner.card.layout)
        return runner


def median_seconds(call: Callable[[], Any], times: int = 9) -> float:
    """Returns the median time of a call. The first call, which may compile, does not count."""
    return statistics.median(timeit.repeat(call, number=1, repeat=times + 1)[1:])


def with_zero_head(card: ImageCard, variables: Tree) -> Tree:
    head = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), card.shapes["params"]["head"])
    return {**variables, "params": {**variables["params"], "head": head}}


def _forward(runner: ImageRunner, variables: Tree, pixels: Any) -> Output:
    return forward(runner.apply, runner.card, variables, pixels)


def _maps(runner: ImageRunner, variables: Tree, pixels: Any) -> Any:
    return runner.apply(variables, runner.card.preprocessing.normalize(pixels)).astype(jnp.float32)


def _tokens(runner: ImageRunner, variables: Tree, pixels: Any, block: int | None) -> Any:
    images = runner.card.preprocessing.normalize(pixels)
    features = runner.apply(variables, images, blocks=True, method="features")
    if block and block > len(features.blocks):
        raise UserError(f"There is no block {block}. Choose from 1 to {len(features.blocks)}.")
    return (features.blocks[block - 1] if block else features).tokens.astype(jnp.float32)
