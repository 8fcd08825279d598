"""The linear probe: a head on a frozen, pretrained model, fitted in one step."""

import dataclasses
import logging
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
import threadpoolctl

from vit_jax.data.own.photos import groups_of
from vit_jax.data.source import Source, labels_of, strata
from vit_jax.inference.images import FrozenBackbone
from vit_jax.models.card import ImageCard
from vit_jax.models.tracing import Tree
from vit_jax.storage.metrics import Row
from vit_jax.system import parallel
from vit_jax.training import folds
from vit_jax.training.method import Step
from vit_jax.training.selection import FOLDS, Candidate, Judge, Selection
from vit_jax.training.state import TrainState

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Probed:
    card: ImageCard
    variables: Tree  # NumPy arrays
    chosen: Candidate
    candidates: list[Candidate]


def probe(
    runner: FrozenBackbone, task: Judge, variables: Tree, train: Source, may_pool: bool
) -> Probed:
    """`may_pool` allows other features than the card's."""
    cards = pooled_cards(runner.card)
    cards = {name: card for name, card in cards.items() if may_pool or card == runner.card}
    features, labels = runner.for_training().features(variables, train), labels_of(train)
    widths = {name: card.feature_width for name, card in cards.items()}
    with threadpoolctl.threadpool_limits(1):  # on a busy machine, BLAS threads only spin
        classes = strata(labels, runner.card.task)
        groups = folds.with_bursts(groups_of(train), classes, features)
        selection = Selection(task, features, labels, widths)
        candidates = selection.candidates(folds.assign(groups, classes, FOLDS))
        chosen = selection.best(candidates)
        head = selection.fit(chosen)
    how = "by cross-validation" if len(candidates) > 1 else "without examples to hold out"
    log.info(
        f"Chose {how}: {chosen.kind.name} on the {chosen.pooling}, penalty {chosen.penalty:g}."
    )
    variables = jax.device_get(variables)
    variables = {**variables, "params": {**variables["params"], "head": head._asdict()}}
    return Probed(cards[chosen.pooling], variables, chosen, candidates)


def pooled_cards(card: ImageCard) -> dict[str, ImageCard]:
    return {
        name: card if model == card.model else dataclasses.replace(card, model=model)
        for name, model in card.model.poolings().items()
    }


class LinearProbe:
    total_steps = 1
    can_resume = False  # the features are cached, so starting again costs little

    def __init__(self, runner: FrozenBackbone, probed: Callable[[], Probed], examples: int) -> None:
        self._card, self._probed, self._examples = runner.card, probed, examples
        self.shapes = TrainState.of(runner.card.shapes)
        self.shardings = parallel.replicated(runner.mesh)

    def describe(self) -> str:
        return "a linear head on frozen features"

    def initial_state(self) -> TrainState:
        return TrainState.of(parallel.place(self._probed().variables, self.shardings))

    def steps(self, state: TrainState, start: int) -> Iterator[Step]:
        """The step logs a row for each head that was tried, and the chosen one last."""
        probed = self._probed()
        tried = [x for x in probed.candidates if x is not probed.chosen] + [probed.chosen]
        yield Step(1, True, state, rows=[{"step": n, **_row(x)} for n, x in enumerate(tried, 1)])

    def flops(self, steps: int) -> int:
        return self._examples * self._card.flops(*self._card.example())

    def result(self) -> dict[str, Any]:
        return _row(self._probed().chosen)


def _row(candidate: Candidate) -> Row:
    pooling, kind, penalty, loss, _ = candidate
    row = {"head": kind.name, "pooling": pooling, "penalty": penalty}
    return row if np.isnan(loss) else {**row, "cross_validation_loss": loss}
