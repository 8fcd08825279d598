"""Dropout and stochastic depth, drawn from one seed an example.

A mask depends only on the example's seed and the layer's name, so it is the same however the
batch is split across devices or micro-batches. The bits come from an integer hash, which fuses
into the multiplication; JAX's own generator costs several times the layer before it on a CPU.
"""

import math
import zlib

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, UInt32

Seeds = UInt32[Array, " batch"] | None  # None means evaluation


class Dropout(nn.Module):
    rate: float
    whole_example: bool = False  # drop all of an example or nothing: stochastic depth

    def __call__(self, x: Array, seeds: Seeds) -> Array:
        if seeds is None or self.rate == 0:
            return x
        shape = (1,) * (x.ndim - 1) if self.whole_example else x.shape[1:]
        layer = jnp.uint32(zlib.crc32("/".join(self.path).encode()))
        streams = _mix(seeds ^ layer).reshape(-1, *(1,) * len(shape))
        counters = jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(1, *shape)
        bits = _mix(streams + counters * jnp.uint32(0x9E3779B9))
        return jnp.where(bits >= jnp.uint32(self.rate * 2**32), x / (1 - self.rate), 0)


def _mix(bits: Array) -> Array:
    """MurmurHash3's finaliser: every input bit reaches every output bit."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
