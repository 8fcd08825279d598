"""Compiles the C kernels in kernels/ for this CPU, into the cache folder.

The compiler is `$CC` or `cc`, so `CC=false` turns the kernels off. This module does not import JAX,
so that the compiler can run while JAX is being imported.
"""

import dataclasses
import functools
import hashlib
import logging
import os
import shlex
import subprocess
from pathlib import Path

import jaxlib

from vit_jax.system import runtime

_SOURCES = Path(__file__).with_name("kernels")
_FLAGS = "-O2", "-march=native", "-ffp-contract=fast", "-fno-math-errno", "-shared", "-fPIC"
# The shell puts the library in place only once it is whole, even if Python has ended by then.
_SCRIPT = 'mkdir -p "${0%/*}" && "$@" -o "$0.$$" && mv "$0.$$" "$0"'

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Build:
    path: Path
    compiler: subprocess.Popen | None  # while it runs

    def finished(self) -> Path:
        """Waits for the compiler, and returns the library's path. A failed build leaves no file."""
        if self.compiler:
            log.debug(self.compiler.communicate()[0].decode(errors="replace"))
            self.compiler = None
        return self.path


def start() -> Build | None:
    """Starts the build, unless that has been done. Returns None without Linux or AVX2."""
    if not {"avx2", "fma"} <= runtime.cpu_features():
        return None
    compiler, flags = (shlex.split(os.environ.get(name, "")) for name in ("CC", "CFLAGS"))
    return _started((*(compiler or ["cc"]), *_FLAGS, *flags))


@functools.cache
def _started(command: tuple[str, ...]) -> Build:
    sources = [path.read_text() for path in sorted(_SOURCES.glob("*.[ch]"))]
    words = sorted(word for word in runtime.cpu_features() if word[0].isalpha())
    facts = command, sources, words, jaxlib.__version__
    name = hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
    path = runtime.cache_dir() / "kernels" / f"{name}.so"
    if os.path.exists(path):  # noqa: PTH110 (`Path.exists` raises in an unreadable folder)
        return Build(path, None)
    files = f"-I{Path(jaxlib.__file__).with_name('include')}", _SOURCES / "library.c", "-lm"
    shell: list = ["/bin/sh", "-c", _SCRIPT, path, *command, *files]
    return Build(path, subprocess.Popen(shell, stdout=subprocess.PIPE, stderr=subprocess.STDOUT))
