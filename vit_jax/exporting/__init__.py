"""The export formats, one file each, with the functions `existing`, `write` and `run`.

ONNX and StableHLO run without this package. They take uint8 images and normalise them themselves.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax

from vit_jax.fast.execution import Execution
from vit_jax.inference.images import forward
from vit_jax.models.card import ImageCard
from vit_jax.models.tracing import Tree

FORMAT_VERSION = 1
OUTPUTS = ("probabilities", "logits", "features")


@dataclasses.dataclass(frozen=True)
class Servable:
    card: ImageCard
    variables: Tree
    activate: Callable[[Any], Any]  # from logits to probabilities

    def function(self) -> Callable[[jax.Array], tuple]:
        """From images to `OUTPUTS`."""
        card, variables = self.card, jax.device_put(self.variables)
        apply = functools.partial(Execution(card.layout).apply, card.network)

        def serve(images: jax.Array) -> tuple:
            logits, features = forward(apply, card, variables, images)
            return self.activate(logits), logits, features

        return serve

    def metadata(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            "labels": self.card.class_names,
            "preprocessing": dataclasses.asdict(self.card.preprocessing),
        }
