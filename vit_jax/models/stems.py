"""Convolutional front ends that both families use."""

import flax.linen as nn
import jax
import jax.numpy as jnp

from vit_jax.models.kernels import FeatureMap, Kernels
from vit_jax.models.layers import Conv, FeatureNorm


class Whitening(nn.Module):
    """Fixed 2x2 filters that decorrelate neighbouring pixels. Training sets them from the data.

    Each filter also appears negated, so the activation that follows loses nothing.
    """

    kernels: Kernels

    @nn.compact
    def __call__(self, x: FeatureMap) -> FeatureMap:
        shape = (2, 2, x.shape[-1], 4 * x.shape[-1])
        filters = jax.lax.stop_gradient(self.param("filters", nn.initializers.he_normal(), shape))
        x = jnp.concatenate([x, x[:, -1:]], axis=1)  # repeats the edge, to keep the size
        x = jnp.concatenate([x, x[:, :, -1:]], axis=2)
        y = self.kernels.conv(x, filters, 1, 0)
        return jnp.concatenate([y, -y], axis=-1)


def near_identity(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Filters that pass their input on, as far as the channels go; the others are random."""
    shared = min(shape[2:])
    kernel = nn.initializers.variance_scaling(1 / 3, "fan_in", "uniform")(key, shape)
    return kernel.at[..., :shared].set(0).at[1, 1, :shared, :shared].set(jnp.eye(shared))


class ConvUnit(nn.Module):
    """A 3x3 convolution, 2x2 max pooling if asked, normalisation and an activation."""

    width: int
    norm: str
    activation: str
    epsilon: float
    kernels: Kernels
    pool: bool = False

    @nn.compact
    def __call__(self, x: FeatureMap, train: bool) -> FeatureMap:
        x = Conv(self.width, 3, self.kernels, padding=1, kernel_init=near_identity, name="conv")(x)
        if self.pool and min(x.shape[1:3]) > 1:
            x = self.kernels.max_pool(x, 2, 2, 0)
        x = FeatureNorm(self.norm, self.epsilon, self.kernels, name="norm")(x, train)
        return self.kernels.activate(self.activation, x)
