"""Captures a trace of a few training steps."""

import itertools
import logging
import os
from collections.abc import Iterator

import jax

from vit_jax.training.state import TrainState

log = logging.getLogger(__name__)


def profiled(states: Iterator[TrainState], folder: os.PathLike[str]) -> Iterator[TrainState]:
    """Passes the states on, and traces the fourth to the sixth step; the first ones compile."""
    for state in itertools.islice(states, 3):
        yield jax.block_until_ready(state)
    with jax.profiler.trace(os.fspath(folder), create_perfetto_trace=True):
        for state in itertools.islice(states, 3):
            yield jax.block_until_ready(state)
    log.info(f"The profile is in {folder}/plugins/profile. Open it in XProf or Perfetto.")
    yield from states
