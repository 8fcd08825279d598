"""Running a network over examples."""

from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from vit_jax import parallel
from vit_jax.data.loader import Batch
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.fast import Execution
from vit_jax.models.network import Network, Output
from vit_jax.training.scores import Predictions
from vit_jax.training.state import Tree

Forward = Callable[[Tree, jax.Array], Output]  # (variables, uint8 images) -> logits and features


def compile_forward(
    network: Network, preprocessing: Preprocessing, execution: Execution, mesh: Mesh
) -> Forward:
    def forward(variables: Tree, pixels: jax.Array) -> Output:
        return network.apply(variables, preprocessing.normalize(pixels))  # type: ignore[return-value]

    def local(variables: Tree, pixels: jax.Array) -> Output:
        parts = pixels.reshape(execution.micro_batches(len(pixels)), -1, *pixels.shape[1:])
        outputs = jax.lax.map(lambda part: forward(variables, part), parts)
        return jax.tree.map(lambda x: x.reshape(len(pixels), x.shape[-1]), outputs)

    split = PartitionSpec(parallel.AXIS)
    mapped = jax.shard_map(
        local, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split, check_vma=False
    )
    return jax.jit(
        mapped if execution.per_device else forward,
        out_shardings=parallel.replicated(mesh),
        compiler_options=dict(execution.compiler_options),
    )


def predict_all(forward: Forward, variables: Tree, batches: Iterable[Batch]) -> Predictions:
    results = [
        [parallel.to_host(x) for x in (forward(variables, b.inputs).logits, b.targets, b.weights)]
        for b in batches
    ]
    logits, labels, weights = map(np.concatenate, zip(*results, strict=True))
    return Predictions(logits[weights > 0], labels[weights > 0])
