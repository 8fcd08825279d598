"""Everything that changes from one step to the next."""

from typing import Any, NamedTuple

from vit_jax.models.tracing import Tree


class TrainState(NamedTuple):
    """Each field is an item of a checkpoint."""

    step: Any
    params: Tree
    model_state: Tree  # the collections other than `params`: BatchNorm's statistics, or nothing
    opt_state: Tree
    ema: Tree  # a moving average of `variables`, or nothing

    @classmethod
    def of(cls, variables: Tree) -> "TrainState":
        """A state that holds only a model's variables."""
        model_state = {name: tree for name, tree in variables.items() if name != "params"}
        return cls({}, variables["params"], model_state, {}, {})

    @property
    def variables(self) -> Tree:
        return {"params": self.params, **self.model_state}

    @property
    def weights(self) -> Tree:
        """The variables to evaluate and to ship."""
        return self.ema or self.variables
