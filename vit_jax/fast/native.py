"""Loads the C kernels in kernels/, and calls them through XLA's foreign function interface (FFI).

They are optional. Without Linux, AVX2 or a C compiler, XLA computes everything.
"""

import ctypes
import dataclasses
import functools
import logging
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike

from vit_jax.fast import building

_PRECISIONS = "float32", "int16", "int8"  # as products.h numbers them

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The built kernels, and the precision to call them with."""

    name: str
    binary: ctypes.CDLL
    precision: str = "float32"  # the coarsest that the operands of large products are rounded to

    def call(
        self,
        kernel: str,
        arrays: Sequence[ArrayLike | None],
        shapes: Sequence[tuple[int, ...]],
        options: Sequence[int] = (),
    ) -> Sequence[Array]:
        """Returns a kernel's results, which have these shapes. The last array may be None."""
        results = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes]
        call = jax.ffi.ffi_call(self._registered(kernel), results, vmap_method="sequential")
        given = (jnp.asarray(x, jnp.float32) for x in arrays if x is not None)
        precision = _PRECISIONS.index(self.precision)
        return call(*given, options=np.array([precision, *options], np.int64))

    @functools.cache  # noqa: B019 (a library is never unloaded)
    def _registered(self, kernel: str) -> str:
        target = f"{kernel}_{self.name}"
        jax.ffi.register_ffi_target(target, jax.ffi.pycapsule(self.binary[kernel]), platform="cpu")
        return target


def kernels(precision: str = "float32") -> Kernels | None:
    """Returns the kernels, or None if they cannot be built here."""
    build = building.start()
    found = _loaded(build.finished()) if build else None
    return found and dataclasses.replace(found, precision=precision)


@functools.cache
def _loaded(path: Path) -> Kernels | None:
    try:
        return Kernels(path.stem, ctypes.CDLL(str(path)))
    except OSError as error:
        log.debug(error)
        return None
