"""Cuts a batch into equal parts that are small enough to stay in cache."""

from jax import lax
from jaxtyping import Array


def part_count(examples: int, most: int) -> int:
    """The fewest equal parts of at most `most` examples (but at least one) each."""
    sizes = range(1, min(examples, max(most, 1)) + 1)
    return examples // max(size for size in sizes if examples % size == 0)


def chunked(x: Array, most: int) -> Array:
    return lax.optimization_barrier(x).reshape(part_count(len(x), most), -1, *x.shape[1:])
