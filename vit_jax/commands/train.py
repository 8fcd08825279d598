"""`vit-jax train`, and `vit_jax.train`."""

import dataclasses
import json
import logging
import os
import shlex
import time
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import jax
from ml_collections import ConfigDict

from vit_jax import parallel, runtime
from vit_jax.classifier import Classifier, predictions
from vit_jax.config.loading import freeze, load_config, split_spec
from vit_jax.config.parsing import flatten
from vit_jax.config.schema import FREE_FIELDS, Config
from vit_jax.data import catalog
from vit_jax.data.loader import ImageLoader, Order
from vit_jax.data.preprocessing import choose_preprocessing, sample_pixels, with_statistics
from vit_jax.data.source import Source
from vit_jax.storage.card import ModelCard
from vit_jax.storage.run import Run
from vit_jax.training.evaluation import compile_forward, predict_all
from vit_jax.training.loop import Loop, Notes, resume
from vit_jax.training.progress import duration
from vit_jax.training.state import Tree
from vit_jax.training.trainer import Trainer

log = logging.getLogger(__name__)


def train(config: ConfigDict, workdir: str | os.PathLike[str] | None = None) -> dict[str, Any]:
    """Trains, or resumes the run in `workdir`, then scores the test set once.

    Args:
      config: from `vit_jax.load_config` or `vit_jax.default_config`.
      workdir: by default a folder under `runs/` that follows from the config.

    Returns:
      The content of `result.json`, and the `workdir`.
    """
    frozen = freeze(config)
    return run_training(frozen, workdir or Path("runs", f"{frozen.model.kind}-{_digest(frozen)}"))


def command(config: str, overrides: Mapping[str, str], workdir: str | None) -> None:
    values = load_config(config)
    frozen = freeze(values, overrides)
    if workdir is None:
        path, preset = split_spec(config)
        variant = _digest(frozen) if overrides.keys() - FREE_FIELDS else ""
        workdir = str(
            Path("runs", "-".join(filter(None, (PureWindowsPath(path).stem, preset, variant))))
        )
    run_training(frozen, workdir)


def run_training(config: Config, workdir: str | os.PathLike[str]) -> dict[str, Any]:
    began = time.monotonic()
    runtime.log_to_stderr()
    run = Run(workdir)
    run.require_config(config)
    mesh = parallel.make_mesh(config.batch // config.accum_steps)
    dataset = catalog.open_dataset(config.dataset)
    splits = catalog.divide(dataset, config)
    preprocessing = choose_preprocessing(dataset, config.image_size)
    sample = sample_pixels(splits.train, preprocessing)
    card = ModelCard(config.model, dataset.class_names, with_statistics(preprocessing, sample))
    trainer = Trainer(config, card, mesh, len(splits.train))
    _introduce(trainer, splits, workdir)

    with run.owned(), runtime.explaining_memory_errors():
        run.require_config(config)  # again, now that nobody else can change the folder
        run.begin(config, card, splits.fingerprints())
        state, notes = resume(run, trainer) or (trainer.initial_state(sample), Notes())
        result = run.result() if notes.step == trainer.total_steps else None
        if result:
            log.info("This run has already finished.")
        else:
            if notes.step:
                log.info(f"Resuming from step {notes.step:,}.")
            run.reopen(_parameter_table(trainer))
            loop = Loop(trainer, run, notes, _validator(trainer, splits.val), began)
            order = Order(len(splits.train), config.batch, config.seed)
            loader = ImageLoader(splits.train, card.preprocessing, mesh)
            state = loop.fit(state, loader.shuffled(order, notes.step, config.augment.resized_crop))
            result = _score(trainer, loop, state.weights, splits.test)
            run.finish(result)
    _summarize(result, workdir)
    return {**result, "workdir": os.fspath(workdir)}


def _validator(trainer: Trainer, source: Source) -> Callable[[Tree], dict[str, float]] | None:
    if not len(source):
        return None
    card, mesh, batch = trainer.card, trainer.mesh, trainer.config.batch_eval
    execution = trainer.execution
    forward = compile_forward(card.network(execution.kernels), card.preprocessing, execution, mesh)
    loader = ImageLoader(source, card.preprocessing, mesh)
    return lambda weights: predict_all(forward, weights, loader.in_order(batch)).scores()


def _score(trainer: Trainer, loop: Loop, weights: Tree, test: Source) -> dict[str, Any]:
    """Scores the test set just as `vit-jax evaluate` will."""
    config = trainer.config
    classifier = Classifier(trainer.card, jax.tree.map(parallel.to_host, weights), config.dtype)
    scores = predictions(classifier, test, config.batch_eval).scores()
    return {
        "test_accuracy": scores["accuracy"],
        "test_loss": scores["loss"],
        "test_examples": scores["examples"],
        "val_accuracy": loop.notes.val_accuracy,
        "parameters": trainer.parameters,
        "steps": trainer.total_steps,
        "train_examples": trainer.examples,
        "train_flops": trainer.flops(trainer.total_steps),
        "total_seconds": round(loop.seconds(), 2),
        "devices": parallel.describe(trainer.mesh),
        "jax_version": jax.__version__,
    }


def _parameter_table(trainer: Trainer) -> str:
    from clu import parameter_overview

    return parameter_overview.get_parameter_overview(trainer.shapes.params, include_stats=False)


def _introduce(trainer: Trainer, splits: catalog.Splits, workdir: str | os.PathLike[str]) -> None:
    config, steps = trainer.config, trainer.total_steps
    dtype = trainer.execution.kernels.dtype
    family = {"vit": "ViT", "resnet": "ResNet"}[config.model.kind]
    log.info(
        f"Device    {parallel.describe(trainer.mesh)}, {dtype}, jax {jax.__version__}\n"
        f"Data      {config.dataset}: {len(splits.train):,} training, {len(splits.val):,} "
        f"validation and {len(splits.test):,} test images, {len(trainer.card.class_names)} classes\n"
        f"Model     {family} with {trainer.parameters:,} parameters\n"
        f"Training  {steps:,} steps of {config.batch} images "
        f"({steps * config.batch / trainer.examples:.1f} epochs, {trainer.flops(steps):.2e} FLOPs)\n"
        f"Workdir   {workdir}"
    )


def _summarize(result: Mapping[str, Any], workdir: str | os.PathLike[str]) -> None:
    log.info(
        f"Test accuracy {result['test_accuracy']:.2%} on {result['test_examples']:,} images, "
        f"after {duration(result['total_seconds'])}.\n"
        f"Next: {runtime.program()} evaluate {shlex.quote(os.fspath(workdir))}"
    )


def _digest(config: Config) -> str:
    fields = {k: v for k, v in flatten(dataclasses.asdict(config)).items() if k not in FREE_FIELDS}
    return f"{zlib.crc32(json.dumps(fields).encode()):08x}"[:6]
