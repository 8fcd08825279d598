"""Cuts a large photo into overlapping windows, and finds each pixel's place among their outputs.

This is the overlap-tile strategy (Ronneberger et al., 2015): a pixel takes its answer from the
window whose centre is nearest. The arithmetic is in whole numbers and uses only `xp`, so that an
ONNX graph can be built from the very same formulas.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
from PIL import Image

from vit_jax.data.decoding import decode
from vit_jax.data.preprocessing import Box, Preprocessing
from vit_jax.data.source import Picture

_MILLION = 10**6


@dataclasses.dataclass(frozen=True)
class Axis:
    """The windows along the height or the width of a photo."""

    length: Any  # of the photo
    window: int
    zoom: float  # by which the photo is resized first; 0 squeezes it into one window
    xp: Any = np

    @functools.cached_property
    def resized(self) -> Any:
        """The length after resizing. Up to one and a half windows are squeezed into one."""
        zoomed = (self.length * round(self.zoom * _MILLION) + _MILLION // 2) // _MILLION
        is_long = self.xp.minimum(zoomed * 2 // (3 * self.window + 1), 1)
        return (zoomed - self.window) * is_long + self.window

    @functools.cached_property
    def gaps(self) -> Any:
        """One less than the number of windows, which overlap by at least a quarter."""
        stride = max(1, 3 * self.window // 4)
        return (self.resized - self.window + stride - 1) // stride

    def start_of(self, number: Any) -> Any:
        return number * (self.resized - self.window) // self.xp.maximum(self.gaps, 1)

    @functools.cached_property
    def starts(self) -> Any:
        return self.start_of(self.xp.arange(self.gaps + 1))

    def locate(self, cells: int) -> tuple[Any, Any, Any, Any]:
        """Returns, for each pixel, its window, the two cells around it, and the second's weight.

        Args:
          cells: the length of a window's output.
        """
        xp, length, spare = self.xp, self.length, self.resized - self.window
        centres = (xp.arange(length) * 2 + 1) * self.resized  # in units of 1 / (2 length)
        ahead = (centres - length * self.window) * self.gaps + length * spare
        owners = xp.minimum(xp.maximum(ahead, 0) // (length * xp.maximum(spare, 1) * 2), self.gaps)
        unit = length * self.window * 2
        places = (centres - length * self.start_of(owners) * 2) * cells - length * self.window
        places = xp.minimum(xp.maximum(places, 0), unit * (cells - 1))
        before = places // unit
        weights = xp.astype(places - before * unit, np.float32) / xp.astype(unit, np.float32)
        return owners, before, xp.minimum(before + 1, cells - 1), weights


@dataclasses.dataclass(frozen=True)
class Windows:
    """The windows of one upright photo, row by row."""

    preprocessing: Preprocessing  # its height and width are a window's
    rows: Axis
    columns: Axis

    @classmethod
    def of(cls, size: tuple[int, int], preprocessing: Preprocessing, zoom: float) -> "Windows":
        rows, columns = (
            Axis(np.int64(n), side, zoom)
            for n, side in zip(size, preprocessing.shape, strict=False)
        )
        return cls(preprocessing, rows, columns)

    def __len__(self) -> int:
        return len(self.rows.starts) * len(self.columns.starts)

    @property
    def size(self) -> tuple[int, int]:
        return int(self.rows.length), int(self.columns.length)

    def box(self, number: int) -> Box:
        """Returns a window's left, top, right and bottom, in the photo's own pixels."""
        row, column = divmod(number, len(self.columns.starts))
        (top, bottom), (left, right) = (
            [float(x * axis.length / axis.resized) for x in (start, start + axis.window)]
            for axis, start in (
                (self.rows, self.rows.starts[row]),
                (self.columns, self.columns.starts[column]),
            )
        )
        return left, top, right, bottom

    def cut(self, image: Image.Image, box: Box, size: tuple[int, int] | None = None) -> np.ndarray:
        """Returns the model's input for a box of the photo, at a window's size or at `size`."""
        height, width = size or self.preprocessing.shape[:2]
        resample = Image.Resampling[self.preprocessing.interpolation.upper()]
        return np.asarray(image.resize((width, height), resample, box)).reshape(height, width, -1)

    def parts(self, number: int, output: np.ndarray) -> Iterator[tuple[slice, slice, np.ndarray]]:
        """Yields strips of the pixels that a window answers for, with its resized output."""
        row, column = divmod(number, len(self.columns.starts))
        across, left, right, across_weights = _owned(self.columns, column, output.shape[1])
        down, above, below, down_weights = _owned(self.rows, row, output.shape[0])
        step = max(1, 2**20 // max(1, len(left) * output.shape[2]))
        for first in range(0, len(above) * bool(len(left)), step):
            part = slice(first, first + step)
            upper, lower = output[above[part]], output[below[part]]
            strip = upper + (lower - upper) * down_weights[part, None, None]
            values = strip[:, left] + (strip[:, right] - strip[:, left]) * across_weights[:, None]
            yield (
                slice(down + first, down + first + len(values)),
                slice(across, across + len(left)),
                values,
            )


_located = functools.lru_cache(2)(Axis.locate)  # each window of a photo asks for the same two axes


def _owned(axis: Axis, number: int, cells: int) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    owners, before, after, weights = _located(axis, cells)
    first, end = np.searchsorted(owners, [number, number + 1]).tolist()
    return first, before[first:end], after[first:end], weights[first:end]


def opened(picture: Picture, preprocessing: Preprocessing) -> Image.Image:
    """Decodes a picture upright, at its own size."""
    channels, levels = preprocessing.shape[-1], preprocessing.intensity_range
    return decode(picture, channels, None, levels, for_model=True)
