"""The training loop: around the steps it logs, validates, saves and stops."""

import contextlib
import dataclasses
import logging
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from vit_jax.storage.metrics import MetricsWriter, Row
from vit_jax.storage.run import Run
from vit_jax.system import allocator, hosts, parallel
from vit_jax.system.errors import Interrupted, UserError
from vit_jax.training.progress import ProgressBar
from vit_jax.training.signals import stop_requests
from vit_jax.training.state import TrainState
from vit_jax.training.trainer import Trainer

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Notes:
    """What the loop knows besides the state. It is saved with each checkpoint."""

    step: int = 0
    seconds: float = 0.0  # of all sittings so far
    losses: list[Any] = dataclasses.field(default_factory=list)  # since the last logged row
    val_accuracy: float | None = None  # the latest
    best_accuracy: float | None = None
    best_step: int | None = None


def resume(run: Run, trainer: Trainer) -> tuple[TrainState, Notes] | None:
    """The newest whole checkpoint, on the trainer's devices."""
    found = run.checkpoints.load_newest_whole(trainer.shapes._asdict())
    if found is None:
        return None
    return parallel.place(TrainState(**found[0]), trainer.shardings), Notes(**found[1])


class Loop:
    """One sitting of a run, from the step in `notes` on. It `began` then, by `time.monotonic`."""

    def __init__(self, trainer: Trainer, run: Run, notes: Notes, began: float) -> None:
        self.trainer, self.problem, self.run, self.notes = trainer, trainer.problem, run, notes
        self._origin = began - notes.seconds
        self._saved_best = notes.best_step
        self._mark: tuple[int, float] | None = None  # the step and time that speed is measured from
        self._writer = MetricsWriter(run.folder, notes.step) if hosts.is_lead() else None
        self._bar = ProgressBar(notes.step, self.problem.total_steps, self.problem.unit)

    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def steps(self, state: TrainState) -> Iterator[TrainState]:
        """Trains to the end, and yields the state after each step."""
        config, notes = self.trainer.config, self.notes
        steps = self.trainer.steps(state, self.problem.batches(notes.step), notes.step)
        with stop_requests() as signalled, contextlib.closing(self._bar), self._saving():
            for step, state, metrics in steps:
                if not self._mark:  # compiling is over
                    allocator.release_freed_memory()
                    self._mark = notes.step, time.monotonic()
                notes.step = step
                notes.losses.append(metrics["train_loss"])
                validating = len(self.problem.splits.val) > 0 and self._due(config.eval_every)
                if validating or self._due(config.progress_every):
                    self._log(state, validating)
                stopping = self._agree_to_stop(signalled()) and step < self.problem.total_steps
                if stopping or self._due(config.checkpoint_every) or notes.best_step == step:
                    self._save(state)
                if stopping:
                    self._prune()
                    raise Interrupted(f"Stopped and saved at step {step:,}.")
                yield state

    def _agree_to_stop(self, signalled: bool) -> bool:
        """Asking the other hosts waits for the devices, so that is left to the logged steps."""
        can_ask = not hosts.are_several() or self._due(self.trainer.config.progress_every)
        return can_ask and hosts.any_of(signalled)

    def _due(self, every: int) -> bool:
        step = self.notes.step
        return step == self.problem.total_steps or (every > 0 and step % every == 0)

    def _log(self, state: TrainState, validating: bool) -> None:
        self._fetch_losses()
        row = self._training_row()
        if validating:
            row |= self._validation_row(state)
        if self._writer:
            self._writer.write(row)
        self.notes.losses.clear()
        self._mark = self.notes.step, time.monotonic()

    def _training_row(self) -> Row:
        assert self._mark
        problem, step, batch = self.problem, self.notes.step, self.trainer.config.batch
        first, seconds = self._mark[0], time.monotonic() - self._mark[1]
        loss, speed = float(np.mean(self.notes.losses)), (step - first) * batch / seconds
        flops = problem.flops(step)
        work_left = (problem.flops(problem.total_steps) - flops) / (flops - problem.flops(first))
        self._bar.update(step, loss, speed, seconds * work_left)
        return {
            "step": step,
            "train_loss": loss,
            "epoch": step * batch / len(problem.splits.train),
            "train_flops": flops,
            "seconds": round(self.seconds(), 2),
            "examples_per_second": round(speed, 1),
        }

    def _validation_row(self, state: TrainState) -> Row:
        notes, scores = self.notes, self.problem.validate(state.weights)
        self._require_finite(np.isfinite(scores["loss"]))
        notes.val_accuracy = scores["accuracy"]
        log.info(f"Step {notes.step:,}: validation accuracy {notes.val_accuracy:.2%}")
        if notes.best_accuracy is None or notes.val_accuracy > notes.best_accuracy:
            notes.best_accuracy, notes.best_step = notes.val_accuracy, notes.step
        return {"val_accuracy": scores["accuracy"], "val_loss": scores["loss"]}

    def _save(self, state: TrainState) -> None:
        self._fetch_losses()
        weights = jax.tree.leaves(state.variables)
        self._require_finite(all(np.isfinite(parallel.to_host(x)).all() for x in weights))
        self.notes.seconds = self.seconds()
        self._prune()
        self.run.checkpoints.save(self.notes.step, state._asdict(), dataclasses.asdict(self.notes))
        self._saved_best = self.notes.best_step

    @contextlib.contextmanager
    def _saving(self) -> Iterator[None]:
        """However the block ends, a save in flight is finished first."""
        self._prune()
        try:
            yield
        finally:
            self.run.checkpoints.wait()
        self._prune()

    def _prune(self) -> None:
        self.run.checkpoints.prune(self.trainer.config.keep_checkpoints, {self._saved_best})

    def _fetch_losses(self) -> None:
        """The one place where the loop waits for the device."""
        self.notes.losses = [float(loss) for loss in jax.device_get(self.notes.losses)]
        self._require_finite(bool(np.isfinite(self.notes.losses).all()))

    def _require_finite(self, is_finite: bool) -> None:
        if not is_finite:
            self.run.checkpoints.wait()
            steps = self.run.checkpoints.steps()
            kept = f"The last good checkpoint, of step {steps[-1]:,}, is kept. " if steps else ""
            rate = "optimizer.muon_lr and " if self.trainer.config.optimizer.name == "muon" else ""
            raise UserError(
                f"The loss became NaN or infinite by step {self.notes.step:,}: training stopped. "
                f"{kept}Lower {rate}base_lr or set grad_norm_clip, in a new --workdir."
            )
