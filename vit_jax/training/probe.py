"""The linear probe: a linear head on a frozen, pretrained backbone.

It is the whole of a run, or the start of a fine-tune. The backbone runs once for each image, and
its features are cached, so fitting the probe again costs little.
"""

import contextlib
import dataclasses
import functools
import logging
from typing import Any

import jax
import numpy as np
import threadpoolctl
from jax.sharding import Mesh

from vit_jax.config.schema import Config
from vit_jax.data.label_preserving import Predictor
from vit_jax.data.photos.collection import groups_of
from vit_jax.data.source import Source, labels_of, sample_of
from vit_jax.models.card import ImageCard
from vit_jax.models.tracing import Tree
from vit_jax.predict import calibration
from vit_jax.predict.evaluator import ImageEvaluator
from vit_jax.predict.runner import FrozenBackbone
from vit_jax.storage.checkpoints import Checkpoint
from vit_jax.storage.metrics import Row
from vit_jax.system import parallel
from vit_jax.tasks.task import image_task
from vit_jax.training import callbacks, images
from vit_jax.training.callbacks import Progress, Step
from vit_jax.training.feeds import Setup
from vit_jax.training.lifecycle import Fitted, Method, Session
from vit_jax.training.refitting import Refitter
from vit_jax.training.selection import (
    FOLDS,
    Candidate,
    Selection,
    assign_folds,
    poolings_of,
    with_bursts,
)
from vit_jax.training.step import TrainState

_MOST_FOR_A_START = 50_000  # training images, where the probe only starts a fine-tune
_MOST_FOR_EARLIER_BLOCKS = 50_000  # training images, whose features must all fit in memory
_SCORING_FOLDS = 10  # so that each head is fitted to about as many photos as the run's own

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Choice:
    card: ImageCard
    variables: Tree  # as NumPy arrays
    chosen: Candidate
    candidates: list[Candidate]


class LinearProbe(Method):
    """Fits a linear head on frozen features, and chooses it by cross-validation.

    The probe also chooses how a ViT's tokens are pooled, and whether earlier blocks are read. That
    is part of the model's card, so a new run fits the probe at once. A run with a stored card fits
    it only when the weights are needed.
    """

    total_steps = 1

    def __init__(self, config: Config, setup: Setup, mesh: Mesh, dtype: str, is_new: bool) -> None:
        assert isinstance(setup.card, ImageCard)
        self._config, self._setup, self._is_new = config, setup, is_new
        self._backbone = FrozenBackbone(setup.card, mesh, dtype)
        self.card = self._choice.card if is_new else setup.card
        is_same = self.card == setup.card
        self.runner = self._backbone if is_same else FrozenBackbone(self.card, mesh, dtype)
        self.evaluator = ImageEvaluator(self.runner, config.batch_eval)
        self.shapes, self.shardings = TrainState.of(self.card.shapes), parallel.replicated(mesh)

    def describe(self) -> str:
        return "a linear probe on frozen features"

    def fit(self, session: Session, saved: Checkpoint | None) -> Fitted:
        """Fits and saves the probe. It logs a row for each candidate head, the chosen one last."""
        choice, splits, progress = self._choice, self._setup.splits, Progress(step=1)
        progress.start_clock(session.began)
        tried = [x for x in choice.candidates if x is not choice.chosen] + [choice.chosen]
        state = TrainState.of(parallel.place(self.variables(), self.shardings))
        step = Step(1, True, state, rows=[{"step": n, **_row(x)} for n, x in enumerate(tried, 1)])
        callbacks.Validate(self.evaluator, splits.val, 0, progress)(step)
        with contextlib.closing(callbacks.Log(session.run, 0, 0, session.listeners)) as write:
            write(step)
        with contextlib.closing(callbacks.Save(session.run, self._config, progress)) as save:
            save(step)
        flops = len(splits.train) * self.card.flops(*self.card.example())
        return Fitted(state.weights, progress, _row(choice.chosen) | {"train_flops": flops})

    def variables(self) -> Tree:
        return self._choice.variables

    def progress(self) -> Progress:
        val, evaluator = self._setup.splits.val, self.evaluator
        scores = evaluator.validate(self.variables(), val) if len(val) else {}
        return Progress(probe_score=scores.get(evaluator.validation_metric.name))

    def predictor(self) -> Predictor:
        variables = self.runner.place(self.variables())
        return Predictor(
            self.card.preprocessing, functools.partial(self.evaluator.predict, variables)
        )

    def refitter(self) -> Refitter:
        config, setup, chosen = self._config, self._setup, lambda: self._choice.chosen
        weights = images.class_weights(config, image_task(self.card), setup.splits.train)
        return Refitter(self.runner, self._train, setup.splits.val, weights, chosen)

    def cross_validate(self, variables: Tree) -> dict[str, Any]:
        """Returns the fields of result.json that score the chosen head by grouped cross-validation.

        It takes the training and the validation split together, and leaves the test split alone.
        """
        chosen, splits, task = self._choice.chosen, self._setup.splits, self.evaluator.task
        runners = [(self._backbone.for_training(), splits.train), (self._backbone, splits.val)]
        parts = [(runner, source) for runner, source in runners if len(source)]
        width = self.card.feature_width
        features = np.concatenate(
            [runner.features(self.variables(), x, width) for runner, x in parts]
        )
        labels = np.concatenate([labels_of(source) for _, source in parts])
        groups = np.concatenate(
            [groups_of(splits.train), len(splits.train) + groups_of(splits.val)]
        )
        selection = self._selection(features, labels, {chosen.pooling: self.card})
        folds = assign_folds(groups, self.card.label_format.strata(labels), _SCORING_FOLDS)
        with threadpoolctl.threadpool_limits(1):  # on a busy machine, BLAS threads only spin
            held = selection.cross_validate(chosen, folds)
        if not held:
            return {}
        rows, logits = held
        scores = task.predictions(logits, labels[rows]).scores(groups[rows])
        wanted = (task.metric.name, "interval", "examples", "groups")
        return {f"cross_validated_{name}": scores[name] for name in wanted if name in scores}

    @functools.cached_property
    def _choice(self) -> _Choice:
        runner, train = self._backbone, self._train
        cards = self._cards_to_try(len(train))
        widths, labels = [card.feature_width for card in cards.values()], labels_of(train)
        variables = self._setup.initialize(parallel.replicated(runner.mesh))
        features = runner.for_training().features(variables, train, max(widths))
        with threadpoolctl.threadpool_limits(1):
            strata = runner.card.label_format.strata(labels)
            selection = self._selection(features, labels, cards)
            last_block = max(x.width - x.earlier for x in selection.poolings.values())
            groups = with_bursts(groups_of(train), strata, features[:, :last_block])
            candidates = selection.candidates(assign_folds(groups, strata, FOLDS))
            chosen = selection.best(candidates)
            head = selection.fit(chosen)
        how = "by cross-validation" if len(candidates) > 1 else "without examples to hold out"
        log.info(
            f"Chose {how}: {chosen.kind.name} on the {chosen.pooling}, penalty {chosen.penalty:g}."
        )
        variables = self._calibrated(jax.device_get(variables), head)
        return _Choice(cards[chosen.pooling], variables, chosen, candidates)

    @functools.cached_property
    def _train(self) -> Source:
        train = self._setup.splits.train
        return train if self._config.finetune.probe else sample_of(train, _MOST_FOR_A_START)

    def _cards_to_try(self, examples: int) -> dict[str, ImageCard]:
        """Returns the poolings to choose from, by name. A stored run has chosen already."""
        card = self._backbone.card
        if not self._is_new:
            return {name: other for name, other in card.poolings().items() if other == card}
        is_allowed = self._config.finetune.earlier_blocks and examples <= _MOST_FOR_EARLIER_BLOCKS
        return {
            name: other
            for name, other in card.poolings().items()
            if is_allowed or not other.earlier_blocks
        }

    def _calibrated(self, variables: Tree, head: calibration.Head) -> Tree:
        """Returns the variables with this head, which is rescaled on any validation split."""
        config, runner, val = self._config, self._backbone, self._setup.splits.val
        if len(val) and config.calibrate is not False:
            logits, _, labels = calibration.validation_outputs(
                runner, head.put_in(variables), val, config.batch_eval
            )
            head = calibration.rescaling_for(image_task(runner.card), logits, labels).of(head)
        return head.put_in(variables)

    def _selection(
        self, features: np.ndarray, labels: np.ndarray, cards: dict[str, ImageCard]
    ) -> Selection:
        task = image_task(self._backbone.card)
        weights = images.class_weights(self._config, task, self._setup.splits.train)
        return Selection(task, features, labels, poolings_of(cards), weights)


def _row(candidate: Candidate) -> Row:
    pooling, kind, penalty, loss, _ = candidate
    row = {"head": kind.name, "pooling": pooling, "penalty": penalty}
    return row if np.isnan(loss) else {**row, "cross_validation_loss": loss}
