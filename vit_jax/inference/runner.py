"""A network on the devices. It is given the weights with each call."""

import functools
from collections.abc import Callable, Hashable
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from vit_jax.fast.execution import choose
from vit_jax.models.card import Card
from vit_jax.models.tracing import Tree
from vit_jax.system import parallel

BATCH = 32

# (runner, variables, *arrays, **options) -> a tree. All arrays have one row per example.
Rowwise = Callable[..., Tree]


class Runner:
    def __init__(
        self, card: Card, mesh: Mesh | None = None, dtype: str = "auto", remat: bool = False
    ) -> None:
        self.card, self.mesh, self.network = card, mesh or parallel.make_mesh(), card.network
        self.execution = choose(card, self.mesh, dtype, remat)
        self.compiled = functools.cache(self._compile)
        self._batch = 0

    def apply(self, variables: Tree, *inputs: Any, **options: Any) -> Any:
        """The network in evaluation mode, for use inside a `Rowwise` function."""
        return self.execution.apply(self.network, variables, *inputs, **options)

    def train(self, variables: Tree, *inputs: Any, seeds: jax.Array) -> tuple[Any, Tree]:
        """The network in training mode, for use inside a loss. Also returns the new model state."""
        return self.execution.train(self.network, variables, *inputs, seeds=seeds)

    def place(self, variables: Tree) -> Tree:
        """Copies NumPy weights to every device."""
        return parallel.place(variables, parallel.replicated(self.mesh))

    def run(
        self, function: Rowwise, variables: Tree, *arrays: np.ndarray, **options: Hashable
    ) -> Tree:
        """Calls `function` on any number of rows, and returns NumPy arrays.

        A short batch is padded to the size of the earlier ones, so it compiles nothing new.
        """
        count, devices = len(arrays[0]), self.mesh.size
        each = -(-min(count, BATCH) // devices)
        size = self._batch = max(self._batch, devices << (each - 1).bit_length())
        padded = [np.pad(x, [(0, -count % size)] + [(0, 0)] * (x.ndim - 1)) for x in arrays]
        compiled, layout = self.compiled(function, **options), parallel.by_example(self.mesh)
        outputs = [
            compiled(variables, *parallel.place([x[first : first + size] for x in padded], layout))
            for first in range(0, count, size)
        ]
        return jax.tree.map(
            lambda *x: np.concatenate([*map(parallel.to_host, x)])[:count], *outputs
        )

    def _compile(self, function: Rowwise, **options: Hashable) -> Callable[..., Tree]:
        def whole(variables: Tree, arrays: tuple) -> Tree:
            return function(self, variables, *arrays, **options)

        def in_parts(variables: Tree, arrays: tuple) -> Tree:
            count = len(arrays[0])
            parts = self.execution.micro_batches(arrays[0])
            split = tuple(x.reshape(parts, -1, *x.shape[1:]) for x in arrays)
            outputs = jax.lax.map(functools.partial(whole, variables), split)
            return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), outputs)

        rows = PartitionSpec(parallel.AXIS)
        specs: dict[str, Any] = {"in_specs": (PartitionSpec(), rows), "out_specs": rows}
        per_device = jax.shard_map(in_parts, mesh=self.mesh, check_vma=False, **specs)
        chosen = per_device if self.execution.per_device else whole
        return jax.jit(
            lambda variables, *arrays: chosen(variables, arrays),
            out_shardings=parallel.replicated(self.mesh),
            compiler_options=self.execution.compiler_options(self.execution.evaluation_dtype),
        )
