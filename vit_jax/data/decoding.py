"""Turns a picture in any form into the upright 8-bit image that a viewer would show."""

import io
import os
import warnings
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from vit_jax.data.source import Picture
from vit_jax.system.errors import UserError

MAX_PIXELS = 120_000_000
BACKGROUND = "white"  # shows through transparent pixels
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF")  # Pillow runs a program for some others

# Pillow warns from 89 megapixels on; MAX_PIXELS takes the place of that warning.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


class Unreadable(UserError):
    pass


def decode(picture: Picture, channels: int = 3, at_least: int | None = None) -> Image.Image:
    """Decodes to RGB, or to grey for one channel.

    Args:
      at_least: a JPEG may be decoded at a reduced size, so long as its sides keep this length.
    """
    try:
        if isinstance(picture, np.ndarray):
            return _as_viewed(_from_array(picture), channels)
        if isinstance(picture, Image.Image):
            return _as_viewed(ImageOps.exif_transpose(picture), channels)
        file = io.BytesIO(picture) if isinstance(picture, bytes) else picture
        with Image.open(file, formats=_FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            if at_least:
                image.draft(None, (at_least, at_least))
            _rescale_transparent_colour(image)
            image.load()
            ImageOps.exif_transpose(image, in_place=True)
            return _as_viewed(image, channels)
    except Image.DecompressionBombError:
        problem = f"it claims more than the limit of {MAX_PIXELS // 10**6} megapixels"
    except Image.UnidentifiedImageError:
        problem = f"it is empty, or in none of the formats {', '.join(_FORMATS)}"
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        problem = getattr(error, "strerror", None) or str(error)
    name = os.fspath(picture) if isinstance(picture, str | os.PathLike) else "an image"
    raise Unreadable(f"Cannot read {name}: {problem}.")


def _rescale_transparent_colour(image: Any) -> None:
    """Pillow scales these PNGs' pixels to 8 bits, but not the value that marks transparency."""
    clear = image.info.get("transparency")
    if image.format == "PNG" and clear is not None and image.tile:
        layout = image.tile[0][3]
        if layout in ("L;2", "L;4"):
            image.info["transparency"] = clear * 255 // (2 ** int(layout[-1]) - 1)
        elif layout == "RGB;16B":
            image.info["transparency"] = tuple(value >> 8 for value in clear)


def _from_array(array: np.ndarray) -> Image.Image:
    if array.ndim == 3 and array.shape[-1] == 1:
        array = array[..., 0]
    if array.dtype != np.uint8 or not (array.ndim == 2 or array.shape[2:] in ((3,), (4,))):
        raise ValueError(
            f"an array must be uint8 [height, width, channels], not {array.dtype} {array.shape}"
        )
    return Image.fromarray(array)


def _as_viewed(image: Image.Image, channels: int) -> Image.Image:
    if image.mode.startswith("I"):  # 16-bit grey, which Pillow's `convert` would clip to white
        values = np.asarray(image).astype(np.int64)
        grey = Image.fromarray(((values.clip(0, 65535) + 128) // 257).astype(np.uint8))
        if "transparency" in image.info:
            grey.putalpha(Image.fromarray(values != image.info["transparency"]))
        image = grey
    if image.has_transparency_data:
        backdrop = Image.new("RGBA", image.size, BACKGROUND)
        image = Image.alpha_composite(backdrop, image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    return image if image.mode == mode else image.convert(mode)
