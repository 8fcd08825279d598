"""Trains a finished run for longer, in a new workdir."""

import dataclasses
from collections.abc import Mapping

from vit_jax.config.loading import freeze
from vit_jax.config.schema import FREE_FIELDS, Config
from vit_jax.data.catalog import BUILT_IN
from vit_jax.run.lifecycle import Job
from vit_jax.storage.run import Run, differences
from vit_jax.system.errors import UserError

_LENGTHS = ("epochs", "total_flops", "total_steps")  # each overrides those before it
_MAY_CHANGE = FREE_FIELDS | {
    *(*_LENGTHS, "extends", "patience", "base_lr", "optimizer.muon_lr", "decay_type"),
    *("warmup_fraction", "warmup_steps"),
}


def longer(name: str, flags: Mapping[str, str]) -> Config:
    """The run's own config, with the flags' length in place of its own."""
    run = finished(name)
    if not flags.keys() & set(_LENGTHS):
        raise UserError("Give the new length in all, as in --config.epochs=20.")
    if run.record().get("code"):
        raise UserError(f"{name} has your own code. Set config.extends, and call vit_jax.train.")
    fields = dataclasses.asdict(run.config()) | {"total_flops": None, "total_steps": None}
    return freeze(fields | {"extends": str(run.folder)}, flags)


def finished(name: str) -> Run:
    if not Run(name).exists() or not Run(name).result():
        raise UserError(f"{name} holds no finished run to extend. Finish it, or check the path.")
    return Run(name)


def earlier_run(config: Config, run: Run | None) -> Run | None:
    """The one that this run is to go on from, until it has a checkpoint of its own."""
    if not config.extends or (run and run.checkpoints.steps()):
        return None
    earlier = finished(config.extends)
    if earlier.version() < 3 and (config.pretrained or config.dataset not in BUILT_IN):
        raise UserError(
            f"{config.extends} read its data and began by an earlier version's rules, so it cannot "
            "be extended. Start from its weights instead, with config.pretrained."
        )
    if changes := differences(earlier.config(), config, _MAY_CHANGE):
        raise UserError(
            f"Only the length and the learning rate of {config.extends} may change: {changes}. "
            "To start something else from its weights, give it as config.pretrained."
        )
    return earlier


def require_continuation(earlier: Run, job: Job) -> None:
    done = (earlier.result() or {})["steps"]
    if job.method.total_steps <= done:
        raise UserError(
            f"{earlier.folder} has taken {done:,} steps, and this config has only "
            f"{job.method.total_steps:,} in all. Give a greater length."
        )
    if changes := earlier.changes_in(job.splits.fingerprints()):
        raise UserError(f"The dataset has changed since {earlier.folder}: {changes}. Put it back.")
