"""What a run says about itself as it starts and as it ends."""

import logging
import os
import shlex
from collections.abc import Mapping
from typing import Any

import jax
from jax.sharding import Mesh

from vit_jax.analysis import measures
from vit_jax.data.source import Source
from vit_jax.storage.card import Card, ModelCard
from vit_jax.storage.run import Run
from vit_jax.system import hosts, parallel, runtime
from vit_jax.system.errors import UserError
from vit_jax.training.problem import Problem
from vit_jax.training.progress import duration

log = logging.getLogger(__name__)


def introduce(problem: Problem, run: Run, how: str | None = None) -> None:
    config, splits = problem.config, problem.splits
    log.info(
        f"{device_line(problem)}\n"
        f"Data      {config.dataset}: {len(splits.train):,} training, {len(splits.val):,} "
        f"validation and {len(splits.test):,} test {problem.unit}, {problem.card.outputs}\n"
        f"{model_line(problem)}\n"
        f"Training  {how or steps(problem)}\n"
        f"Workdir   {run.folder}"
    )


def device_line(problem: Problem) -> str:
    dtype = problem.execution.kernels.dtype
    sharded = ", state sharded" if problem.config.sharding == "fsdp" else ""
    return f"Device    {parallel.describe(problem.mesh)}{sharded}, {dtype}, jax {jax.__version__}"


def model_line(problem: Problem) -> str:
    origin = f", from {problem.config.pretrained}" if problem.config.pretrained else ""
    return f"Model     {problem.card.family} with {problem.card.parameters:,} parameters{origin}"


def steps(problem: Problem) -> str:
    count, batch = problem.total_steps, problem.config.batch
    epochs, flops = count * batch / len(problem.splits.train), problem.flops(count)
    return f"{count:,} steps of {batch} {problem.unit} ({epochs:.1f} epochs, {flops:.2e} FLOPs)"


def result(card: Card, mesh: Mesh, test: Mapping[str, float]) -> dict[str, Any]:
    """The fields of result.json that do not depend on how the model was trained."""
    return {
        **{f"test_{name}": value for name, value in test.items()},
        "parameters": card.parameters,
        "devices": parallel.describe(mesh),
        "jax_version": jax.__version__,
    }


def leave_report(run: Run, test: Source) -> None:
    """Writes report.html for a finished run. The run is safe by now, so a failure only warns."""
    if not hosts.is_lead() or not run.config().report or (run.folder / "report.html").exists():
        return
    from vit_jax.report import page, records

    try:
        card, variables = run.weights()
        if isinstance(card, ModelCard):
            measures.measure(card, variables, test).write(run.folder)
        page.write(records.read_groups([run.folder]), run.folder / "report.html")
    except (OSError, UserError) as error:
        log.warning(f"Cannot write the report: {error}. The same command tries again.")


def conclude(result: Mapping[str, Any], workdir: str | os.PathLike[str]) -> None:
    score = f"accuracy {result['test_accuracy']:.2%} on {result['test_examples']:,} images"
    if "test_bleu" in result:
        score = f"BLEU {result['test_bleu']:.2f} on {result['test_examples']:,} sentences"
    log.info(f"Test {score}, after {duration(result['total_seconds'])}.")
    if (Run(workdir).folder / "report.html").exists():
        log.info(f"Report: {os.fspath(workdir).rstrip('/')}/report.html")
    log.info(f"Next: {runtime.program()} evaluate {shlex.quote(os.fspath(workdir))}")
