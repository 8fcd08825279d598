"""A checksum that does not depend on how an array is sharded, so devices take it where it lies.

Each element's bits are mixed with its position, and the results are added modulo 2**32. The mixing
follows MurmurHash3's finaliser, and is one-to-one: so a change in one element always shows.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.models.tracing import Tree

_AT_ONCE = 2**16  # elements, which stay in a CPU's cache


class Summary(NamedTuple):
    checksum: int
    is_finite: bool


def summaries(arrays: dict[str, Any]) -> dict[str, Summary]:
    """Every host must call this for arrays that span hosts. Only two numbers of each travel."""
    found: Tree = {
        name: _on_host(np.asarray(x)) if _is_in_host_memory(x) else _on_devices(x)
        for name, x in arrays.items()
    }
    return {name: Summary(int(total), bool(is_ok)) for name, (total, is_ok) in found.items()}


def _is_in_host_memory(array: Any) -> bool:
    if not isinstance(array, jax.Array):
        return True
    is_whole = array.is_fully_addressable and array.is_fully_replicated
    return is_whole and all(device.platform == "cpu" for device in array.devices())


def _on_host(array: np.ndarray) -> tuple[int, bool]:
    bits, total = np.ravel(array).view(f"uint{8 * array.itemsize}"), 0
    for first in range(0, len(bits), _AT_ONCE):
        part = bits[first : first + _AT_ONCE]
        total += int(_mixed_sum(part, np.arange(first, first + len(part)).astype(np.uint32)))
    return total % 2**32, bool(np.isfinite(array).all())


@jax.jit
def _on_devices(array: jax.Array) -> tuple[jax.Array, jax.Array]:
    """It does not flatten the array, which would move shards between devices."""
    positions = jnp.zeros(array.shape, np.uint32)
    for axis in range(array.ndim):
        stride = np.uint32(math.prod(array.shape[axis + 1 :]) % 2**32)
        positions += stride * jax.lax.broadcasted_iota(np.uint32, array.shape, axis)
    bits = array.view(f"uint{8 * array.dtype.itemsize}")
    return _mixed_sum(bits, positions), jnp.isfinite(array).all()


def _mixed_sum(bits: Any, positions: Any) -> Any:
    if bits.dtype.itemsize == 8:
        bits = bits ^ (bits >> 32)
    mixed = bits.astype(np.uint32) + positions * np.uint32(0x9E3779B1)
    mixed = (mixed ^ (mixed >> 16)) * np.uint32(0x85EBCA6B)
    return (mixed ^ (mixed >> 13)).sum(dtype=np.uint32)
