"""Which code computes a matrix product on a CPU, and in which precision."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array

from vit_jax.fast import compiled, native, products


@dataclasses.dataclass(frozen=True)
class Arithmetic:
    dtype: Any = jnp.float32  # of the operands of XLA's products
    kernels: native.Kernels | None = None

    @classmethod
    def of(cls, dtype: Any, uses_c: bool) -> Self:
        """Only XLA rounds to bfloat16. The C kernels then take int16, which is finer."""
        precision = "int16" if dtype == jnp.bfloat16 else jnp.dtype(dtype).name
        kernels = native.kernels(precision) if uses_c else None
        return cls(jnp.bfloat16 if dtype == jnp.bfloat16 else jnp.float32, kernels)

    def matmul(self, x: Array, kernel: Array, bias: Array | None = None) -> Array:
        """Returns `x @ kernel + bias`. In bfloat16 that is left to XLA, which can use AMX."""
        if self.kernels and self.dtype == jnp.float32 and x.size and kernel.size:
            return compiled.dense(self.kernels, x, kernel, bias)
        y = products.matmul(x, kernel, self.dtype)
        return y if bias is None else y + bias[None]

    def dot_general(self, x: Array, kernel: Array, numbers: Any, **options: Any) -> Array:
        """Stands in for `lax.dot_general` in `nn.Dense` and `nn.DenseGeneral`.

        It flattens both operands, because the gradients of a plain matrix product are faster.
        """
        (ours, theirs), (batch, _) = numbers
        kept, summed = x.ndim - len(ours), len(ours)
        is_usual = (*ours, *theirs) == (*range(kept, x.ndim), *range(summed)) and not batch
        if not is_usual or options.get("precision") or not x.dtype == kernel.dtype == jnp.float32:
            return jax.lax.dot_general(x, kernel, numbers, **options)
        inputs, features = math.prod(kernel.shape[:summed]), kernel.shape[summed:]
        y = self.matmul(x.reshape(-1, inputs), kernel.reshape(inputs, math.prod(features)))
        return y.reshape(*x.shape[:kept], *features)
