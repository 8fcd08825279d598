"""The ladder of fine-tuning: a linear probe, then LoRA, then training every layer.

Each rung starts from the weights of the rung below, and goes back to them if it ends worse in
validation. So climbing costs time, and never gives a worse model there. A segmenter has two rungs,
in either order: its decoder on a frozen backbone, and the backbone itself.
"""

import dataclasses
import functools
import logging
import time
from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import jax

from vit_jax.config.loading import with_fields
from vit_jax.config.schema import AugmentConfig, Config
from vit_jax.models.tracing import Tree
from vit_jax.storage.run import Run
from vit_jax.system import parallel
from vit_jax.training.callbacks import Progress
from vit_jax.training.lifecycle import Fitted, Job, Session

_LORA_RATE = 5e-4  # as in finetune.py:lora

log = logging.getLogger(__name__)


class Rung(Protocol):
    """What a fine-tune needs of the rung below it."""

    def variables(self) -> Tree:
        """Returns the weights, as NumPy arrays. They are fitted on first use."""

    def progress(self) -> Progress:
        """Returns the progress that a run begins with, which has the rung's validation score."""


def lora_config(config: Config) -> Config:
    """Returns the config of the LoRA rung below a full fine-tune. It has a higher learning rate."""
    lora = {"finetune.lora": True, "finetune.lora_first": False, "finetune.layer_decay": 1.0}
    return with_fields(config, lora | {"base_lr": _LORA_RATE})


def _lora_below(config: Config) -> Config | None:
    finetune = config.finetune
    if not finetune.lora_first or finetune.lora:
        return None
    if config.task == "segmentation":
        return _lora_below_decoder(config) if finetune.layers == 0 else None
    return lora_config(config) if finetune.layers != 0 else None


def _lora_below_decoder(config: Config) -> Config | None:
    """Returns the config that adapts a segmenter's backbone, on crops of the windows.

    A crop's tokens differ from those of a whole window, so the decoder then trains again on these.
    """
    if not config.segment.start_steps:
        return None
    adapted = {"finetune.layers": None, "segment.start_steps": 0}
    recipe = {"batch": 4, "accum_steps": 1, "base_lr": 1e-3}
    length = {"total_steps": config.segment.start_steps, "patience": None}
    cadence = {"eval_every": 0, "progress_every": 5, "checkpoint_every": 50}
    return with_fields(lora_config(config), adapted | recipe | length | cadence)


def _decoder_below(config: Config) -> Config | None:
    """Returns the config that trains a segmenter's decoder on the frozen backbone."""
    if (
        config.task != "segmentation"
        or not config.segment.start_steps
        or config.finetune.layers == 0
    ):
        return None
    config = dataclasses.replace(config, augment=AugmentConfig())
    frozen = {"finetune.layers": 0, "finetune.lora": False, "segment.start_steps": 0}
    recipe = {"batch": 16, "accum_steps": 1, "base_lr": 2e-3}
    length = {"total_steps": config.segment.start_steps, "patience": None}
    cadence = {"eval_every": 0, "progress_every": 50, "checkpoint_every": 200}
    return with_fields(config, frozen | recipe | length | cadence)


class Below(NamedTuple):
    config: Callable[[Config], Config | None]  # from the run's own; None if it has no such rung
    title: str
    then: str  # is logged when the rung is done


# By the name of their folder, and of their score in `Progress`.
RUNS_BELOW = {
    "lora": Below(_lora_below, "LoRA", "Now the run goes on from its weights."),
    "decoder": Below(_decoder_below, "The decoder", "Now the backbone trains too."),
}


@dataclasses.dataclass
class RunRung:
    """Trains one of `RUNS_BELOW` in a folder of its own, where it resumes like any run."""

    name: str
    run: Run
    job: Callable[[], Job]

    def variables(self) -> Tree:
        return jax.device_get(self._fitted.weights)

    def placed(self, shardings: Tree) -> Tree:
        return parallel.place(self.variables(), shardings)

    def progress(self) -> Progress:
        ended, flops = self._fitted.progress, self._fitted.results["train_flops"]
        score: dict[str, Any] = {f"{self.name}_score": ended.val_score}
        return Progress(probe_score=ended.probe_score, more_flops=flops, **score)

    @functools.cached_property
    def _fitted(self) -> Fitted:
        job, run = self.job(), self.run
        log.info(f"{RUNS_BELOW[self.name].title} comes first, with {job.method.describe()}.")
        with run.claimed(job.config, job.evaluator.runner.card, job.inputs):
            saved = run.checkpoints.load_newest_whole(*job.method.layout())
            fitted = job.method.fit(Session(run, time.monotonic()), saved)
        log.info(RUNS_BELOW[self.name].then)
        return fitted
