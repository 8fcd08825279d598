"""Running a network over examples."""

import functools
import os
from collections.abc import Callable, Iterable

import jax
import numpy as np
from jax.sharding import Mesh, PartitionSpec

from vit_jax import fast
from vit_jax.data.loader import Batch, ImageLoader
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.source import Source
from vit_jax.fast import Execution
from vit_jax.models.network import Network, Output
from vit_jax.pretrained.sources import open_model
from vit_jax.storage.card import ModelCard
from vit_jax.system import parallel
from vit_jax.system.errors import UserError
from vit_jax.training.scores import Predictions
from vit_jax.training.state import Tree

BATCH = 32
Forward = Callable[[Tree, jax.Array], Output]  # (variables, uint8 images) -> logits and features


class Runner:
    """A model on the devices. Commands use this; `Classifier` is its public face."""

    def __init__(self, card: ModelCard, variables: Tree, dtype: str = "auto") -> None:
        self.card, self._dtype, self._mesh = card, dtype, parallel.make_mesh()
        self.variables = parallel.place(variables, parallel.replicated(self._mesh))
        self._batch = 0

    @classmethod
    def open(cls, model: str | os.PathLike[str], image_size: int | None = None) -> "Runner":
        imported = open_model(model)
        return cls(*imported.fitted(image_size), imported.dtype)

    def outputs(self, pixels: np.ndarray) -> Output:
        """For images that the preprocessing has fitted already.

        A short batch is padded to the size of the earlier ones, so it compiles nothing new.
        """
        each = -(-min(len(pixels), BATCH) // self._mesh.size)
        size = self._batch = max(self._batch, self._mesh.size << (each - 1).bit_length())
        padded = np.pad(pixels, [(0, -len(pixels) % size), (0, 0), (0, 0), (0, 0)])
        parts = (
            parallel.place(x, parallel.by_example(self._mesh))
            for x in padded.reshape(-1, size, *pixels.shape[1:])
        )
        outputs = [self._forward(self.variables, part) for part in parts]
        return jax.tree.map(lambda *x: np.concatenate(x)[: len(pixels)], *outputs)

    def probabilities(self, pixels: np.ndarray) -> np.ndarray:
        self.require_head()
        logits = self.outputs(pixels).logits
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def predictions(self, source: Source, batch: int) -> Predictions:
        loader = ImageLoader(source, self.card.preprocessing, self._mesh)
        return predict_all(self._forward, self.variables, loader.in_order(batch))

    def require_head(self) -> None:
        if not self.card.class_names:
            raise UserError(
                "This model has no head, so it gives features but no classes. Fine-tune it first: "
                "--config=configs/finetune.py --config.pretrained=MODEL --config.dataset=PHOTOS."
            )

    @functools.cached_property
    def _forward(self) -> Forward:
        card = self.card
        execution = fast.choose(self._mesh, card.model, card.image_size, self._dtype)
        network = card.network(execution.kernels)
        return compile_forward(network, card.preprocessing, execution, self._mesh)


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
