"""An image processor's settings."""

from typing import Any

from vit_jax.config.parsing import parse
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.pretrained.imported import Json, by_channel
from vit_jax.system.errors import UserError


def read(processor: Json, config: Json, origin: str) -> Preprocessing:
    size = processor.get("size", 224)
    shortest = size.get("shortest_edge") if isinstance(size, dict) else None
    if processor.get("crop_pct"):  # ConvNeXt's processor, which ResNets use
        height = width = shortest or sides(size)[0]
        shortest = int(height / processor["crop_pct"]) if height < 384 else None
    elif processor.get("do_center_crop"):
        height, width = sides(processor["crop_size"])
        if not shortest:
            raise UserError(f"{origin} crops after squeezing its images, which is not supported.")
    else:
        (height, width), shortest = sides(shortest or size), shortest

    normalizes = processor.get("do_normalize", True)
    unit = 255 * (
        processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    )
    resample = processor.get("resample", 2 if config["model_type"] in ("vit", "dinov3_vit") else 3)
    mean, std = (
        by_channel(processor.get(name, 0.5) if normalizes else plain, config.get("num_channels", 3))
        for name, plain in (("image_mean", 0), ("image_std", 1))
    )
    fields = {
        "height": height,
        "width": width,
        "mean": [x / unit for x in mean],
        "std": [x / unit for x in std],
        "shortest_side": shortest,
        "interpolation": {2: "bilinear", 3: "bicubic"}.get(resample, resample),
    }
    return parse(Preprocessing, fields, f"{origin}: preprocessing")


def sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
