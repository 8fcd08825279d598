"""Trains many runs in a row, for sweeps and studies. One that fails does not stop the others."""

import logging
from collections.abc import Iterable, Sequence
from typing import Any

import jax

from vit_jax.api.distilling import with_teachers_data
from vit_jax.api.own_code import Own
from vit_jax.api.training import Trial, located, run_training
from vit_jax.config.schema import Config
from vit_jax.run.callbacks import Listener
from vit_jax.storage.run import Run
from vit_jax.system.errors import Diverged, UserError
from vit_jax.tasks.task import Metric, task_named

log = logging.getLogger(__name__)


class Hopeless(Exception):
    """A listener raises it to end a trial."""


def require_free(runs: Iterable[tuple[Config, Run]]) -> None:
    """Refuses, before any trains, a folder that holds something else."""
    for config, run in runs:
        run.require_config(run.own_settings(with_teachers_data(located(config))))


def attempt(
    title: str,
    config: Config,
    run: Run,
    trial: Trial | None = None,
    listeners: Sequence[Listener] = (),
) -> str:
    """Does what is left of a run. Returns `finished`, `stopped`, `diverged` or `failed`."""
    result = (run.exists() and run.result()) or {}
    is_done = bool(result) and (trial is not None or "test_examples" in result)
    log.info(f"\n{title}: {run.folder.name}{', finished' * is_done}")
    try:
        if not is_done:
            run_training(config, run.folder, Own(callbacks=listeners), trial=trial)
    except Hopeless:
        log.info(f"{run.folder.name} is behind the others, so it stops.")
        return "stopped"
    except UserError as error:
        log.warning(f"{run.folder.name} failed: {error}")
        return "diverged" if isinstance(error, Diverged) else "failed"
    finally:
        jax.clear_caches()  # compiled steps would pile up
    return "finished"


def final_merit(run: Run) -> float:
    """Of a finished run, in validation."""
    metric = metric_of(run)
    return merit(metric, (run.result() or {})[f"val_{metric.name}"])


def metric_of(run: Run) -> Metric:
    return task_named(run.card().task).validation_metric


def merit(metric: Metric, score: float) -> float:
    """More is better."""
    return -score if metric.is_error else score


def best_of(runs: dict[Any, Run]) -> Any:
    """The key of the best of some finished runs, by validation. The first wins a tie."""
    return max(runs, key=lambda key: final_merit(runs[key]))
