"""The activations and the small layers that several families share.

The fixed whitening filters and the near-identity convolutions follow Keller Jordan's airbench, and
the 2x2 kernels He and Sun (2015).
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

FeatureMap = Float[Array, "batch _height _width _channels"]
Pair = tuple[int, int]
Activation = Literal["relu", "gelu", "gelu_tanh"]

WHITENING = ("backbone", "whitening", "filters")  # the path of the filters, which never train


def gelu(x: Array) -> Array:
    """Returns the exact GELU: x times the standard normal distribution function of x."""
    return 0.5 * x * (1 + jax.lax.erf(x * 0.5**0.5))


def swiglu(x: Array) -> Array:
    """Returns SwiGLU (Shazeer, 2020), in which half of the features gate the other half."""
    half = x.shape[-1] // 2
    return nn.silu(x[..., :half]) * x[..., half:]


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "relu": nn.relu,
    "gelu": gelu,
    "gelu_tanh": functools.partial(nn.gelu, approximate=True),
    "swiglu": swiglu,
}


class BatchNorm(nn.BatchNorm):
    """Flax's BatchNorm, with its running `var` stored as `variance`, the name in checkpoints."""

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
    """Applies BatchNorm (`batch`), or GroupNorm with up to 32 groups (`group`) or one (`layer`)."""
    if kind == "batch":
        return BatchNorm(not train, momentum=0.9, epsilon=epsilon, name=name)(x)
    groups = math.gcd(32, x.shape[-1]) if kind == "group" else 1
    return nn.GroupNorm(groups, epsilon=epsilon, use_fast_variance=False, name=name)(x)


class Whitening(nn.Module):
    """Fixed 2x2 filters that decorrelate neighbouring pixels. Training sets them from the data.

    Each filter also appears negated, so the activation that follows loses nothing.
    """

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        shape = (2, 2, x.shape[-1], 4 * x.shape[-1])
        filters = jax.lax.stop_gradient(self.param("filters", nn.initializers.he_normal(), shape))
        x = jnp.concatenate([x, x[:, -1:]], axis=1)  # repeats the edge, to keep the size
        x = jnp.concatenate([x, x[:, :, -1:]], axis=2)
        conv = nn.Conv(shape[-1], (2, 2), padding="VALID", use_bias=False, parent=None)
        y = jnp.asarray(conv.apply({"params": {"kernel": filters}}, x))
        return jnp.concatenate([y, -y], axis=-1)


class ConvUnit(nn.Module):
    """A 3x3 or 2x2 convolution, 2x2 max pooling if asked, normalisation and an activation."""

    width: int
    norm: str
    activation: str
    epsilon: float
    pool: bool = False
    padding: tuple[int, int] = (1, 1)  # before and after: 2 in all for a 3x3 kernel, 1 for a 2x2

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        x = nn.Conv(
            self.width,
            kernel_size=(sum(self.padding) + 1,) * 2,
            padding=(self.padding,) * 2,
            use_bias=False,
            kernel_init=functools.partial(near_identity, centre=self.padding[0]),
            name="conv",
        )(x)
        if self.pool and min(x.shape[1:3]) > 1:
            x = MaxPool(2, 2)(x)
        x = feature_norm(x, self.norm, self.epsilon, train, name="norm")
        return self.activate(x)

    def activate(self, x: FeatureMap) -> FeatureMap:
        return ACTIVATIONS[self.activation](x)


def paddings(small_kernels: bool) -> Iterator[tuple[int, int]]:
    """Yields the padding for each of a sequence of `ConvUnit`s.

    A 2x2 kernel shifts the map by half a pixel, so the next one is padded to shift it back.
    """
    return itertools.cycle([(1, 0), (0, 1)] if small_kernels else [(1, 1)])


def near_identity(
    key: jax.Array, shape: tuple[int, ...], dtype: Any = jnp.float32, *, centre: int
) -> jax.Array:
    """Initialises a kernel as the identity on the shared channels, and at random on the others."""
    shared = min(shape[2:])
    kernel = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")(key, shape, dtype)
    return kernel.at[..., :shared].set(0).at[centre, centre, :shared, :shared].set(jnp.eye(shared))


def whitening_filters(images: np.ndarray) -> np.ndarray:
    return whitening(patches_of(images, 2), 5e-4).reshape(2, 2, images.shape[-1], -1)


def whitening(patches: np.ndarray, epsilon: float) -> np.ndarray:
    """Returns the PCA whitening matrix: principal directions, strongest first, at unit variance."""
    variances, directions = np.linalg.eigh(patches.T @ patches / len(patches))
    return (directions / np.sqrt(variances.clip(0) + epsilon))[:, ::-1]


def patches_of(images: np.ndarray, size: int) -> np.ndarray:
    count, height, width, channels = images.shape
    whole = images[:, : height - height % size, : width - width % size].astype(np.float64)
    cut = whole.reshape(count, height // size, size, width // size, size, channels)
    return cut.swapaxes(2, 3).reshape(-1, size * size * channels)
