"""Reads named tensors without running any code from the file, and moves them into our layout."""

import math
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from flax import traverse_util

from vit_jax.system.errors import UserError, listed

MAX_BYTES = 32 * 2**30  # of one model, unpacked
Tensors = dict[str, np.ndarray]


def read_safetensors(path: Path) -> Tensors:
    """The library checks each tensor's claimed size against the file before reading it."""
    import ml_dtypes  # noqa: F401 (it teaches NumPy bfloat16)
    import safetensors.numpy

    _require_size(path, path.stat().st_size)
    try:
        return safetensors.numpy.load_file(path)
    except (safetensors.SafetensorError, TypeError, AttributeError) as error:
        raise UserError(f"{path} is damaged ({error}). Fetch or export it again.") from None


def read_npz(path: Path) -> Tensors:
    try:
        with zipfile.ZipFile(path) as archive:
            _require_size(path, sum(_claimed_bytes(archive, name) for name in archive.namelist()))
        with np.load(path, allow_pickle=False) as arrays:
            return dict(arrays)
    except (zipfile.BadZipFile, ValueError, EOFError) as error:
        raise UserError(f"{path} is not a whole .npz file of plain arrays: {error}.") from None


def _claimed_bytes(archive: zipfile.ZipFile, name: str) -> int:
    with archive.open(name) as file:
        formats = np.lib.format
        is_first = formats.read_magic(file) == (1, 0)
        read = formats.read_array_header_1_0 if is_first else formats.read_array_header_2_0
        shape, _, dtype = read(file)
    return math.prod(shape) * dtype.itemsize


def _require_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise UserError(f"{path} claims {size / 2**30:,.0f} GiB of weights; the limit is 32 GiB.")


class Transfer:
    """Takes each source tensor exactly once. Targets are paths in the backbone, or `head`."""

    def __init__(self, tensors: Mapping[str, np.ndarray], origin: str) -> None:
        self.origin, self.left, self.dropped = origin, dict(tensors), list[str]()
        self._flat: Tensors = {}

    def __contains__(self, name: str) -> bool:
        return name in self.left

    def shape(self, name: str) -> tuple[int, ...]:
        if name not in self.left:
            raise UserError(f"{self.origin} lacks the tensor {name}, which its architecture needs.")
        return self.left[name].shape

    def take(self, name: str) -> np.ndarray:
        self.shape(name)
        return self.left.pop(name).astype(np.float32)

    def count(self, pattern: str) -> int:
        """One more than the highest number that the group in `pattern` matches."""
        found = (re.match(pattern, name) for name in self.left)
        return max((int(match[1]) + 1 for match in found if match), default=0)

    def drop(self, pattern: str, report: bool = True) -> None:
        """For tensors that play no part in classifying."""
        for name in [name for name in self.left if re.fullmatch(pattern, name)]:
            del self.left[name]
            self.dropped += [name] * report

    def put(self, target: str, value: np.ndarray, collection: str = "params") -> None:
        prefix = "" if target.startswith("head/") else "backbone/"
        self._flat[f"{collection}/{prefix}{target}"] = np.ascontiguousarray(value)

    def linear(self, source: str, target: str, bias: bool = True) -> None:
        """From PyTorch's [out, in]. A layer without a bias gets zeros."""
        kernel = self.take(f"{source}.weight").T
        self.put(f"{target}/kernel", kernel)
        zeros = np.zeros(kernel.shape[-1], np.float32)
        self.put(f"{target}/bias", self.take(f"{source}.bias") if bias else zeros)

    def conv(self, source: str, target: str) -> None:
        self.put(f"{target}/kernel", self.take(f"{source}.weight").transpose(2, 3, 1, 0))

    def norm(self, source: str, target: str) -> None:
        self.put(f"{target}/scale", self.take(f"{source}.weight"))
        self.put(f"{target}/bias", self.take(f"{source}.bias"))

    def batch_norm(self, source: str, target: str) -> None:
        self.norm(source, target)
        self.put(f"{target}/mean", self.take(f"{source}.running_mean"), "batch_stats")
        self.put(f"{target}/variance", self.take(f"{source}.running_var"), "batch_stats")
        self.left.pop(f"{source}.num_batches_tracked", None)

    def finish(self) -> Any:
        """The variables, provided that every tensor has found its place."""
        if self.left:
            raise UserError(
                f"{self.origin} has tensors that the supported architecture has no place for:"
                + listed(sorted(self.left), 6)
            )
        return traverse_util.unflatten_dict(self._flat, sep="/")
