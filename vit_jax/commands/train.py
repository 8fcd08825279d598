"""`vit-jax train`, and `vit_jax.train`."""

import dataclasses
import json
import logging
import os
import time
import zlib
from collections.abc import Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

import jax
from ml_collections import ConfigDict

from vit_jax import parallel, runtime
from vit_jax.classifier import Runner
from vit_jax.commands import summary
from vit_jax.commands.probe import run_probe
from vit_jax.config.loading import freeze, load_config, split_spec
from vit_jax.config.parsing import flatten
from vit_jax.config.schema import FREE_FIELDS, Config
from vit_jax.data import catalog
from vit_jax.pretrained import sources
from vit_jax.storage.run import Run
from vit_jax.training.loop import Loop, Notes, resume
from vit_jax.training.profiling import profiled
from vit_jax.training.setup import Setup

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
    config, run = _located(config), Run(workdir)
    run.require_config(config)  # before any download
    with runtime.explaining_memory_errors():
        result = (
            run_probe(config, run, began)
            if config.finetune.probe
            else _descend(config, run, began, profile)
        )
    summary.conclude(result, workdir)
    return {**result, "workdir": os.fspath(workdir)}


def _descend(config: Config, run: Run, began: float, profile: bool) -> dict[str, Any]:
    """Trains by gradient descent, from the newest checkpoint if there is one."""
    setup = Setup.of(config)
    trainer, card, splits = setup.trainer, setup.trainer.card, setup.splits
    summary.introduce(config, card, splits, trainer.mesh, summary.plan(trainer), run)
    with run.claimed(config, card, splits.fingerprints()):
        state, notes = resume(run, trainer) or (setup.initial_state(), Notes())
        if notes.step == trainer.total_steps and (result := run.result()):
            log.info("This run has already finished.")
            return result
        if notes.step:
            log.info(f"Resuming from step {notes.step:,}.")
        run.reopen(card)
        loop = Loop(trainer, run, notes, setup.validate, began)
        states = loop.steps(state, setup.batches(notes.step))
        for newest in profiled(states, run.folder / "tensorboard") if profile else states:
            state = newest

        # The test set is scored just as `vit-jax evaluate` will score it.
        runner = Runner(card, jax.tree.map(parallel.to_host, state.weights), config.dtype)
        return run.finish(
            summary.result(card, trainer.mesh, runner.predictions(splits.test, config.batch_eval))
            | {
                "val_accuracy": notes.val_accuracy,
                "steps": trainer.total_steps,
                "train_examples": trainer.examples,
                "train_flops": trainer.flops(trainer.total_steps),
                "total_seconds": round(loop.seconds(), 2),
            }
        )


def _located(config: Config) -> Config:
    """With absolute paths, so that the stored config means the same from any folder."""
    pretrained = config.pretrained and sources.located(config.pretrained)
    return dataclasses.replace(
        config, dataset=catalog.located(config.dataset), pretrained=pretrained
    )


def _digest(config: Config) -> str:
    fields = {k: v for k, v in flatten(dataclasses.asdict(config)).items() if k not in FREE_FIELDS}
    return f"{zlib.crc32(json.dumps(fields).encode()):08x}"[:6]
