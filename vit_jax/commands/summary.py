"""What a run says about itself as it starts and as it ends."""

import logging
import os
import shlex
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from vit_jax import fast, parallel, runtime
from vit_jax.config.schema import Config
from vit_jax.data.catalog import Splits
from vit_jax.storage.card import ModelCard
from vit_jax.storage.run import Run
from vit_jax.training.progress import duration
from vit_jax.training.scores import Predictions
from vit_jax.training.trainer import Trainer

log = logging.getLogger(__name__)


def introduce(
    config: Config, card: ModelCard, splits: Splits, mesh: Mesh, plan: str, run: Run
) -> None:
    dtype = fast.choose(mesh, card.model, card.image_size, config.dtype).kernels.dtype
    origin = f", from {config.pretrained}" if config.pretrained else ""
    log.info(
        f"Device    {parallel.describe(mesh)}, {dtype}, jax {jax.__version__}\n"
        f"Data      {config.dataset}: {len(splits.train):,} training, {len(splits.val):,} "
        f"validation and {len(splits.test):,} test images, {len(card.class_names):,} classes\n"
        f"Model     {card.family} with {card.parameters:,} parameters{origin}\n"
        f"Training  {plan}\n"
        f"Workdir   {run.folder}"
    )


def plan(trainer: Trainer) -> str:
    steps, batch = trainer.total_steps, trainer.config.batch
    epochs, flops = steps * batch / trainer.examples, trainer.flops(steps)
    return f"{steps:,} steps of {batch} images ({epochs:.1f} epochs, {flops:.2e} FLOPs)"


def result(card: ModelCard, mesh: Mesh, test: Predictions) -> dict[str, Any]:
    """The fields of result.json that do not depend on how the model was trained."""
    return {
        **{f"test_{name}": value for name, value in test.scores().items()},
        "parameters": card.parameters,
        "devices": parallel.describe(mesh),
        "jax_version": jax.__version__,
    }


def conclude(result: Mapping[str, Any], workdir: str | os.PathLike[str]) -> None:
    log.info(
        f"Test accuracy {result['test_accuracy']:.2%} on {result['test_examples']:,} images, "
        f"after {duration(result['total_seconds'])}.\n"
        f"Next: {runtime.program()} evaluate {shlex.quote(os.fspath(workdir))}"
    )
