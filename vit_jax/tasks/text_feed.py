"""The steps of a run on sentence pairs: how many there are, their batches, and what they cost."""

import copy
import itertools
import math
from collections.abc import Iterator
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh

from vit_jax.config.schema import Config
from vit_jax.data.loader import Batch
from vit_jax.data.text.buckets import Buckets, Encoded
from vit_jax.models.card import TextCard
from vit_jax.system import parallel
from vit_jax.training.descent import count_steps


class TextFeed:
    unit = "sentences"

    def __init__(
        self, config: Config, card: TextCard, sources: Encoded, targets: Encoded, mesh: Mesh
    ) -> None:
        self._config, self._mesh, self.examples = config, mesh, len(sources)
        self._buckets = Buckets(sources, targets, config.batch, config.seed)
        flops = [card.flops(*card.example(length)) for length in self._buckets.lengths]
        self._costs = 3 * config.batch * np.array(flops, object)

    @property
    def total_steps(self) -> int:
        config = self._config
        an_epoch = math.ceil(self.examples / config.batch)
        epochs = config.total_flops / self.flops(an_epoch) if config.total_flops else config.epochs
        return config.total_steps or count_steps(epochs * self.examples / config.batch)

    def with_overhead(self, flops: int) -> Self:
        charged = copy.copy(self)
        charged._costs = self._costs + flops
        return charged

    def flops(self, steps: int) -> int:
        return int(self._buckets.counts(steps).astype(object) @ self._costs)

    def largest_batch(self) -> Batch:
        shape = self._config.batch, self._buckets.lengths[-1]
        tokens, weights = (jax.ShapeDtypeStruct(shape, kind) for kind in (np.int32, np.float32))
        return Batch(tokens, tokens, weights)

    def batches(self, start: int) -> Iterator[Batch]:
        steps = itertools.count(start)
        return (parallel.from_own_rows(self._mesh, self._buckets.at(step)) for step in steps)
