"""What happens after each step. The loop calls these in order, and knows nothing of them."""

import dataclasses
import logging
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from vit_jax.config.schema import Config
from vit_jax.data.source import Source
from vit_jax.run.progress import Progress
from vit_jax.storage.metrics import MetricsWriter, Row
from vit_jax.storage.run import Run
from vit_jax.system import allocator, hosts, parallel, terminal
from vit_jax.system.errors import Interrupted
from vit_jax.tasks.images import ImageTask
from vit_jax.tasks.task import Task
from vit_jax.training.descent import Schedule
from vit_jax.training.heads import Head
from vit_jax.training.method import Step

Callback = Callable[[Step], None]  # one with a `close` method has it called, however the loop ends
Listener = Callable[[int, Row], Any]  # a user's callback

_BAR = "{percentage:3.0f}%|{bar}| {desc}, {remaining} left"

log = logging.getLogger(__name__)


class Diverged(Exception):
    """A loss or a weight is NaN or infinite."""


def monitors(
    config: Config,
    task: Task,
    schedule: Schedule,
    val: Source,
    before_validating: Sequence[Callback],
    progress: Progress,
) -> list[Callback]:
    """The callbacks that make the rows of gradient descent."""
    validate = Validate(task, val, config.eval_every, progress)

    def wants_row(step: Step) -> bool:
        return step.is_due(config.progress_every) or validate.is_due(step)

    measure = Measure(schedule, config.batch, wants_row, progress)
    return [measure, *before_validating, validate, measure.restart]


class Measure:
    """Adds a row with the mean of the metrics and the speed, and moves the progress bar."""

    def __init__(
        self, schedule: Schedule, batch: int, is_due: Callable[[Step], bool], progress: Progress
    ) -> None:
        self._schedule, self._batch, self._is_due, self._progress = (
            schedule,
            batch,
            is_due,
            progress,
        )
        self._mark: tuple[int, float] | None = None  # the step and time that speed is measured from
        done, total = schedule.flops(progress.step), schedule.flops(schedule.total_steps)
        self._bar = terminal.progress_bar(
            "compiling", total, "FLOP", at_once=True, initial=done, bar_format=_BAR
        )

    def __call__(self, step: Step) -> None:
        if not self._mark:  # compiling is over
            allocator.release_freed_memory()
            self._mark = step.number - 1, time.monotonic()
            self._bar.unpause()
        self._progress.pending.append(step.metrics)
        if self._is_due(step):
            step.rows.append(self._row(step.number, *self._mark))

    def restart(self, step: Step) -> None:
        """Leaves the callbacks between `self` and this one out of the speed."""
        if step.rows:
            self._mark = step.number, time.monotonic()

    def close(self) -> None:
        self._bar.close()

    def _row(self, number: int, first: int, since: float) -> Row:
        pending, schedule = fetch_pending(self._progress), self._schedule
        means = {
            name: float(np.mean([x[name] for x in pending if name in x])) for name in pending[-1]
        }
        speed = (number - first) * self._batch / (time.monotonic() - since)
        pending.clear()
        status = f"loss {means['train_loss']:.3f}, {speed:,.0f} {schedule.unit}/s"
        self._bar.set_description_str(f"{number}/{schedule.total_steps}, {status}", refresh=False)
        self._bar.update(schedule.flops(number) - self._bar.n)
        return {
            "step": number,
            **means,
            "epoch": number * self._batch / schedule.examples,
            "train_flops": schedule.flops(number),
            "seconds": self._progress.elapsed(),
            "examples_per_second": round(speed, 1),
        }


@dataclasses.dataclass(frozen=True)
class Validate:
    """Adds the validation scores to the step's row, and notes the best step."""

    task: Task
    source: Source
    every: int
    progress: Progress

    def is_due(self, step: Step) -> bool:
        return len(self.source) > 0 and step.is_due(self.every)

    def __call__(self, step: Step) -> None:
        if not self.is_due(step):
            return
        metric, progress = self.task.validation_metric, self.progress
        scores = self.task.validate(step.state.weights, self.source)
        if not np.isfinite(scores["loss"]):
            raise Diverged
        score = progress.val_score = scores[metric.name]
        log.info(f"Step {step.number:,}: validation {metric.text(score)}")
        if progress.best_score is None or metric.is_better(score, progress.best_score):
            progress.best_score, progress.best_step = score, step.number
        step.rows[-1] |= {f"val_{metric.name}": score, "val_loss": scores["loss"]}


@dataclasses.dataclass(frozen=True)
class Calibrate:
    """Scales the last step's head, so that the plain network's probabilities are calibrated."""

    task: ImageTask
    val: Source

    def __call__(self, step: Step) -> None:
        if not step.is_last or not len(self.val):
            return
        state = step.state
        logits, _, labels = self.task.calibration_sample(state.weights, self.val)
        if not np.isfinite(logits).all():
            raise Diverged
        params = state.weights["params"]
        head = self.task.rescaling(logits, labels).of(
            Head(**jax.tree.map(parallel.to_host, params["head"]))
        )
        shardings = jax.tree.map(lambda x: x.sharding, params["head"])
        params = {**params, "head": parallel.place(head._asdict(), shardings)}
        changes = {"ema": {**state.ema, "params": params}} if state.ema else {"params": params}
        step.state = state._replace(**changes)


class Log:
    """Writes the step's rows, and hands them to the user's callbacks."""

    def __init__(self, run: Run, start: int, listeners: Sequence[Listener]) -> None:
        self._writer = MetricsWriter(run.folder, start) if hosts.is_lead() else None
        self._listeners = listeners

    def __call__(self, step: Step) -> None:
        for row in step.rows:
            if self._writer:
                self._writer.write(row)
            for listener in self._listeners:
                listener(row["step"], dict(row))


class Save:
    """Saves when that is due and at the best step. After a signal, it saves and stops the run."""

    def __init__(
        self, run: Run, config: Config, progress: Progress, signalled: Callable[[], bool]
    ) -> None:
        self._checkpoints, self._config, self._progress = run.checkpoints, config, progress
        self._signalled, self._saved_best = signalled, progress.best_step
        self._prune()
        self._existing = self._checkpoints.steps()

    def __call__(self, step: Step) -> None:
        stopping = self._agree_to_stop(step) and not step.is_last
        is_due = (
            step.is_due(self._config.checkpoint_every) or self._progress.best_step == step.number
        )
        if (stopping or is_due) and step.number not in self._existing:
            self._save(step)
        if stopping or step.is_last:
            self._prune()
        if stopping:
            raise Interrupted(f"Stopped and saved at step {step.number:,}.")

    def close(self) -> None:
        self._checkpoints.wait()

    def _agree_to_stop(self, step: Step) -> bool:
        """Asking the other hosts waits for the devices, so that is left to the logged steps."""
        can_ask = not hosts.are_several() or step.is_due(self._config.progress_every)
        return can_ask and hosts.any_of(self._signalled())

    def _save(self, step: Step) -> None:
        fetch_pending(self._progress)
        weights = jax.tree.leaves(step.state.variables)
        if not all(np.isfinite(parallel.to_host(x)).all() for x in weights):
            raise Diverged
        self._progress.elapsed()
        self._prune()
        self._checkpoints.save(
            step.number, step.state._asdict(), dataclasses.asdict(self._progress)
        )
        self._saved_best = self._progress.best_step

    def _prune(self) -> None:
        self._checkpoints.prune(self._config.keep_checkpoints, {self._saved_best})


def fetch_pending(progress: Progress) -> list[dict[str, float]]:
    """The one place where the loop waits for the device."""
    progress.pending = jax.tree.map(float, jax.device_get(progress.pending))
    if not np.isfinite([metrics["train_loss"] for metrics in progress.pending]).all():
        raise Diverged
    return progress.pending
