"""Captures a trace of a few training steps."""

import itertools
import logging
import os
from collections.abc import Iterator

import jax

from vit_jax.training.method import Step

log = logging.getLogger(__name__)


def profiled(steps: Iterator[Step], folder: os.PathLike[str]) -> Iterator[Step]:
    """Passes the steps on, and traces the fourth to the sixth step; the first ones compile."""
    for step in itertools.islice(steps, 3):
        jax.block_until_ready(step.state)
        yield step
    with jax.profiler.trace(os.fspath(folder), create_perfetto_trace=True):
        for step in itertools.islice(steps, 3):
            jax.block_until_ready(step.state)
            yield step
    log.info(f"The profile is in {folder}/plugins/profile. Open it in XProf or Perfetto.")
    yield from steps
