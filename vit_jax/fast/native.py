"""Builds the C kernels in kernels/ for this CPU, and calls them through XLA's FFI.

They are optional. Without Linux, AVX2 or a C compiler, XLA computes everything. The compiler is
`$CC` or `cc`, so `CC=false` turns the kernels off.
"""

import ctypes
import dataclasses
import functools
import hashlib
import logging
import os
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxlib
import numpy as np
from jaxtyping import Array, ArrayLike

from vit_jax.system import runtime

_SOURCES = Path(__file__).with_name("kernels")
_PRECISIONS = "float32", "int16", "int8"  # as products.h numbers them
_FLAGS = "-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC"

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
    if not {"avx2", "fma"} <= runtime.cpu_features():
        return None
    compiler, flags = (shlex.split(os.environ.get(name, "")) for name in ("CC", "CFLAGS"))
    found = _loaded((*(compiler or ["cc"]), *_FLAGS, *flags))
    return found and dataclasses.replace(found, precision=precision)


@functools.cache
def _loaded(command: tuple[str, ...]) -> Kernels | None:
    sources = [path.read_text() for path in sorted(_SOURCES.glob("*.[ch]"))]
    words = sorted(word for word in runtime.cpu_features() if word[0].isalpha())
    facts = command, sources, words, jaxlib.__version__
    name = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    path = runtime.cache_dir() / "kernels" / f"{name}.so"
    try:
        if not path.exists():
            _build(command, path)
        return Kernels(name, ctypes.CDLL(str(path)))
    except (OSError, subprocess.CalledProcessError) as error:
        log.debug(getattr(error, "stderr", error))
        return None


def _build(command: Sequence[str], path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        built = Path(folder, path.name)
        files = f"-I{jax.ffi.include_dir()}", _SOURCES / "library.c", "-o", built, "-lm"
        subprocess.run([*command, *files], check=True, capture_output=True, text=True)
        built.replace(path)
