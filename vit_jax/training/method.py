"""What a run asks of a way to fit a model."""

import dataclasses
from collections.abc import Iterator
from typing import Any, Protocol

from vit_jax.storage.metrics import Row
from vit_jax.training.state import TrainState


@dataclasses.dataclass
class Step:
    """One finished step, as the callbacks see it. Its state is valid until the next one."""

    number: int  # from 1
    is_last: bool
    state: TrainState
    metrics: dict[str, Any] = dataclasses.field(default_factory=dict)  # still on the device
    rows: list[Row] = dataclasses.field(default_factory=list)  # to be logged
    fetched: tuple[float, float] = (0, 0)  # when its batch was asked for, and when it came

    def is_due(self, every: int) -> bool:
        """The last step always is."""
        return self.is_last or (every > 0 and self.number % every == 0)


class Method(Protocol):
    total_steps: int
    shapes: TrainState  # of a checkpoint
    shardings: Any
    can_resume: bool

    def describe(self) -> str:
        """The work, in a few words."""

    def initial_state(self) -> TrainState: ...

    def steps(self, state: TrainState, start: int) -> Iterator[Step]:
        """Goes on after step `start`, and yields after each step without waiting for it."""

    def flops(self, steps: int) -> int:
        """Of the first `steps` steps."""

    def result(self) -> dict[str, Any]:
        """Its own fields of result.json, once the steps are over."""
