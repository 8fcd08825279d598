"""Everything that changes from one step to the next."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import optax
from jaxtyping import Array

Tree = Any


class TrainState(NamedTuple):
    step: Array
    params: Tree
    model_state: Tree  # the collections other than `params`: BatchNorm's statistics, or nothing
    opt_state: Tree
    ema: Tree  # a moving average of `variables`, or nothing

    @classmethod
    def create(
        cls, variables: Tree, optimizer: optax.GradientTransformation, use_ema: bool
    ) -> "TrainState":
        model_state = dict(variables)
        params = model_state.pop("params")
        ema = variables if use_ema else {}
        return cls(jnp.zeros((), jnp.int32), params, model_state, optimizer.init(params), ema)

    @property
    def variables(self) -> Tree:
        return {"params": self.params, **self.model_state}

    @property
    def weights(self) -> Tree:
        """The variables to evaluate and to ship."""
        return self.ema or self.variables
