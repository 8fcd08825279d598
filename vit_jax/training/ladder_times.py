"""Estimates how long each rung of the fine-tuning ladder takes on this machine.

It times the model's forward pass, and counts everything else in forward passes, by its FLOPs.
"""

import math

import jax
from jax.sharding import Mesh

from vit_jax.config.loading import freeze, load_config
from vit_jax.config.schema import Config
from vit_jax.data.label_preserving import SAMPLE
from vit_jax.data.source import Splits
from vit_jax.models.card import ImageCard
from vit_jax.models.tracing import Tree, count_flops
from vit_jax.predict.out_of_distribution import MOST_CANDIDATES
from vit_jax.predict.runner import BATCH, FrozenBackbone, median_seconds
from vit_jax.system import parallel
from vit_jax.training.feeds import ImageSchedule, Setup
from vit_jax.training.ladder import lora_config
from vit_jax.training.optimizer import merge, split

PRESETS = {"probe": "finetune.py", "lora": "finetune.py:lora", "full": "finetune.py:full"}

_OVERHEAD = 40  # seconds of each rung, for starting, compiling, choosing a head and the report
_CHECK_PASSES = 4  # over the sample on which the augmentations are checked


def rung_of(config: Config) -> str:
    return "probe" if config.finetune.probe else "lora" if config.finetune.lora else "full"


def estimate(config: Config, setup: Setup, mesh: Mesh) -> dict[str, float]:
    """Returns each rung's seconds with nothing cached. The config's own has its recipe."""
    card, splits = setup.card, setup.splits
    assert isinstance(card, ImageCard)
    lora, full = (
        config if rung_of(config) == rung else freeze(load_config(PRESETS[rung]))
        for rung in ("lora", "full")
    )
    each = _seconds_per_image(card, setup.initialize(parallel.replicated(mesh)), mesh, config.dtype)
    probe = len(splits.train) + len(splits.val)
    check = _CHECK_PASSES * min(len(splits.train), SAMPLE)
    ending = min(len(splits.train), MOST_CANDIDATES) + 2 * len(splits.val) + len(splits.test)
    stages = {
        "probe": [],
        "lora": [lora],
        "full": [lora_config(full), full] if full.finetune.lora_first else [full],
    }
    return {
        rung: _OVERHEAD * (1 + len(recipes))
        + each * (probe + (check + ending if recipes else len(splits.test)))
        + each * sum(_forward_passes(recipe, card, splits) for recipe in recipes)
        for rung, recipes in stages.items()
    }


def _seconds_per_image(card: ImageCard, variables: Tree, mesh: Mesh, dtype: str) -> float:
    runner = FrozenBackbone(card, mesh, dtype).for_training()
    count = 2 * mesh.size if parallel.platform(mesh) == "cpu" else BATCH
    pixels = card.preprocessing.random_pixels(count)
    return median_seconds(lambda: runner.outputs(variables, pixels), 3) / count


def _forward_passes(config: Config, card: ImageCard, splits: Splits) -> float:
    """Returns the cost of a recipe's steps and validations, in forward passes of one image."""

    def gradient(trained: Tree, frozen: Tree, variables: Tree, images: jax.Array) -> Tree:
        def loss(trained: Tree) -> jax.Array:
            own = variables | {"params": merge(trained, frozen)}
            return card.network.apply(own, images, train=False).sum()  # type: ignore[union-attr]

        return jax.grad(loss)(trained)

    parts = split(card.shapes["params"], card.layout, config.finetune)
    forward = card.flops(*card.example())
    step = count_flops(gradient, *parts, card.shapes, *card.example()) / forward
    schedule = ImageSchedule(config, card, len(splits.train))
    steps = schedule.total_steps
    validations = math.ceil(steps / (config.eval_every or steps))
    return step * schedule.flops(steps) / (3 * forward) + validations * len(splits.val)
