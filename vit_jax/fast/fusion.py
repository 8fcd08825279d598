"""Kernel fusion across layers: two layers in a row run as one kernel, without the array between.

Interceptors see one layer at a time. So the first layer computes its output as usual, and offers
the fused kernel with it. If the second layer gets that very output, it takes the offer. XLA then
drops the first layer's own result, unless something else reads it.
"""

from collections.abc import Callable

from jaxtyping import Array


class Fusion:
    """The latest offer, during one call of a model."""

    def __init__(self) -> None:
        self._output: Array | None = None
        self._fused: dict[str, Callable[[], Array]] = {}

    def offer(self, output: Array, **fused: Callable[[], Array]) -> Array:
        """Returns `output`. Each keyword names a layer, and computes its result on that output."""
        self._output, self._fused = output, fused
        return output

    def run(self, name: str, layer: Callable[[Array], Array], x: Array) -> Array:
        """Returns `layer(x)`, by the fused kernel of this name if `x` came with one."""
        return self._fused[name]() if x is self._output and name in self._fused else layer(x)
