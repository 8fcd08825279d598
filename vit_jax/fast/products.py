"""Matrix products for XLA's CPU backend, on parts of a batch that stay in the cache."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

_NARROW = 32  # below this many inputs or outputs, rounding costs more time than it saves


def part_count(examples: int, most: int) -> int:
    """Returns the fewest equal parts of a batch that have at most `most` examples, or one, each."""
    sizes = range(1, min(examples, max(most, 1)) + 1)
    return examples // max(size for size in sizes if examples % size == 0)


def chunked(x: Array, most: int) -> Array:
    return lax.optimization_barrier(x).reshape(part_count(len(x), most), -1, *x.shape[1:])


def product(spec: str, a: Array, b: Array, dtype: Any) -> Array:
    """Returns `jnp.einsum` of operands rounded to `dtype`. Its gradient is not tuned for speed."""
    return jnp.einsum(spec, a.astype(dtype), b.astype(dtype), preferred_element_type=jnp.float32)


def matmul(x: Array, kernel: Array, dtype: Any) -> Array:
    """Returns `x @ kernel` for two matrices, with rounded operands, in the gradients too."""
    is_exact = dtype == jnp.float32 or min(kernel.shape) < _NARROW
    return x @ kernel if is_exact else _matmul(x, kernel, dtype)


@functools.partial(jax.custom_vjp, nondiff_argnums=(2,))
def _matmul(x: Array, kernel: Array, dtype: Any) -> Array:
    return _forward(x, kernel, dtype)[0]


def _forward(x: Array, kernel: Array, dtype: Any) -> tuple[Array, tuple]:
    x, kernel = x.astype(dtype), kernel.astype(dtype)
    return product("ni,io->no", x, kernel, dtype), (x, kernel)


def _backward(dtype: Any, saved: tuple, dy: Array) -> tuple[Array, Array]:
    x, kernel = saved
    return product("no,io->ni", dy, kernel, dtype), product("ni,no->io", x, dy, dtype)


_matmul.defvjp(_forward, _backward)
