"""Wires the linear probe into a run: as the whole of it, or as the start of a fine-tune."""

import dataclasses
import functools

from jax.sharding import Mesh

from vit_jax.config.schema import Config
from vit_jax.data.source import sample_of
from vit_jax.inference.images import FrozenBackbone
from vit_jax.models.card import ImageCard
from vit_jax.system import parallel
from vit_jax.tasks.image_feed import ImageFeed
from vit_jax.tasks.images import ImageTask
from vit_jax.tasks.task import Setup, task_named
from vit_jax.training.heads import Head
from vit_jax.training.probe import Probed, probe

_MOST_FOR_A_START = 50_000  # images


@dataclasses.dataclass(frozen=True)
class Probing:
    """The probe chooses the model's pooling, so it runs before a new run is begun. For a run that
    has its card already, it runs only if its weights are asked for."""

    config: Config
    setup: Setup
    mesh: Mesh
    dtype: str
    is_new: bool

    def settled(self) -> Setup:
        """With the probe's card, and its weights as the start."""
        card, feed = self.probed.card if self.is_new else self.setup.card, self.setup.feed
        assert isinstance(card, ImageCard) and isinstance(feed, ImageFeed)
        return dataclasses.replace(
            self.setup,
            card=card,
            feed=feed if card is self.setup.card else feed.for_card(card),
            initialize=lambda shardings: parallel.place(self.probed.variables, shardings),
        )

    @functools.cached_property
    def probed(self) -> Probed:
        """Calibrated on the validation split, unless the config says not to."""
        train, val, task = self.setup.splits.train, self.setup.splits.val, self._task
        train = train if self.config.finetune.probe else sample_of(train, _MOST_FOR_A_START)
        variables = self.setup.initialize(parallel.replicated(self.mesh))
        assert isinstance(task.runner, FrozenBackbone)
        probed = probe(task.runner, task, variables, train, self.is_new)
        if len(val) and self.config.calibrate is not False:
            logits, _, labels = task.calibration_sample(probed.variables, val)
            params = probed.variables["params"]
            params["head"] = task.rescaling(logits, labels).of(Head(**params["head"]))._asdict()
        return probed

    def score(self) -> float | None:
        """The task's main metric on the validation split, if there is one."""
        val, task = self.setup.splits.val, self._task
        if not len(val):
            return None
        return task.validate(self.probed.variables, val)[task.validation_metric.name]

    @functools.cached_property
    def _task(self) -> ImageTask:
        runner = FrozenBackbone(self.setup.card, self.mesh, self.dtype)
        task = task_named(runner.card.task)(runner, self.config, self.setup.splits.train)
        assert isinstance(task, ImageTask)
        return task
