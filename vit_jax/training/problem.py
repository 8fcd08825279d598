"""What the trainer and the loop need to know of a kind of data. Images and text differ here."""

from collections.abc import Iterator
from typing import Any, Protocol

from jax.sharding import Mesh

from vit_jax.config.schema import Config
from vit_jax.data.loader import Batch
from vit_jax.data.source import Splits
from vit_jax.fast import Execution
from vit_jax.storage.run import Run
from vit_jax.training.state import Tree
from vit_jax.training.tasks import Task


class Problem(Protocol):
    """A model's architecture, its data, and a plan of steps."""

    config: Config
    mesh: Mesh
    card: Any  # a `Card` of the problem's own kind
    splits: Splits
    execution: Execution
    total_steps: int
    unit: str  # what an example is called, in the plural

    def initial_variables(self, shardings: Tree) -> Tree:
        """On the devices, and never whole on one of them."""

    def batches(self, start: int) -> Iterator[Batch]:
        """From step `start` on."""

    def task_at(self, step: int) -> Task:
        """Each task is compiled once, so steps that share one must get the same object."""

    def largest_step(self) -> tuple[Task, Batch]:
        """The task and the shapes of the batch that take the most memory."""

    def flops(self, steps: int) -> int:
        """Of the first `steps` steps: the plain forward pass, and twice that for the backward."""

    def validate(self, weights: Tree) -> dict[str, float]:
        """`accuracy` and `loss` on the validation split."""

    def test(self, weights: Tree, run: Run) -> dict[str, float]:
        """The test scores, just as `vit-jax evaluate` finds them. `weights` are NumPy arrays."""
