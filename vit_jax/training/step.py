"""One training step, as a pure function, and its compilation over a mesh."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array

from vit_jax.data.loader import Batch
from vit_jax.fast import Execution
from vit_jax.system import parallel
from vit_jax.training.gradients import Gradients
from vit_jax.training.state import TrainState, Tree
from vit_jax.training.tasks import Task

Metrics = dict[str, Array]
Step = Callable[[TrainState, Batch], tuple[TrainState, Metrics]]


def train_step(
    state: TrainState,
    batch: Batch,
    *,
    task: Task,
    gradients: Gradients,
    optimizer: optax.GradientTransformation,
    ema: float,
    seed: int,
) -> tuple[TrainState, Metrics]:
    task_key, dropout_key = jax.random.split(jax.random.fold_in(jax.random.key(seed), state.step))
    batch = task.prepare(task_key, batch)
    batch = batch._replace(
        weights=batch.weights / batch.weights.sum(),  # so the parts of a batch simply add up
        seeds=jax.random.bits(dropout_key, (len(batch.weights),), jnp.uint32),
    )
    (loss, model_state), grads = gradients(state.params, state.model_state, batch)
    updates, opt_state = optimizer.update(grads, state.opt_state, state.params)
    params = optax.apply_updates(state.params, updates)
    state = TrainState(state.step + 1, params, model_state, opt_state, state.ema)
    if ema:
        decay = jnp.minimum(ema, state.step / (state.step + 9))  # forget the initial weights soon
        state = state._replace(ema=optax.incremental_update(state.variables, state.ema, 1 - decay))
    return state, {"train_loss": loss}


def compile_step(
    step: Step, mesh: Mesh, state_shardings: Tree, execution: Execution
) -> jax.stages.Wrapped:
    """Splits each batch across the mesh, and updates the state in place."""
    return jax.jit(
        step,
        in_shardings=(state_shardings, parallel.by_example(mesh)),
        out_shardings=(state_shardings, parallel.replicated(mesh)),
        donate_argnums=0,
        compiler_options=dict(execution.compiler_options),
    )
