"""The activations and the few small layers that several families share."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import flax.linen as nn
import jax
from jaxtyping import Array, Float

FeatureMap = Float[Array, "batch _height _width _channels"]
Pair = tuple[int, int]
Activation = Literal["relu", "gelu", "gelu_tanh"]


def gelu(x: Array) -> Array:
    """x times the standard normal distribution function of x."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def swiglu(x: Array) -> Array:
    """Half of the features gate the other half (Shazeer, 2020)."""
    half = x.shape[-1] // 2
    return nn.silu(x[..., :half]) * x[..., half:]


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "gelu": gelu,
    "gelu_tanh": functools.partial(nn.gelu, approximate=True),
    "swiglu": swiglu,
}


class BatchNorm(nn.BatchNorm):
    """Flax's own, with its running `var` stored as `variance`, the name in our checkpoints."""

    @nn.nowrap
    def variable(self, col: str, name: str, *args: Any, **options: Any) -> Any:  # type: ignore[override]
        return super().variable(col, "variance" if name == "var" else name, *args, **options)


class MaxPool(nn.Module):
    window: int
    stride: int
    padding: int = 0

    def __call__(self, x: FeatureMap) -> FeatureMap:
        padding = [(self.padding, self.padding)] * 2
        return nn.max_pool(x, (self.window,) * 2, (self.stride,) * 2, padding)


def feature_norm(x: FeatureMap, kind: str, epsilon: float, train: bool, name: str) -> FeatureMap:
    """Normalises over the `batch`, in up to 32 groups of channels (`group`), or as one `layer`."""
    if kind == "batch":
        return BatchNorm(not train, momentum=0.9, epsilon=epsilon, name=name)(x)
    groups = math.gcd(32, x.shape[-1]) if kind == "group" else 1
    return nn.GroupNorm(groups, epsilon=epsilon, use_fast_variance=False, name=name)(x)
