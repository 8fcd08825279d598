"""Gradient descent: the step, compiled over the devices, and the training loop around it."""

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp

from vit_jax.config.schema import Config
from vit_jax.data.loader import Batch
from vit_jax.data.source import Source
from vit_jax.models.card import Card
from vit_jax.models.tracing import Tree, count_flops
from vit_jax.predict.evaluator import Evaluator, ImageEvaluator
from vit_jax.predict.runner import Runner
from vit_jax.storage.checkpoints import Checkpoint, NotFinite
from vit_jax.storage.formats import Damaged
from vit_jax.storage.metrics import MetricsWriter, read_rows
from vit_jax.storage.run import Run
from vit_jax.system import hosts, parallel, runtime, signals
from vit_jax.system.errors import Diverged
from vit_jax.training import callbacks, feeds
from vit_jax.training.callbacks import Callback, Listener, Progress, Step
from vit_jax.training.feeds import Feed, Schedule
from vit_jax.training.gradients import fully_sharded, make_gradients
from vit_jax.training.ladder import Rung
from vit_jax.training.lifecycle import Fitted, Method, Session
from vit_jax.training.measuring import Measure, profiled
from vit_jax.training.objectives import Recipe
from vit_jax.training.optimizer import learning_rates, make_optimizer, split
from vit_jax.training.refitting import Refitter
from vit_jax.training.step import TrainState, train_step

S = TypeVar("S", bound=Schedule)

log = logging.getLogger(__name__)


class Trainer:
    """The shapes of the training state, and the compiled step. It needs no data."""

    def __init__(
        self,
        config: Config,
        runner: Runner,
        recipe: Recipe,
        total_steps: int,
    ) -> None:
        optimizer = config.code.get("optimizer")  # the user's own, in place of the config's
        layout, mesh, execution = runner.card.layout, runner.mesh, runner.execution
        self.config, self.runner, self.recipe = config, runner, recipe
        self.has_own_optimizer = optimizer is not None
        sharers = mesh if execution.per_device else None  # an accelerator's Muon takes little time
        self.optimizer = make_optimizer(config, layout, total_steps, optimizer, sharers)
        self._split = functools.partial(split, layout=layout, config=config.finetune)
        self.shapes: TrainState = jax.eval_shape(self.create_state, runner.card.shapes)
        self.shardings = parallel.shardings(mesh, self.shapes, config.sharding)
        gradients = make_gradients(recipe.objective, execution, mesh, config.accum_steps)
        if config.sharding == "fsdp":
            gradients = fully_sharded(gradients, mesh, self._split(self.shardings.params)[0])
        step = functools.partial(
            train_step,
            transforms=recipe.transforms,
            split=self._split,
            gradients=gradients,
            optimizer=self.optimizer,
            rates=lambda step: {} if optimizer else learning_rates(config, total_steps, step),
            ema=config.ema,
            seed=config.seed,
        )
        self.step = jax.jit(  # splits each batch across the mesh, and updates the state in place
            step,
            in_shardings=(self.shardings, parallel.by_example(mesh)),
            out_shardings=(self.shardings, parallel.replicated(mesh)),
            donate_argnums=0,
            compiler_options=execution.compiler_options,
        )

    def create_state(self, variables: Tree) -> TrainState:
        state = TrainState.of(variables)
        return state._replace(
            step=jnp.zeros((), jnp.int32),
            opt_state=self.optimizer.init(self._split(state.params)[0]),
            ema=variables if self.config.ema else {},
        )

    def trace(self, batch: Batch) -> jax.stages.Traced:
        """Traces the step from shapes alone."""
        return self.step.trace(self.shapes, batch)


@dataclasses.dataclass
class GradientDescent(Method):
    trainer: Trainer
    feed: Feed
    # Takes shardings, and returns the initial variables, placed on the devices accordingly.
    initialize: Callable[[Tree], Tree]
    evaluator: Evaluator
    val: Source
    eval_every: int
    calibrates: bool  # whether the last step's head is rescaled on the validation split
    below: Rung | None = None  # the rung that a fine-tune starts from, in place of `initialize`
    keeps_start: bool = False  # whether that rung's weights are kept, if they are the better ones
    refitter: Refitter | None = None  # fits the head before and after, if no step trains it

    def __post_init__(self) -> None:
        self.shapes, self.shardings = self.trainer.shapes, self.trainer.shardings
        self.total_steps = self.feed.total_steps

    def describe(self) -> str:
        config = self.trainer.config
        lora = f", LoRA of rank {config.finetune.lora_rank}" if config.finetune.lora else ""
        return feeds.describe(self.feed, config.batch) + lora

    def fit(self, session: Session, saved: Checkpoint | None) -> Fitted:
        state, progress = self._start(session.run, saved)
        progress.start_clock(session.began)
        steps = self.loop(session.run, state, progress, session.listeners)
        for step in (
            profiled(steps, session.run.folder / "tensorboard") if session.profile else steps
        ):
            state = step.state
        flops = self.feed.flops(progress.step) + progress.more_flops
        return Fitted(state.weights, progress, {"train_flops": flops})

    def initial_state(self) -> TrainState:
        runtime.require_memory(
            sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(self.shapes))
            // jax.process_count(),
            f"Training {self.trainer.runner.card.parameters:,} parameters",
            "Choose a smaller config.model.",
        )
        at = self.shardings.variables
        if self.below:
            start = self.below.variables()
            start = self.refitter.softened(start) if self.refitter else start
            variables = parallel.place(start, at)
        else:
            variables = self.initialize(at)
        return jax.jit(self.trainer.create_state, out_shardings=self.shardings)(variables)

    def loop(
        self, run: Run, state: TrainState, progress: Progress, listeners: Sequence[Listener] = ()
    ) -> Iterator[Step]:
        """The training loop. It yields each step once the callbacks have seen it."""
        config = self.trainer.config
        try:
            with contextlib.ExitStack() as stack:
                signalled = stack.enter_context(signals.stop_requests())
                after_each_step: list[Callback] = [
                    *self._monitors(run, progress),
                    callbacks.Log(run, progress.step, config.checkpoint_every, listeners),
                    callbacks.Save(run, config, progress, signalled),
                ]
                for callback in after_each_step:
                    stack.callback(getattr(callback, "close", lambda: None))
                for step in () if progress.is_over else self.steps(state, progress.step):
                    progress.step = step.number
                    for callback in after_each_step:
                        callback(step)
                    yield step
                    if step.is_last:
                        break
        except NotFinite:
            raise self._divergence(run, progress.step) from None

    def steps(self, state: TrainState, start: int) -> Iterator[Step]:
        """Yields after each step without waiting for the devices to finish it."""
        batches = self.feed.batches(start)
        for number in range(start + 1, self.total_steps + 1):
            # The first step compiles. Several hosts must agree before any of them stops.
            can_quit = number == start + 1 and not hosts.are_several()
            with signals.nothing_to_save() if can_quit else contextlib.nullcontext():
                asked, batch, received = time.monotonic(), next(batches), time.monotonic()
                state, metrics = self.trainer.step(state, batch)
            yield Step(number, number == self.total_steps, state, metrics, [], (asked, received))

    def _monitors(self, run: Run, progress: Progress) -> list[Callback]:
        """Returns the callbacks that measure and validate, and that choose the final weights."""
        config, evaluator = self.trainer.config, self.evaluator
        validate = callbacks.Validate(evaluator, self.val, self.eval_every, progress)

        def wants_row(step: Step) -> bool:
            return step.is_due(config.progress_every) or validate.is_due(step)

        measure = Measure(self.feed, self.trainer.runner, config.batch, wants_row, progress)
        finishers: list[Callback] = []
        if self.refitter:
            finishers.append(callbacks.Refit(self.refitter.refitted, progress))
        if self.calibrates and isinstance(evaluator, ImageEvaluator):
            finishers.append(callbacks.Calibrate(evaluator, self.val))
        monitors: list[Callback]
        if config.patience:  # early stopping chooses the state to finish
            stop_early = self._stop_early(run, progress, finishers)
            monitors = [measure, validate, measure.restart, stop_early]
        else:
            monitors = [measure, *finishers, validate, measure.restart]
        if self.below and self.keeps_start:
            monitors.append(callbacks.KeepStart(evaluator, progress, self.below.variables))
        return monitors

    def _stop_early(self, run: Run, progress: Progress, finishers: list[Callback]) -> Callback:
        def state_at(number: int) -> TrainState:
            run.checkpoints.wait()
            return TrainState(**run.checkpoints.load(number, *self.layout()).items)

        def finish(step: Step) -> float:
            for finisher in finishers:
                finisher(step)
            scores = self.evaluator.monitor(step.state.weights, self.val)
            return scores[self.evaluator.validation_metric.name]

        return callbacks.StopEarly(self.trainer.config.patience or 0, progress, state_at, finish)

    def _start(self, run: Run, saved: Checkpoint | None) -> tuple[TrainState, Progress]:
        if saved:
            log.info(f"Resuming from step {saved.step:,}.")
            return TrainState(**saved.items), Progress(**saved.progress)
        if self.trainer.config.extends:
            return self._continuing(run, Run(self.trainer.config.extends))
        is_comparable = "metric" not in self.trainer.config.code  # a probe has the task's metric
        progress = self.below.progress() if self.below and is_comparable else Progress()
        return self.initial_state(), progress

    def _continuing(self, run: Run, earlier: Run) -> tuple[TrainState, Progress]:
        """Returns the last state and the progress of the run that this one extends.

        The earlier run's logged metrics are copied. Its best checkpoint is not.
        """
        result = earlier.result() or {}
        try:
            saved = earlier.checkpoints.load(result["steps"], *self.layout())
        except Damaged as error:
            raise Damaged(f"{error} Run its training command again to rebuild it.") from None
        log.info(f"Going on from step {saved.step:,} of {earlier.folder}.")
        if hosts.is_first():
            MetricsWriter(run.folder, saved.step, read_rows(earlier.folder)).close()
        progress = Progress(saved.step, result["total_seconds"])
        progress.more_flops = result["train_flops"] - self.feed.flops(saved.step)
        for name, score in Progress(**saved.progress).rungs.items():
            setattr(progress, f"{name}_score", score)
        return TrainState(**saved.items), progress

    def _divergence(self, run: Run, step: int) -> Diverged:
        steps = run.checkpoints.steps()
        kept = f"The last good checkpoint, of step {steps[-1]:,}, is kept. " if steps else ""
        rate = "optimizer.muon_lr and " if self.trainer.config.optimizer.name == "muon" else ""
        cure = f"Lower {rate}base_lr or set grad_norm_clip"
        if self.trainer.has_own_optimizer:
            cure = "Lower your optimizer's learning rate or clip its gradients"
        return Diverged(
            f"The loss became NaN or infinite by step {step:,}: training stopped. "
            f"{kept}{cure}, in a new --workdir."
        )


def with_optimizer(schedule: S, config: Config, card: Card) -> S:
    """Returns the schedule with the FLOPs of the optimizer's matrix products added to each step.

    Of the built-in optimizers, only Muon has any.
    """
    own = config.code.get("optimizer")
    if own is None and config.optimizer.name != "muon":
        return schedule
    optimizer = make_optimizer(config, card.layout, schedule.total_steps, own)
    params = split(card.shapes["params"], card.layout, config.finetune)[0]
    flops = count_flops(lambda x: optimizer.update(x, optimizer.init(x), x), params)
    return schedule.with_overhead(flops)
