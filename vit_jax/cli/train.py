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

from vit_jax.cli import summary
from vit_jax.config.loading import freeze, load_config, split_spec
from vit_jax.config.models import TranslatorConfig
from vit_jax.config.parsing import flatten
from vit_jax.config.schema import FREE_FIELDS, Config
from vit_jax.data import catalog
from vit_jax.pretrained import sources
from vit_jax.storage.run import Run
from vit_jax.system import hosts, parallel, runtime
from vit_jax.text.problem import TranslationProblem
from vit_jax.training.images import ImageProblem
from vit_jax.training.loop import Loop, Notes, resume
from vit_jax.training.problem import Problem
from vit_jax.training.profiling import profiled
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


def command(
    config: str, overrides: Mapping[str, str], workdir: str | None, profile: bool, **cluster: Any
) -> None:
    frozen = freeze(load_config(config), overrides)
    variant = _digest(frozen) if overrides.keys() - FREE_FIELDS else ""
    with hosts.joined(**cluster):
        run_training(frozen, workdir or default_workdir(config, variant), profile)


def default_workdir(spec: str, variant: str = "") -> str:
    path, preset = split_spec(spec)
    return str(Path("runs", "-".join(filter(None, (PureWindowsPath(path).stem, preset, variant)))))


def run_training(
    config: Config, workdir: str | os.PathLike[str], profile: bool = False
) -> dict[str, Any]:
    began = time.monotonic()
    runtime.log_to_stderr()
    runtime.configure()
    config, run = located(config), Run(workdir)
    with hosts.together():
        run.require_config(config)  # before any download
    with runtime.explaining_memory_errors():
        if config.finetune.probe:
            from vit_jax.cli.probe import run_probe  # SciPy's optimizers are slow to import

            result = run_probe(config, run, began)
        else:
            result = _descend(config, run, began, profile)
    summary.conclude(result, workdir)
    return {**result, "workdir": os.fspath(workdir)}


def open_problem(config: Config, run: Run | None = None) -> Problem:
    mesh = parallel.make_mesh(config.batch // config.accum_steps)
    if isinstance(config.model, TranslatorConfig):
        return TranslationProblem.open(config, mesh, run)
    return ImageProblem.open(config, mesh)


def _descend(config: Config, run: Run, began: float, profile: bool) -> dict[str, Any]:
    """Trains by gradient descent, from the newest checkpoint if there is one."""
    with hosts.together():
        problem = open_problem(config, run)
    trainer, card, splits, mesh = Trainer(problem), problem.card, problem.splits, problem.mesh
    summary.introduce(problem, run)
    with run.claimed(config, card, splits.fingerprints()):
        state, notes = resume(run, trainer) or (trainer.initial_state(), Notes())
        result = run.result() if notes.step == problem.total_steps else None
        if hosts.any_of(result is None):
            if notes.step:
                log.info(f"Resuming from step {notes.step:,}.")
            run.reopen(card)
            loop = Loop(trainer, run, notes, began)
            states = loop.steps(state)
            for newest in profiled(states, run.folder / "tensorboard") if profile else states:
                state = newest
            scores = problem.test(jax.tree.map(parallel.to_host, state.weights), run)
            result = run.finish(
                summary.result(card, mesh, scores)
                | {
                    "val_accuracy": notes.val_accuracy,
                    "best_step": notes.best_step,
                    "steps": problem.total_steps,
                    "train_examples": len(splits.train),
                    "train_flops": problem.flops(problem.total_steps),
                    "total_seconds": round(loop.seconds(), 2),
                }
            )
        else:
            log.info("This run has already finished.")
        summary.leave_report(run, splits.test)
    assert result
    return result


def located(config: Config) -> Config:
    """With absolute paths, so that the stored config means the same from any folder."""
    pretrained = config.pretrained and sources.located(config.pretrained)
    return dataclasses.replace(
        config, dataset=catalog.located(config.dataset), pretrained=pretrained
    )


def _digest(config: Config) -> str:
    fields = {k: v for k, v in flatten(dataclasses.asdict(config)).items() if k not in FREE_FIELDS}
    return f"{zlib.crc32(json.dumps(fields).encode()):08x}"[:6]
