"""What the families of convolutional networks have in common: their pictures."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from vit_jax.models.family import HeatMap, ImageFamily, Layout, block_outputs
from vit_jax.models.tracing import Path, Tree


class ConvolutionalFamily(ImageFamily):
    def inspect(
        self, network: nn.Module, variables: Tree, images: Array, layout: Layout
    ) -> dict[str, Any]:
        logits, outputs = block_outputs(network, variables, images, layout)
        found = {"logits": logits[0], "feature_map": outputs[-1][0]}
        if logits.size:
            found["grad_cam"] = grad_cam(network, variables, images, layout.blocks[-1], outputs[-1])
        return found

    def heat_maps(self, inspected: dict[str, np.ndarray]) -> list[HeatMap]:
        if "grad_cam" in inspected:
            return [HeatMap("gradcam", "Grad-CAM", inspected["grad_cam"])]
        lengths = np.linalg.norm(inspected["feature_map"], axis=-1)
        return [HeatMap("features", "strength of the last features", lengths)]


def grad_cam(network: nn.Module, variables: Tree, images: Array, block: Path, maps: Array) -> Array:
    """Selvaraju et al. (2017): the channels of `maps`, which is the block's output, each weighted
    by the mean gradient of the largest logit."""

    def largest_logit(maps: Array) -> Array:
        def substitute(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
            return maps if context.module.path == block else call(*args, **kwargs)

        with nn.intercept_methods(substitute):
            return jnp.asarray(network.apply(variables, images, train=False)).max()

    return nn.relu(maps[0] @ jax.grad(largest_logit)(maps)[0].mean(axis=(0, 1)))
