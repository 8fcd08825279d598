"""Builds the state and the compiled steps that a config describes, for a model and a mesh."""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh

from vit_jax import fast, parallel
from vit_jax.config.models import ViTConfig
from vit_jax.config.schema import Config
from vit_jax.data.loader import Batch
from vit_jax.models.initialization import structured_weights
from vit_jax.storage.card import ModelCard
from vit_jax.training.flops import image_flops
from vit_jax.training.gradients import make_gradients
from vit_jax.training.optimizer import make_optimizer
from vit_jax.training.state import TrainState, Tree
from vit_jax.training.step import Metrics, compile_step, train_step
from vit_jax.training.tasks import ImageClassification

Size = tuple[int, int]


@dataclasses.dataclass
class Trainer:
    config: Config
    card: ModelCard
    mesh: Mesh
    examples: int  # in the training split
    class_weights: np.ndarray | None = None

    def __post_init__(self) -> None:
        self.compiled = functools.cache(self._compile)
        self._flops_per_image = functools.cache(lambda size: 3 * image_flops(self.card, size))
        self.total_steps = self._plan_steps()
        self.optimizer = make_optimizer(self.config, self.total_steps)
        self.execution = fast.choose(
            self.mesh, self.card.model, self.card.image_size, self.config.dtype, self.config.remat
        )

    @functools.cached_property
    def shapes(self) -> TrainState:
        return jax.eval_shape(self._create, self.card.shapes())

    @functools.cached_property
    def shardings(self) -> TrainState:
        return jax.tree.map(lambda _: parallel.replicated(self.mesh), self.shapes)

    def initial_state(self, pixels: np.ndarray) -> TrainState:
        """`pixels` is a sample of training images, for the layers that start from data."""
        preprocessing, seed = self.card.preprocessing, self.config.seed
        images = (pixels / 255 - preprocessing.mean) / preprocessing.std

        @functools.partial(jax.jit, out_shardings=self.shardings)
        def initialize(seed: int, given: Tree) -> TrainState:
            image = jnp.zeros((1, *preprocessing.shape))
            drawn = self.card.network().init(jax.random.key(seed), image)
            flat = traverse_util.flatten_dict(drawn, sep="/")
            flat |= {f"params/backbone/{path}": value for path, value in given.items()}
            return self._create(traverse_util.unflatten_dict(flat, sep="/"))

        return initialize(seed, structured_weights(self.card.model, images, seed))

    def state_from(self, variables: Tree) -> TrainState:
        return jax.jit(self._create, out_shardings=self.shardings)(variables)

    def steps(
        self, state: TrainState, batches: Iterator[Batch], start: int
    ) -> Iterator[tuple[int, TrainState, Metrics]]:
        """Yields after each step, without waiting for it. A state is valid until the next one."""
        for step in range(start, self.total_steps):
            state, metrics = self.compiled(self.size_at(step))(state, next(batches))
            yield step + 1, state, metrics

    def size_at(self, step: int) -> Size:
        """The size of the images at a step."""
        return self._sizes[((step + 1) * len(self._sizes) - 1) // self.total_steps]

    def flops(self, steps: int) -> int:
        """Of the first `steps` steps: the plain forward pass, and twice that for the backward."""
        shares = len(self._sizes)
        ends = [min(steps, share * self.total_steps // shares) for share in range(shares + 1)]
        costs = map(self._flops_per_image, self._sizes)
        return self.config.batch * sum(map(operator.mul, np.diff(ends).tolist(), costs))

    @functools.cached_property
    def _sizes(self) -> list[Size]:
        """One for each of `augment.scales`. For a ViT it is a whole number of patches."""
        model, (height, width) = self.card.model, self.card.image_size
        unit = model.patch_for(height, width) if isinstance(model, ViTConfig) else 1
        return [
            (
                unit * max(1, round(scale * height / unit)),
                unit * max(1, round(scale * width / unit)),
            )
            for scale in self.config.augment.scales
        ]

    def _plan_steps(self) -> int:
        config = self.config
        if config.total_steps:
            return config.total_steps
        if config.total_flops:
            cost = config.batch * sum(map(self._flops_per_image, self._sizes))
            return max(1, int(config.total_flops // cost) * len(self._sizes))
        return math.ceil(config.epochs * self.examples / config.batch)

    def _create(self, variables: Tree) -> TrainState:
        return TrainState.create(variables, self.optimizer, use_ema=self.config.ema > 0)

    def _compile(self, size: Size) -> jax.stages.Wrapped:
        config, card, execution = self.config, self.card, self.execution
        network = card.network(execution.kernels)
        task = ImageClassification(
            network,
            card.preprocessing,
            config.augment,
            config.label_smoothing,
            size,
            config.finetune,
            self.class_weights,
        )
        step = functools.partial(
            train_step,
            task=task,
            gradients=make_gradients(task, execution, self.mesh, config.accum_steps),
            optimizer=self.optimizer,
            ema=config.ema,
            seed=config.seed,
        )
        return compile_step(step, self.mesh, self.shardings, execution)
