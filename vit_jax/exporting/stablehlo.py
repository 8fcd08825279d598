"""StableHLO, as `jax.export` serialises it. A JSON file beside it holds the labels."""

from pathlib import Path

import jax
import numpy as np

from vit_jax import exporting
from vit_jax.models.kernels import Kernels
from vit_jax.storage.card import ModelCard
from vit_jax.storage.checkpoints import Tree
from vit_jax.system import files


def write(path: Path, card: ModelCard, variables: Tree) -> None:
    serve = jax.jit(exporting.serving_function(card, variables, Kernels(skip_unread_rows=True)))
    (batch,) = jax.export.symbolic_shape("batch")
    images = jax.ShapeDtypeStruct((batch, *card.preprocessing.shape), np.uint8)
    exported = jax.export.export(serve, platforms=("cpu", "cuda", "tpu"))(images)
    path.write_bytes(exported.serialize())
    files.write_json(files.resolve(f"{path}.json"), exporting.metadata(card))


def run(path: Path, images: np.ndarray) -> np.ndarray:
    """The logits."""
    exported = jax.export.deserialize(bytearray(path.read_bytes()))
    return np.asarray(exported.call(images)[exporting.OUTPUTS.index("logits")])
