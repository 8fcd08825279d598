"""Translation as a `Problem` and a `Task`."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from vit_jax import fast
from vit_jax.config.models import TranslatorConfig
from vit_jax.config.schema import Config
from vit_jax.data import catalog
from vit_jax.data.loader import Batch
from vit_jax.data.source import Splits, Subset
from vit_jax.data.text.buckets import Buckets, pair_sizes
from vit_jax.data.text.pairs import all_pairs, open_pairs
from vit_jax.data.text.vocabulary import Vocabulary
from vit_jax.models.translator import Translator
from vit_jax.storage.card import TextCard, read_card
from vit_jax.storage.run import Run
from vit_jax.system import parallel
from vit_jax.system.errors import UserError
from vit_jax.text.interpreter import Interpreter
from vit_jax.training.flops import forward_flops
from vit_jax.training.state import Tree
from vit_jax.training.tasks import Task

_PART = 24  # sentences that a CPU core takes at a time, so that their logits stay in cache

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class Translation:
    network: Translator
    label_smoothing: float

    def prepare(self, key: PRNGKeyArray, batch: Batch) -> Batch:
        return batch

    def loss(self, params: Tree, model_state: Tree, batch: Batch) -> tuple[Array, Tree]:
        """Smoothed cross-entropy, written out so that no one-hot array is made."""
        logits = self.network.apply({"params": params}, batch.inputs, batch.targets, batch.seeds)
        assert isinstance(logits, jax.Array)
        right = jnp.take_along_axis(logits, batch.targets[..., None], axis=-1)[..., 0]
        wanted = (1 - self.label_smoothing) * right + self.label_smoothing * logits.mean(axis=-1)
        return jnp.sum((jax.nn.logsumexp(logits, axis=-1) - wanted) * batch.weights), model_state


class TranslationProblem:
    unit = "sentences"

    def __init__(self, config: Config, mesh: Mesh, card: TextCard, splits: Splits) -> None:
        self.config, self.mesh, self.card = config, mesh, card
        self.execution = fast.for_hardware(mesh, config.dtype, config.remat, cpu_micro_batch=_PART)
        self._task = Translation(card.network(self.execution.kernels), config.label_smoothing)
        self._interpreter = Interpreter(card)

        sides = [card.vocabulary.encode(side) for side in all_pairs(splits.train)]
        kept = _short_enough(pair_sizes(*sides), card.model.max_length)
        self.splits = dataclasses.replace(splits, train=Subset(splits.train, kept))
        sources, targets = ([side[n] for n in kept] for side in sides)
        self.buckets = Buckets(sources, targets, config.batch, config.seed)
        self._costs = np.array([self._cost(length) for length in self.buckets.lengths])

        an_epoch = math.ceil(len(kept) / config.batch)
        epochs = config.total_flops / self.flops(an_epoch) if config.total_flops else config.epochs
        self.total_steps = config.total_steps or math.ceil(epochs * len(kept) / config.batch)

    @classmethod
    def open(cls, config: Config, mesh: Mesh, run: Run | None = None) -> "TranslationProblem":
        """Learns a vocabulary, unless the run already has its own."""
        model = config.model
        assert isinstance(model, TranslatorConfig)
        splits = catalog.divide(open_pairs(config.dataset, (model.source, model.target)), config)
        card = read_card(run.folder) if run and run.exists() and run.has_begun() else None
        if not isinstance(card, TextCard):
            sources, targets = all_pairs(splits.train)
            card = TextCard(model, Vocabulary.learn(sources + targets, model.vocabulary))
        return cls(config, mesh, card, splits)

    def initial_variables(self, shardings: Tree) -> Tree:
        initialize = jax.jit(
            lambda n: self.card.initialize(jax.random.key(n)), out_shardings=shardings
        )
        return initialize(self.config.seed)

    def batches(self, start: int) -> Iterator[Batch]:
        return (
            parallel.from_own_rows(self.mesh, self.buckets.at(n)) for n in itertools.count(start)
        )

    def task_at(self, step: int) -> Task:
        return self._task

    def largest_step(self) -> tuple[Task, Batch]:
        shape = self.config.batch, self.buckets.lengths[-1]
        tokens, weights = (jax.ShapeDtypeStruct(shape, kind) for kind in (np.int32, np.float32))
        return self._task, Batch(tokens, tokens, weights)

    def flops(self, steps: int) -> int:
        return int(self.buckets.counts(steps).astype(object) @ self._costs.astype(object))

    def validate(self, weights: Tree) -> dict[str, float]:
        weights = jax.tree.map(parallel.to_host, weights)
        return self._interpreter.likelihood(weights, *all_pairs(self.splits.val))

    def test(self, weights: Tree, run: Run) -> dict[str, float]:
        return self._interpreter.scores(weights, *all_pairs(self.splits.test))

    def _cost(self, length: int) -> int:
        tokens = jax.ShapeDtypeStruct((self.config.batch, length), np.int32)
        return 3 * forward_flops(self.card.network().apply, self.card.shapes(), tokens, tokens)


def _short_enough(sizes: np.ndarray, limit: int) -> np.ndarray:
    kept = np.flatnonzero(sizes <= limit)
    if len(kept) < len(sizes):
        problem = (
            f"{len(sizes) - len(kept):,} of {len(sizes):,} training pairs are longer than "
            f"config.model.max_length ({limit} subwords)"
        )
        if not len(kept):
            raise UserError(f"{problem}. Raise it.")
        log.warning(f"{problem}, and are left out.")
    return kept
