"""The linear probe: a head on a frozen, pretrained model, fitted in one step."""

import logging
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import threadpoolctl

from vit_jax.data.source import Source, Splits
from vit_jax.inference.images import FrozenBackbone
from vit_jax.models.tracing import Tree
from vit_jax.storage.metrics import Row
from vit_jax.system import parallel
from vit_jax.training.heads import PENALTIES, WITHOUT_VALIDATION, Examples, Head, fit_heads
from vit_jax.training.method import Step
from vit_jax.training.state import TrainState

log = logging.getLogger(__name__)


class LinearProbe:
    total_steps = 1
    can_resume = False  # the features are cached, so starting again costs little

    def __init__(
        self,
        runner: FrozenBackbone,
        splits: Splits,
        initialize: Callable[[Tree], Tree],
        class_weights: np.ndarray | None = None,
    ) -> None:
        self._runner, self._splits, self._initialize = runner.for_training(), splits, initialize
        self._class_weights, self._chosen = class_weights, Row()
        self.shapes = TrainState.of(runner.card.shapes)
        self.shardings = parallel.replicated(runner.mesh)

    def describe(self) -> str:
        return "a linear head on frozen features"

    def initial_state(self) -> TrainState:
        return TrainState.of(self._initialize(self.shardings))

    def steps(self, state: TrainState, start: int) -> Iterator[Step]:
        """The step logs one row for each penalty that it tried."""
        train, val = (self._examples(state, s) for s in (self._splits.train, self._splits.val))
        with threadpoolctl.threadpool_limits(1):  # on a busy machine, BLAS threads only spin
            head, rows = self._choose(train, val)
        fitted = self._runner.place({"kernel": head.kernel, "bias": head.bias})
        yield Step(1, True, state._replace(params={**state.params, "head": fitted}), rows=rows)

    def result(self) -> dict[str, Any]:
        card = self._runner.card
        return {
            "val_accuracy": self._chosen.get("val_accuracy"),
            "penalty": self._chosen["penalty"],
            "train_flops": len(self._splits.train) * card.flops(*card.example()),
        }

    def _examples(self, state: TrainState, source: Source) -> Examples:
        features, labels = self._runner.features(state.variables, source)
        weights = self._class_weights
        return Examples(
            features, labels, np.ones(len(labels)) if weights is None else weights[labels]
        )

    def _choose(self, train: Examples, val: Examples) -> tuple[Head, list[Row]]:
        """By the loss on the validation split, which is steadier than its accuracy."""
        has_val, rows = len(val.labels) > 0, list[Row]()
        penalties = PENALTIES if has_val else (WITHOUT_VALIDATION,)
        for head in fit_heads(train, len(self._runner.card.class_names), penalties):
            row = {
                "step": len(rows) + 1,
                "penalty": head.penalty,
                "train_loss": head.scores(train)[0],
            }
            if has_val:
                row["val_loss"], row["val_accuracy"] = head.scores(val)
            if not rows or row["val_loss"] < self._chosen["val_loss"]:
                best, self._chosen = head, row
            rows.append(row)
        if has_val:
            accuracy = self._chosen["val_accuracy"]
            log.info(f"Chose the penalty {best.penalty:.0e}: validation accuracy {accuracy:.2%}")
        return best, rows
