"""From a config to the data and the trainer that it describes."""

import dataclasses
import functools
from collections.abc import Callable, Iterator

import numpy as np

from vit_jax import parallel
from vit_jax.config.schema import Config
from vit_jax.data import catalog
from vit_jax.data.loader import Batch, ImageLoader, Order
from vit_jax.data.preprocessing import choose_preprocessing, sample_pixels, with_statistics
from vit_jax.storage.card import ModelCard
from vit_jax.training.evaluation import compile_forward, predict_all
from vit_jax.training.state import TrainState, Tree
from vit_jax.training.trainer import Trainer


@dataclasses.dataclass
class Setup:
    trainer: Trainer
    splits: catalog.Splits
    sample: np.ndarray  # of training images

    @classmethod
    def of(cls, config: Config) -> "Setup":
        mesh = parallel.make_mesh(config.batch // config.accum_steps)
        dataset = catalog.open_dataset(config.dataset)
        splits = catalog.divide(dataset, config)
        preprocessing = choose_preprocessing(dataset, config.image_size)
        sample = sample_pixels(splits.train, preprocessing)
        card = ModelCard(config.model, dataset.class_names, with_statistics(preprocessing, sample))
        return cls(Trainer(config, card, mesh, len(splits.train)), splits, sample)

    def initial_state(self) -> TrainState:
        return self.trainer.initial_state(self.sample)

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
