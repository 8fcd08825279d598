"""From a config to the data and the trainer that it describes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from vit_jax import parallel
from vit_jax.config.models import ViTConfig
from vit_jax.config.schema import Config
from vit_jax.data import catalog
from vit_jax.data.loader import Batch, ImageLoader, Order
from vit_jax.data.preprocessing import choose_preprocessing, sample_pixels, with_statistics
from vit_jax.data.source import Source, labels_of
from vit_jax.pretrained.sources import open_model
from vit_jax.storage.card import ModelCard
from vit_jax.training.evaluation import compile_forward, predict_all
from vit_jax.training.state import TrainState, Tree
from vit_jax.training.trainer import Trainer


@dataclasses.dataclass
class Setup:
    trainer: Trainer
    splits: catalog.Splits
    initial_state: Callable[[], TrainState]

    @classmethod
    def of(cls, config: Config) -> "Setup":
        mesh = parallel.make_mesh(config.batch // config.accum_steps)
        dataset = catalog.open_dataset(config.dataset)
        splits = catalog.divide(dataset, config)
        if config.pretrained:
            card, variables = starting_point(config, dataset.class_names)
        else:
            preprocessing = choose_preprocessing(dataset, config.image_size)
            sample = sample_pixels(splits.train, preprocessing)
            card = ModelCard(
                config.model, dataset.class_names, with_statistics(preprocessing, sample)
            )
        weights = class_weights(config, splits.train, len(dataset.class_names))
        trainer = Trainer(config, card, mesh, len(splits.train), weights)
        if config.pretrained:
            return cls(trainer, splits, lambda: trainer.state_from(variables))
        return cls(trainer, splits, lambda: trainer.initial_state(sample))

    def batches(self, start: int) -> Iterator[Batch]:
        trainer, config = self.trainer, self.trainer.config
        loader = ImageLoader(self.splits.train, trainer.card.preprocessing, trainer.mesh)
        order = Order(trainer.examples, config.batch, config.seed)
        return loader.shuffled(order, start, config.augment.resized_crop)

    @functools.cached_property
    def validate(self) -> Callable[[Tree], dict[str, float]] | None:
        """Scores some weights on the validation split. None if that split is empty."""
        if not len(self.splits.val):
            return None
        trainer, card = self.trainer, self.trainer.card
        network = card.network(trainer.execution.kernels)
        forward = compile_forward(network, card.preprocessing, trainer.execution, trainer.mesh)
        loader = ImageLoader(self.splits.val, card.preprocessing, trainer.mesh)
        batch = trainer.config.batch_eval
        return lambda weights: predict_all(forward, weights, loader.in_order(batch)).scores()


def starting_point(config: Config, class_names: tuple[str, ...]) -> tuple[ModelCard, Tree]:
    """The pretrained model, fitted to the data. Of `config.model` it takes only the dropouts."""
    card, variables = open_model(config.pretrained or "").fitted(config.image_size, class_names)
    if isinstance(card.model, ViTConfig) and isinstance(config.model, ViTConfig):
        rates = {"dropout": config.model.dropout, "stochastic_depth": config.model.stochastic_depth}
        card = dataclasses.replace(card, model=dataclasses.replace(card.model, **rates))  # type: ignore[arg-type]
    return card, variables


def class_weights(config: Config, source: Source, classes: int) -> np.ndarray | None:
    """Gives each class the same share of the loss, if the config asks for that."""
    if config.class_weights == "none":
        return None
    counts = np.bincount(labels_of(source), minlength=classes)
    return (len(source) / classes / np.maximum(counts, 1)).astype(np.float32)
