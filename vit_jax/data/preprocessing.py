"""How a picture becomes a model's input. It is stored with the weights."""

import dataclasses
import functools
import math
from concurrent.futures import ThreadPoolExecutor
from typing import Annotated, Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Shaped
from PIL import Image

from vit_jax import runtime
from vit_jax.config.parsing import FieldError, Positive, Rule
from vit_jax.data.decoding import decode
from vit_jax.data.source import Dataset, Picture, Pictures, Source
from vit_jax.errors import UserError

Side = Annotated[int, Rule(lambda x: 0 < x <= 4096, "from 1 to 4096")]
Box = tuple[float, float, float, float]


@dataclasses.dataclass(frozen=True)
class RandomCrop:
    """Inception's crop: a random share of the area, at an aspect ratio from 3/4 to 4/3."""

    smallest_area: float
    draws: np.ndarray  # four uniform numbers

    @property
    def area(self) -> float:
        return self.smallest_area + (1 - self.smallest_area) * self.draws[0]

    def box(self, width: int, height: int) -> Box:
        ratio = (4 / 3) ** (2 * self.draws[1] - 1)
        area = self.area * width * height
        w, h = math.sqrt(area * ratio), math.sqrt(area / ratio)
        shrink = min(1, width / w, height / h)
        w, h = min(width, w * shrink), min(height, h * shrink)
        left, top = (width - w) * self.draws[2], (height - h) * self.draws[3]
        return left, top, min(width, left + w), min(height, top + h)


@dataclasses.dataclass(frozen=True)
class Preprocessing:
    height: Side
    width: Side
    mean: tuple[float, ...]  # of each channel, for pixels from 0 to 1
    std: tuple[Positive, ...]
    crop_fraction: Positive | None = None  # of the central crop; None squeezes the whole picture
    interpolation: Literal["bilinear", "bicubic"] = "bilinear"

    def check(self) -> None:
        if len(self.mean) not in (1, 3) or len(self.std) != len(self.mean):
            raise FieldError("mean", "and std must both have 1 or 3 values.")

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.height, self.width, len(self.mean)

    def normalize(self, pixels: Shaped[Array, "b h w c"]) -> Float[Array, "b h w c"]:
        mean, std = (255 * np.float32(x).reshape(1, 1, 1, -1) for x in (self.mean, self.std))
        return (pixels.astype(jnp.float32) - mean) * (1 / std)

    def fit_all(self, pictures: Pictures, crops: list[RandomCrop] | None = None) -> np.ndarray:
        """Decodes and resizes, in parallel, to uint8 [pictures, height, width, channels]."""
        is_fitted = isinstance(pictures, np.ndarray) and pictures.shape[1:] == self.shape
        if is_fitted and not crops and np.asarray(pictures).dtype == np.uint8:
            return np.asarray(pictures)
        return np.stack(list(decoders().map(self.fit, pictures, crops or [None] * len(pictures))))

    def fit(self, picture: Picture, crop: RandomCrop | None = None) -> np.ndarray:
        share = math.sqrt(crop.area * 3 / 4) if crop else self.crop_fraction or 1
        image = decode(picture, len(self.mean), math.ceil(max(self.height, self.width) / share))
        box = crop.box(*image.size) if crop else self._central_box(*image.size)
        resample = Image.Resampling[self.interpolation.upper()]
        return np.asarray(image.resize((self.width, self.height), resample, box)).reshape(
            self.shape
        )

    def _central_box(self, width: int, height: int) -> Box | None:
        if self.crop_fraction is None:
            return None
        scale = self.crop_fraction * min(width / self.width, height / self.height)
        left = max(0, (width - scale * self.width) / 2)
        top = max(0, (height - scale * self.height) / 2)
        return left, top, width - left, height - top


@functools.cache
def decoders() -> ThreadPoolExecutor:
    """Threads suffice, because Pillow releases the GIL while it decodes and resizes."""
    return ThreadPoolExecutor(runtime.cores(), thread_name_prefix="decode")


def choose_preprocessing(dataset: Dataset, image_size: int | None) -> Preprocessing:
    """The geometry for a dataset, with neutral statistics."""
    if dataset.image_shape is None and image_size is None:
        raise UserError(
            "config.image_size must be set, because this dataset's images differ in size: "
            "try --config.image_size=64."
        )
    height, width, channels = dataset.image_shape or (0, 0, 3)
    crop_fraction = None if dataset.image_shape else 0.875
    neutral = (0.5,) * channels
    return Preprocessing(image_size or height, image_size or width, neutral, neutral, crop_fraction)


def sample_pixels(source: Source, preprocessing: Preprocessing) -> np.ndarray:
    """About half a million pixels' worth of images, spread evenly over the source."""
    count = min(len(source), max(32, 2**19 // (preprocessing.height * preprocessing.width)))
    return preprocessing.fit_all(source.read(np.linspace(0, len(source) - 1, count, dtype=int))[0])


def with_statistics(preprocessing: Preprocessing, pixels: np.ndarray) -> Preprocessing:
    values = pixels.reshape(-1, pixels.shape[-1]) / 255
    mean, std = values.mean(0).round(3), values.std(0).round(3).clip(0.01)
    return dataclasses.replace(preprocessing, mean=tuple(mean.tolist()), std=tuple(std.tolist()))
