"""Training on sentence pairs. It offers the builder the same functions as images.py does."""

import dataclasses
import logging

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from vit_jax.config.schema import Config
from vit_jax.data.loader import Batch
from vit_jax.data.sentences import all_pairs
from vit_jax.data.source import Dataset, Source, Splits, Subset
from vit_jax.data.subwords import Vocabulary, pair_sizes
from vit_jax.fast.execution import jit_for_one_call
from vit_jax.models.card import Card, TextCard
from vit_jax.models.tracing import Tree
from vit_jax.models.translator import TranslatorConfig
from vit_jax.predict.evaluator import Evaluator
from vit_jax.predict.runner import Runner
from vit_jax.predict.text import TextEvaluator, TextRunner, require_scorable
from vit_jax.system.errors import UserError, import_extra
from vit_jax.tasks.translation import cross_entropy
from vit_jax.training.feeds import Setup, TextFeed
from vit_jax.training.objectives import Metrics, Recipe
from vit_jax.training.user_code import NO_USER_CODE, UserCode

log = logging.getLogger(__name__)


def set_up(config: Config, dataset: Dataset, splits: Splits, stored: Card | None) -> Setup:
    """Returns the model and the data. It learns a vocabulary, unless the run has stored one."""
    import_extra("sacrebleu", "text")  # before training, and not only for the score at its end
    model, sentences, card = config.model, all_pairs(splits.train), stored
    assert isinstance(model, TranslatorConfig)
    if not isinstance(card, TextCard):
        card = TextCard(model, Vocabulary.learn(sentences[0] + sentences[1], model.vocabulary))
    kept = _short_enough(pair_sizes(*map(card.vocabulary.encode, sentences)), model.max_length)
    for held_out in (splits.val, splits.test):
        require_scorable(card, held_out)

    def initialize(shardings: Tree) -> Tree:
        draw = jit_for_one_call(
            lambda n: card.initialize(jax.random.key(n)), card.parameters, out_shardings=shardings
        )
        return draw(config.seed)

    return Setup(card, dataclasses.replace(splits, train=Subset(splits.train, kept)), initialize)


def runner(config: Config, card: TextCard, mesh: Mesh, dtype: str, user: UserCode) -> Runner:
    return TextRunner(card, mesh, dtype, remat=config.remat)


def feed(config: Config, setup: Setup, mesh: Mesh) -> TextFeed:
    assert isinstance(setup.card, TextCard)
    return TextFeed(config, setup.card, setup.splits.train, mesh)


def recipe(
    config: Config, runner: Runner, train: Source | None, user: UserCode = NO_USER_CODE
) -> Recipe:
    def objective(
        params: Tree, frozen: Tree, state: Tree, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Array, Tree, Metrics]:
        source, target = batch["source"], batch["target"]
        logits, _ = runner.train({"params": params}, source, target, seeds=batch["seeds"])
        losses = cross_entropy(logits, target, config.label_smoothing)
        return jnp.sum(losses * batch["weights"]), state, {}

    return Recipe([], objective)


def evaluator(config: Config, runner: Runner, user: UserCode) -> Evaluator:
    """Returns an evaluator that translates in float32, whatever the precision of training."""
    return TextEvaluator(TextRunner(runner.card, runner.mesh, "float32"), config.batch_eval)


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
