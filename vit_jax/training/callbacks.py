"""What happens after each step. The training loop calls these callbacks in order."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from vit_jax.config.schema import Config
from vit_jax.data.source import Source
from vit_jax.models.tracing import Tree
from vit_jax.predict import calibration
from vit_jax.predict.calibration import Head
from vit_jax.predict.evaluator import Evaluator, ImageEvaluator
from vit_jax.storage.checkpoints import NotFinite
from vit_jax.storage.metrics import MetricsWriter, Row
from vit_jax.storage.run import Run
from vit_jax.system import hosts, parallel
from vit_jax.system.errors import Interrupted
from vit_jax.training.step import TrainState

Listener = Callable[[int, Row], Any]  # a user's callback

_FLUSH_SECONDS = 30

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Step:
    """One finished step, as the callbacks see it. Its state is valid until the next one."""

    number: int  # from 1
    is_last: bool
    state: TrainState
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)  # still on the device
    rows: list[Row] = dataclasses.field(default_factory=list)  # to be logged
    fetched: tuple[float, float] = (0, 0)  # when its batch was asked for, and when it came

    def is_due(self, every: int) -> bool:
        """Whether this step is a multiple of `every`, or the last one."""
        return self.is_last or (every > 0 and self.number % every == 0)


@dataclasses.dataclass
class Progress:
    """The state of a run other than its weights. It is saved with each checkpoint."""

    step: int = 0
    seconds: float = 0.0  # of all invocations so far, when `elapsed` was last called
    pending: list[dict[str, Any]] = dataclasses.field(default_factory=list)  # unlogged metrics
    val_score: float | None = None  # the latest validation score
    best_score: float | None = None
    best_step: int | None = None
    # The validation scores of the rungs that a fine-tune started from. See ladder.py.
    probe_score: float | None = None
    decoder_score: float | None = None
    lora_score: float | None = None
    # The fine-tune's validation score, if the weights of the rung below were kept instead.
    finetuned_score: float | None = None
    stale: int = 0  # validations since the best
    is_over: bool = False  # whether training has stopped early
    more_flops: int = 0  # of LoRA before this run, or of an extended run beyond this schedule

    def start_clock(self, began: float) -> None:
        """Starts timing this invocation, which began at the `time.monotonic` value `began`."""
        self._origin = began - self.seconds

    def fetch_pending(self) -> list[dict[str, float]]:
        """Returns the unlogged metrics as floats, or raises `NotFinite` if the loss diverged.

        The training loop waits here for the device.
        """
        self.pending = jax.tree.map(float, jax.device_get(self.pending))
        if not np.isfinite([metrics["train_loss"] for metrics in self.pending]).all():
            raise NotFinite
        return self.pending

    @property
    def rungs(self) -> dict[str, float]:
        """The validation scores of the rungs below this run, the highest last."""
        scores = {"probe": self.probe_score, "decoder": self.decoder_score, "lora": self.lora_score}
        return {name: score for name, score in scores.items() if score is not None}

    @property
    def score_below(self) -> float | None:
        """The validation score of the rung that this run started from, if there is one."""
        return next(reversed(self.rungs.values()), None)

    def results(self, metric: str) -> dict[str, Any]:
        """Returns the fields of result.json that come from the run's progress."""
        optional: dict[str, Any] = {f"{name}_val_{metric}": x for name, x in self.rungs.items()}
        if self.finetuned_score is not None:
            kept = f"kept_{[*self.rungs][-1]}"
            optional |= {f"finetuned_val_{metric}": self.finetuned_score, kept: True}
        found = {f"val_{metric}": self.val_score, "best_step": self.best_step, "steps": self.step}
        return found | optional

    def elapsed(self) -> float:
        self.seconds = time.monotonic() - self._origin
        return round(self.seconds, 2)


# If a callback has a `close` method, it is called however the training loop ends.
Callback = Callable[[Step], None]


@dataclasses.dataclass(frozen=True)
class Validate:
    """Adds the validation scores to the step's row, and notes the best step."""

    evaluator: Evaluator
    source: Source
    every: int
    progress: Progress

    def is_due(self, step: Step) -> bool:
        return len(self.source) > 0 and step.is_due(self.every)

    def __call__(self, step: Step) -> None:
        if not self.is_due(step):
            return
        metric, progress = self.evaluator.validation_metric, self.progress
        scores = self.evaluator.monitor(step.state.weights, self.source)
        if not np.isfinite(scores.get("loss", 0)):
            raise NotFinite
        score = progress.val_score = scores[metric.name]
        log.info(f"Step {step.number:,}: validation {metric.text(score)}")
        progress.stale += 1
        if progress.best_score is None or metric.is_better(score, progress.best_score):
            progress.best_score, progress.best_step, progress.stale = score, step.number, 0
        step.rows[-1] |= {f"val_{name}": value for name, value in scores.items()}


@dataclasses.dataclass(frozen=True)
class StopEarly:
    """Early stopping: ends training after `patience` validations without a gain.

    However training ends, the last step is given the state of the best one.
    """

    patience: int
    progress: Progress
    state_at: Callable[[int], TrainState]
    finish: Callable[[Step], float]  # it may change the state, and returns its validation score

    def __call__(self, step: Step) -> None:
        progress = self.progress
        if not step.is_last and progress.stale < self.patience:
            return
        if not step.is_last:
            log.info(
                f"Stopping early: no gain in validation within the patience of {self.patience}."
            )
            step.is_last = progress.is_over = True
        if progress.best_step not in (None, step.number):
            log.info(f"The model takes the weights of step {progress.best_step:,}, the best.")
            step.state = self.state_at(progress.best_step or 0)
        progress.val_score = self.finish(step)


@dataclasses.dataclass(frozen=True)
class Refit:
    """Gives the last step a head that is fitted to the trained backbone's features."""

    refitted: Callable[[Tree, float | None], Tree]  # see `Refitter.refitted`
    progress: Progress

    def __call__(self, step: Step) -> None:
        if step.is_last:
            weights = self.refitted(step.state.weights, self.progress.score_below)
            step.state = step.state.with_weights(weights)


@dataclasses.dataclass(frozen=True)
class Calibrate:
    """Scales the last step's head, so that the plain network's probabilities are calibrated."""

    evaluator: ImageEvaluator
    val: Source

    def __call__(self, step: Step) -> None:
        if not step.is_last or not len(self.val):
            return
        state, evaluator = step.state, self.evaluator
        logits, _, labels = calibration.validation_outputs(
            evaluator.runner, state.weights, self.val, evaluator.batch
        )
        if not np.isfinite(logits).all():
            raise NotFinite
        params = state.weights["params"]
        head = calibration.rescaling_for(evaluator.task, logits, labels).of(
            Head(**jax.tree.map(parallel.to_host, params["head"]))
        )
        step.state = state.with_weights(head.put_in(state.weights))


@dataclasses.dataclass(frozen=True)
class KeepStart:
    """Gives the last step the weights that the fine-tune started from, if they are better."""

    evaluator: Evaluator
    progress: Progress
    start: Callable[[], Tree]

    def __call__(self, step: Step) -> None:
        progress, metric = self.progress, self.evaluator.validation_metric
        below, tuned = progress.score_below, progress.val_score
        if not step.is_last or below is None or tuned is None or not metric.is_better(below, tuned):
            return
        step.state = step.state.with_weights(self.start())
        progress.finetuned_score, progress.val_score = tuned, below


class Log:
    """Writes the step's rows, and hands them to the user's callbacks."""

    def __init__(
        self, run: Run, start: int, flush_every: int, listeners: Sequence[Listener]
    ) -> None:
        self._writer = MetricsWriter(run.folder, start) if hosts.is_first() else None
        self._flush_every, self._flushed, self._listeners = flush_every, time.monotonic(), listeners

    def __call__(self, step: Step) -> None:
        for row in step.rows:
            if self._writer:
                self._writer.write(row)
            for listener in self._listeners:
                listener(row["step"], dict(row))
        is_old = time.monotonic() > self._flushed + _FLUSH_SECONDS
        if self._writer and (is_old or step.is_due(self._flush_every)):
            self._writer.flush()
            self._flushed = time.monotonic()

    def close(self) -> None:
        if self._writer:
            self._writer.close()


class Save:
    """Saves a checkpoint when one is due, and at the best step.

    After a stop signal, it saves a checkpoint and interrupts the run.
    """

    def __init__(
        self,
        run: Run,
        config: Config,
        progress: Progress,
        signalled: Callable[[], bool] = lambda: False,
    ) -> None:
        self._checkpoints, self._config, self._progress = run.checkpoints, config, progress
        self._signalled = signalled
        self._checkpoints.delete_leftovers()
        self._existing = self._checkpoints.steps()

    def __call__(self, step: Step) -> None:
        stopping = self._agree_to_stop(step) and not step.is_last
        is_due = (
            step.is_due(self._config.checkpoint_every) or self._progress.best_step == step.number
        )
        if stopping or is_due:
            self._save(step)
        if stopping:
            raise Interrupted(f"Stopped and saved at step {step.number:,}.")

    def close(self) -> None:
        self._checkpoints.wait()

    def _agree_to_stop(self, step: Step) -> bool:
        """Whether any host has received a stop signal.

        Asking the other hosts waits for the devices, so they are asked only at logged steps.
        """
        can_ask = not hosts.are_several() or step.is_due(self._config.progress_every)
        return can_ask and hosts.any_of(self._signalled())

    def _save(self, step: Step) -> None:
        progress = self._progress
        if step.number not in self._existing:
            progress.fetch_pending()
            progress.elapsed()
            self._checkpoints.save(step.number, step.state._asdict(), dataclasses.asdict(progress))
        self._checkpoints.prune(self._config.keep_checkpoints, {progress.best_step})
