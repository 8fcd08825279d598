"""Ways to split the gradient of a batch. Each wraps a `Gradients` function and gives another."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh, PartitionSpec
from jaxtyping import Array

from vit_jax.data.loader import Batch
from vit_jax.fast import Execution
from vit_jax.system.parallel import AXIS
from vit_jax.training.state import Tree
from vit_jax.training.tasks import Task

# (params, model_state, batch) -> ((loss, model_state), grads)
Gradients = Callable[[Tree, Tree, Batch], tuple[tuple[Array, Tree], Tree]]


def make_gradients(task: Task, execution: Execution, mesh: Mesh, accum_steps: int) -> Gradients:
    whole: Gradients = jax.value_and_grad(task.loss, has_aux=True)
    if not execution.per_device:
        return accumulated(whole, accum_steps)

    def local(params: Tree, model_state: Tree, batch: Batch) -> tuple[tuple[Array, Tree], Tree]:
        # BatchNorm, the only model state, needs its whole batch at once.
        parts = 1 if model_state else execution.micro_batches(len(batch.weights))
        return accumulated(whole, parts)(params, model_state, batch)

    return accumulated(per_device(local, mesh), accum_steps)


def accumulated(gradients: Gradients, parts: int) -> Gradients:
    """Works through a batch in `parts` parts, one after the other."""
    if parts == 1:
        return gradients

    def total(params: Tree, model_state: Tree, batch: Batch) -> tuple[tuple[Array, Tree], Tree]:
        def add(sums: Tree, part: Batch) -> tuple[Tree, None]:
            (loss_sum, model_state), grads_sum = sums
            (loss, model_state), grads = gradients(params, model_state, part)
            return ((loss_sum + loss, model_state), optax.tree.add(grads_sum, grads)), None

        # A part takes every n-th example, so each device keeps the examples that it has.
        split = jax.tree.map(lambda x: x.reshape(-1, parts, *x.shape[1:]).swapaxes(0, 1), batch)
        zero = (jnp.zeros(()), model_state), optax.tree.zeros_like(params)
        return jax.lax.scan(add, zero, split)[0]

    return total


def per_device(gradients: Gradients, mesh: Mesh) -> Gradients:
    """Runs `gradients` on each device's own examples, and sums across devices once, at the end."""

    def total(params: Tree, model_state: Tree, batch: Batch) -> tuple[tuple[Array, Tree], Tree]:
        (loss, model_state), grads = gradients(params, model_state, batch)
        loss, grads = jax.lax.psum((loss, grads), AXIS)
        return (loss, model_state), grads

    whole, split = PartitionSpec(), PartitionSpec(AXIS)
    return jax.shard_map(
        total, mesh=mesh, in_specs=(whole, whole, split), out_specs=whole, check_vma=False
    )
