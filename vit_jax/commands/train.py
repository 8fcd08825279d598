"""`vit-jax train`, and `vit_jax.train`."""

import collections
import dataclasses
import itertools
import json
import logging
import os
import shlex
import time
import zlib
from collections.abc import Mapping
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
from vit_jax.data.source import Source
from vit_jax.storage.run import Run
from vit_jax.training.loop import Loop, Notes, resume
from vit_jax.training.profiling import profiled
from vit_jax.training.progress import duration
from vit_jax.training.setup import Setup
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


def command(config: str, overrides: Mapping[str, str], workdir: str | None, profile: bool) -> None:
    values = load_config(config)
    frozen = freeze(values, overrides)
    if workdir is None:
        path, preset = split_spec(config)
        variant = _digest(frozen) if overrides.keys() - FREE_FIELDS else ""
        workdir = str(
            Path("runs", "-".join(filter(None, (PureWindowsPath(path).stem, preset, variant))))
        )
    run_training(frozen, workdir, profile)


def run_training(
    config: Config, workdir: str | os.PathLike[str], profile: bool = False
) -> dict[str, Any]:
    began = time.monotonic()
    runtime.log_to_stderr()
    run = Run(workdir)
    run.require_config(config)
    setup = Setup.of(config)
    trainer, splits = setup.trainer, setup.splits
    _introduce(trainer, splits, workdir)

    with run.owned(), runtime.explaining_memory_errors():
        run.require_config(config)  # again, now that nobody else can change the folder
        run.begin(config, trainer.card, splits.fingerprints())
        state, notes = resume(run, trainer) or (setup.initial_state(), Notes())
        result = run.result() if notes.step == trainer.total_steps else None
        if result:
            log.info("This run has already finished.")
        else:
            if notes.step:
                log.info(f"Resuming from step {notes.step:,}.")
            run.reopen(_parameter_table(trainer))
            loop = Loop(trainer, run, notes, setup.validate, began)
            states = loop.steps(state, setup.batches(notes.step))
            if profile:
                states = profiled(states, run.folder / "tensorboard")
            state = collections.deque(itertools.chain([state], states), maxlen=1).pop()
            result = _score(trainer, loop, state.weights, splits.test)
            run.finish(result)
    _summarize(result, workdir)
    return {**result, "workdir": os.fspath(workdir)}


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
    epochs, classes = steps * config.batch / trainer.examples, len(trainer.card.class_names)
    log.info(
        f"Device    {parallel.describe(trainer.mesh)}, {dtype}, jax {jax.__version__}\n"
        f"Data      {config.dataset}: {len(splits.train):,} training, {len(splits.val):,} "
        f"validation and {len(splits.test):,} test images, {classes} classes\n"
        f"Model     {family} with {trainer.parameters:,} parameters\n"
        f"Training  {steps:,} steps of {config.batch} images "
        f"({epochs:.1f} epochs, {trainer.flops(steps):.2e} FLOPs)\n"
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
