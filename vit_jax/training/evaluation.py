"""Running a network over examples, and scoring what it says."""

import dataclasses
from collections.abc import Callable, Iterable

import jax
import numpy as np
import optax
from clu import metrics
from jax.sharding import Mesh, PartitionSpec

from vit_jax import parallel
from vit_jax.data.loader import Batch
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.fast import Execution
from vit_jax.models.network import Network, Output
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


@dataclasses.dataclass(frozen=True)
class Predictions:
    logits: np.ndarray
    labels: np.ndarray

    def scores(self) -> dict[str, float]:
        accuracy, loss = _metrics(self.logits, self.labels)
        return {  # divided here, because clu's float32 quotient would turn 0.8 into 0.80000001
            "accuracy": int(accuracy.total) / int(accuracy.count),
            "loss": float(loss.total) / int(loss.count),
            "examples": int(accuracy.count),
        }


def predict_all(forward: Forward, variables: Tree, batches: Iterable[Batch]) -> Predictions:
    results = [(forward(variables, b.inputs).logits, b.targets, b.weights) for b in batches]
    logits, labels, weights = (
        np.concatenate([parallel.to_host(part) for part in column])
        for column in zip(*results, strict=True)
    )
    return Predictions(logits[weights > 0], labels[weights > 0])


@jax.jit
def _metrics(logits: jax.Array, labels: jax.Array) -> tuple[metrics.Average, metrics.Average]:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return (
        metrics.Accuracy.from_model_output(logits=logits, labels=labels),
        metrics.Average.from_model_output(losses),
    )
