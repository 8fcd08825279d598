"""Formats that run without this package. Each takes uint8 images and normalises them itself."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax

from vit_jax.models.kernels import Kernels
from vit_jax.storage.card import ModelCard
from vit_jax.storage.checkpoints import Tree

FORMAT_VERSION = 1
OUTPUTS = ("probabilities", "logits", "features")


def serving_function(card: ModelCard, variables: Tree, kernels: Kernels) -> Callable[[Any], tuple]:
    variables = jax.device_put(variables)

    def serve(images: jax.Array) -> tuple:
        output: Any = card.network(kernels).apply(variables, card.preprocessing.normalize(images))
        return jax.nn.softmax(output.logits), output.logits, output.features

    return serve


def metadata(card: ModelCard) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "labels": card.class_names,
        "preprocessing": dataclasses.asdict(card.preprocessing),
    }
