"""Runs the real command line, timed from outside."""

import collections
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.workers import ROOT


def whole_run(config: str, flags: Sequence[str]) -> dict[str, Any]:
    """result.json, with the `wall_seconds` from starting Python to the test score, and the
    `stepping_seconds`, which leave compilation out by taking each resolution's median speed."""
    with tempfile.TemporaryDirectory() as workdir:
        start = time.perf_counter()
        words = command(config, [*flags, "--config.report=false"], workdir)
        subprocess.run(words, cwd=ROOT, check=True)
        seconds = time.perf_counter() - start
        result = json.loads(Path(workdir, "result.json").read_text())
        return {**result, "wall_seconds": seconds, "stepping_seconds": _stepping_seconds(workdir)}


def _stepping_seconds(workdir: str) -> float:
    batch = json.loads(Path(workdir, "config.json").read_text())["batch"]
    rows = map(json.loads, Path(workdir, "metrics.jsonl").read_text().splitlines())
    by_cost = collections.defaultdict(list)
    for before, row in itertools.pairwise([{"step": 0, "train_flops": 0}, *rows]):
        steps = row["step"] - before["step"]
        cost = (row["train_flops"] - before["train_flops"]) // steps
        by_cost[cost] += [batch / row["examples_per_second"]] * steps
    # A row in which the resolution changes has a cost of its own, and holds a compilation.
    usual = {cost: statistics.median(x) for cost, x in by_cost.items() if len(set(x)) > 1}
    usual = usual or {cost: x[0] for cost, x in by_cost.items()}
    return sum(len(x) * usual[min(usual, key=lambda c: abs(c - n))] for n, x in by_cost.items())


def seconds_to_first_step(config: str, flags: Sequence[str], cache: str) -> float:
    """From starting Python until the first step's loss is in metrics.jsonl."""
    with tempfile.TemporaryDirectory() as workdir:
        words = command(config, [*flags, "--config.progress_every=1"], workdir)
        env, metrics = (
            {**os.environ, "JAX_COMPILATION_CACHE_DIR": cache},
            Path(workdir, "metrics.jsonl"),
        )
        start = time.perf_counter()
        with subprocess.Popen(words, cwd=ROOT, env=env, stderr=subprocess.PIPE, text=True) as run:
            while not (metrics.exists() and metrics.stat().st_size):
                if run.poll() is not None:
                    raise SystemExit(run.stderr.read())
                time.sleep(0.02)
            run.kill()
            return time.perf_counter() - start


def as_flags(fields: Mapping[str, Any]) -> list[str]:
    return [f"--config.{name}={value}" for name, value in fields.items()]


def command(config: str, flags: Sequence[str], workdir: str) -> list[str]:
    return [
        sys.executable,
        "-m",
        "vit_jax.main",
        f"--config={config}",
        f"--workdir={workdir}",
        *flags,
    ]
