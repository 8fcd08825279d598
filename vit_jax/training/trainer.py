"""Builds the state and the compiled steps for a problem."""

import functools
from collections.abc import Iterator

import jax

from vit_jax.data.loader import Batch
from vit_jax.system import parallel
from vit_jax.training.gradients import make_gradients
from vit_jax.training.optimizer import make_optimizer
from vit_jax.training.problem import Problem
from vit_jax.training.state import TrainState, Tree
from vit_jax.training.step import Metrics, compile_step, train_step
from vit_jax.training.tasks import Task


class Trainer:
    def __init__(self, problem: Problem, accum_steps: int | None = None) -> None:
        self.problem, self.config = problem, problem.config
        self._accum_steps = accum_steps or self.config.accum_steps
        self.optimizer = make_optimizer(self.config, problem.total_steps)
        self.shapes: TrainState = jax.eval_shape(self._create, problem.card.shapes())
        self.shardings = parallel.shardings(problem.mesh, self.shapes, self.config.sharding)
        self.compiled = functools.cache(self._compile)

    def initial_state(self) -> TrainState:
        variables = self.problem.initial_variables(self.shardings.variables)
        return jax.jit(self._create, out_shardings=self.shardings)(variables)

    def steps(
        self, state: TrainState, batches: Iterator[Batch], start: int
    ) -> Iterator[tuple[int, TrainState, Metrics]]:
        """Yields after each step, without waiting for it. A state is valid until the next one."""
        for step in range(start, self.problem.total_steps):
            state, metrics = self.compiled(self.problem.task_at(step))(state, next(batches))
            yield step + 1, state, metrics

    def trace(self) -> jax.stages.Traced:
        """The largest step, from shapes alone."""
        task, batch = self.problem.largest_step()
        return self.compiled(task).trace(self.shapes, batch)

    def _create(self, variables: Tree) -> TrainState:
        return TrainState.create(variables, self.optimizer, use_ema=self.config.ema > 0)

    def _compile(self, task: Task) -> jax.stages.Wrapped:
        config, execution, mesh = self.config, self.problem.execution, self.problem.mesh
        step = functools.partial(
            train_step,
            task=task,
            gradients=make_gradients(task, execution, mesh, self._accum_steps),
            optimizer=self.optimizer,
            ema=config.ema,
            seed=config.seed,
        )
        return compile_step(step, mesh, self.shardings, execution)
