"""One training step, as a pure function of the state and a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jaxtyping import Array
from optax.contrib import ScheduleFreeState

from vit_jax.data import augment
from vit_jax.data.augment import Transform
from vit_jax.data.loader import Batch
from vit_jax.models.tracing import Tree
from vit_jax.system import parallel
from vit_jax.system.errors import UserError
from vit_jax.training.gradients import Gradients, Metrics
from vit_jax.training.optimizer import global_norm, merge


class TrainState(NamedTuple):
    """The state that a training step updates. Each field is an item of a checkpoint."""

    step: Any
    params: Tree
    model_state: Tree  # the collections other than `params`: BatchNorm's statistics, or nothing
    opt_state: Tree
    ema: Tree  # a moving average of `variables`, or nothing

    @classmethod
    def of(cls, variables: Tree) -> "TrainState":
        """Returns a state that holds only a model's variables."""
        model_state = {name: tree for name, tree in variables.items() if name != "params"}
        return cls({}, variables["params"], model_state, {}, {})

    @property
    def variables(self) -> Tree:
        return {"params": self.params, **self.model_state}

    @property
    def weights(self) -> Tree:
        """The variables to evaluate and to export: the moving average, if there is one."""
        return self.ema or self.variables

    def with_weights(self, weights: Tree) -> "TrainState":
        """Returns the state with other `weights`, placed on the devices as the present ones are."""
        weights = jax.tree.map(
            lambda new, old: new if new is old else parallel.place(new, old.sharding),
            weights,
            self.weights,
        )
        if self.ema:
            return self._replace(ema=weights)
        return self._replace(params=weights.pop("params"), model_state=weights)


def train_step(
    state: TrainState,
    batch: Batch,
    *,
    transforms: list[Transform],
    split: Callable[[Tree], tuple[Tree, Tree]],
    gradients: Gradients,
    optimizer: optax.GradientTransformation,
    rates: Callable[[Array], Metrics],
    ema: float,
    seed: int,
) -> tuple[TrainState, Metrics]:
    """Augments the batch, takes the gradient, and returns the updated state and the metrics.

    Every random key is derived from the seed and the step's number, so a resumed run draws the same
    numbers as an uninterrupted one.
    """
    augment_key, key = jax.random.split(jax.random.fold_in(jax.random.key(seed), state.step))
    batch = augment.apply(transforms, augment_key, batch)
    batch = batch | {
        "weights": batch["weights"] / batch["weights"].sum(),  # so that parts of a batch add up
        "seeds": jax.random.bits(key, (len(batch["weights"]),), jnp.uint32),  # for dropout
    }
    params, frozen = split(state.params)
    params = training_point(params, state.opt_state)
    objective_key = jax.random.fold_in(key, 1)
    grads, metrics, model_state = gradients(params, frozen, state.model_state, batch, objective_key)
    metrics |= {"gradient_norm": global_norm(grads), **rates(state.step)}
    updates, opt_state = optimizer.update(grads, state.opt_state, params)
    params = evaluation_point(optax.apply_updates(params, updates), opt_state)
    state = TrainState(state.step + 1, merge(params, frozen), model_state, opt_state, state.ema)
    if ema:
        decay = jnp.minimum(ema, state.step / (state.step + 9))  # forget the initial weights soon
        average = optax.incremental_update(state.variables, state.ema, 1 - decay)
        state = state._replace(ema=optax.tree.cast_like(average, state.ema))
    return state, metrics


def training_point(params: Tree, opt_state: Tree) -> Tree:
    """Returns the parameters at which the gradient is taken. For most optimizers they are `params`.

    A schedule-free optimizer (Defazio et al., 2024) takes it at y = b1 x + (1 - b1) z, where z is
    in its state. The training state holds x, because that is the model to score, save and export.
    """
    return _moved(params, opt_state, lambda x, z, b1: b1 * x + (1 - b1) * z)


def evaluation_point(params: Tree, opt_state: Tree) -> Tree:
    return _moved(params, opt_state, lambda y, z, b1: (y - (1 - b1) * z) / b1)


def _moved(params: Tree, opt_state: Tree, move: Callable[[Array, Array, Array], Array]) -> Tree:
    """Returns `params` with `move(parameter, z, b1)` applied where the optimizer is schedule-free.

    Its state is found inside any wrappers. Under `optax.partition` it covers only some parameters.
    """

    def is_schedule_free(node: Tree) -> bool:
        return isinstance(node, ScheduleFreeState)

    flat = traverse_util.flatten_dict(params)
    for state in filter(is_schedule_free, jax.tree.leaves(opt_state, is_schedule_free)):
        if not isinstance(state.z, dict):
            raise UserError(
                "optimizer reshapes the parameters around a schedule-free optimizer, so its "
                "evaluation point cannot be found. Leave out optax.flatten."
            )
        for path, z in traverse_util.flatten_dict(state.z).items():
            if isinstance(z, jax.Array):  # and not masked
                flat[path] = move(flat[path], z, state.b1).astype(flat[path].dtype)
    return traverse_util.unflatten_dict(flat)
