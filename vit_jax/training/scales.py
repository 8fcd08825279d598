"""How many steps a run on images takes, the images' size at each, and what the steps cost."""

import math
import operator

import numpy as np

from vit_jax.config.models import ViTConfig
from vit_jax.config.schema import Config
from vit_jax.storage.card import ModelCard
from vit_jax.training.flops import image_flops

Size = tuple[int, int]


class ScalePlan:
    """Gives each of `augment.scales` an equal share of the steps."""

    def __init__(self, config: Config, card: ModelCard, examples: int) -> None:
        self.sizes = [_scaled(card, scale) for scale in config.augment.scales]
        costs = {size: 3 * config.batch * image_flops(card, size) for size in set(self.sizes)}
        self._costs = [costs[size] for size in self.sizes]
        if config.total_steps:
            self.total_steps = config.total_steps
        elif config.total_flops:
            self.total_steps = max(1, int(config.total_flops // sum(self._costs)) * len(self.sizes))
        else:
            self.total_steps = math.ceil(config.epochs * examples / config.batch)

    def size_at(self, step: int) -> Size:
        return self.sizes[((step + 1) * len(self.sizes) - 1) // self.total_steps]

    def flops(self, steps: int) -> int:
        shares = len(self.sizes)
        ends = [min(steps, share * self.total_steps // shares) for share in range(shares + 1)]
        return sum(map(operator.mul, np.diff(ends).tolist(), self._costs))


def _scaled(card: ModelCard, scale: float) -> Size:
    """For a ViT, a whole number of patches."""
    unit = card.model.patch_for(*card.image_size) if isinstance(card.model, ViTConfig) else 1
    height, width = (unit * max(1, round(scale * side / unit)) for side in card.image_size)
    return height, width
