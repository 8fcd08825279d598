"""Image classification as a `Problem`."""

import dataclasses
import functools
import math
from collections.abc import Iterator

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from vit_jax import fast
from vit_jax.config.models import ViTConfig
from vit_jax.config.schema import Config
from vit_jax.data import catalog
from vit_jax.data.loader import Batch, ImageLoader, Order
from vit_jax.data.preprocessing import choose_preprocessing, sample_pixels, with_statistics
from vit_jax.data.source import Source, Splits, labels_of
from vit_jax.models.initialization import structured_weights
from vit_jax.pretrained.sources import open_model
from vit_jax.storage.card import ModelCard
from vit_jax.storage.run import Run
from vit_jax.system import hosts, parallel
from vit_jax.training.answers import answers_of
from vit_jax.training.evaluation import Forward, Runner, compile_forward, predict_all
from vit_jax.training.scales import ScalePlan, Size
from vit_jax.training.state import Tree
from vit_jax.training.tasks import ImageClassification, Task


class ImageProblem:
    unit = "images"

    def __init__(
        self, config: Config, mesh: Mesh, card: ModelCard, splits: Splits, pretrained: Tree = None
    ) -> None:
        self.config, self.mesh, self.card, self.splits = config, mesh, card, splits
        self.execution = fast.choose(mesh, card.model, card.image_size, config.dtype, config.remat)
        self.plan = ScalePlan(config, card, len(splits.train))
        self.total_steps = self.plan.total_steps
        self.pretrained, self._network = pretrained, card.network(self.execution.kernels)
        self._tasks = functools.cache(self._task)

    @classmethod
    def open(cls, config: Config, mesh: Mesh) -> "ImageProblem":
        dataset = catalog.open_dataset(config.dataset)
        splits = catalog.divide(dataset, config)
        if config.pretrained:
            card, variables = _starting_point(config, dataset.class_names)
            return cls(config, mesh, card, splits, variables)
        preprocessing = choose_preprocessing(dataset, config.image_size)
        preprocessing = with_statistics(preprocessing, sample_pixels(splits.train, preprocessing))
        card = ModelCard(config.image_model, dataset.class_names, preprocessing)
        return cls(config, mesh, card, splits)

    def initial_variables(self, shardings: Tree) -> Tree:
        if self.pretrained:
            return parallel.place(self.pretrained, shardings)
        preprocessing, seed = self.card.preprocessing, self.config.seed
        pixels = sample_pixels(self.splits.train, preprocessing)
        images = (pixels / 255 - preprocessing.mean) / preprocessing.std

        @functools.partial(jax.jit, out_shardings=shardings)
        def initialize(seed: int, given: Tree) -> Tree:
            flat = traverse_util.flatten_dict(self.card.initialize(jax.random.key(seed)), sep="/")
            flat |= {f"params/backbone/{path}": value for path, value in given.items()}
            return traverse_util.unflatten_dict(flat, sep="/")

        return initialize(seed, structured_weights(self.card.model, images, seed))

    def batches(self, start: int) -> Iterator[Batch]:
        order = Order(len(self.splits.train), self.config.batch, self.config.seed)
        loader = ImageLoader(self.splits.train, self.card.preprocessing, self.mesh)
        return loader.shuffled(order, start, self.config.augment.resized_crop)

    def task_at(self, step: int) -> Task:
        return self._tasks(self.plan.size_at(step))

    def largest_step(self) -> tuple[Task, Batch]:
        rows = (self.config.batch,)
        images = jax.ShapeDtypeStruct(rows + self.card.preprocessing.shape, np.uint8)
        numbers, weights = (jax.ShapeDtypeStruct(rows, kind) for kind in (np.int32, np.float32))
        size = max(self.plan.sizes, key=math.prod)
        return self._tasks(size), Batch(images, numbers, weights, numbers)

    def flops(self, steps: int) -> int:
        return self.plan.flops(steps)

    def validate(self, weights: Tree) -> dict[str, float]:
        loader = ImageLoader(self.splits.val, self.card.preprocessing, self.mesh)
        return predict_all(self._forward, weights, loader.in_order(self.config.batch_eval)).scores()

    def test(self, weights: Tree, run: Run) -> dict[str, float]:
        runner, source = Runner(self.card, weights, self.config.dtype), self.splits.test
        predictions = runner.predictions(source, self.config.batch_eval)
        if hosts.is_lead():
            answers_of(predictions, source, self.card.preprocessing).write(run.folder)
        return predictions.scores()

    @functools.cached_property
    def _forward(self) -> Forward:
        return compile_forward(self._network, self.card.preprocessing, self.execution, self.mesh)

    def _task(self, size: Size) -> Task:
        config = self.config
        return ImageClassification(
            self._network,
            self.card.preprocessing,
            config.augment,
            config.label_smoothing,
            size,
            config.finetune,
            class_weights(config, self.splits.train, len(self.card.class_names)),
        )


def _starting_point(config: Config, class_names: tuple[str, ...]) -> tuple[ModelCard, Tree]:
    """The pretrained model, fitted to the data. Of `config.model` it takes only the dropouts."""
    card, variables = open_model(config.pretrained or "").fitted(config.image_size, class_names)
    if isinstance(card.model, ViTConfig) and isinstance(config.model, ViTConfig):
        model = dataclasses.replace(
            card.model, dropout=config.model.dropout, stochastic_depth=config.model.stochastic_depth
        )
        card = dataclasses.replace(card, model=model)
    return card, variables


def class_weights(config: Config, source: Source, classes: int) -> np.ndarray | None:
    """Gives each class the same share of the loss, if the config asks for that."""
    if config.class_weights == "none":
        return None
    counts = np.bincount(labels_of(source), minlength=classes)
    return (len(source) / classes / np.maximum(counts, 1)).astype(np.float32)
