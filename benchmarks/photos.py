"""Makes JPEG files out of CIFAR-10, for the benchmarks."""

from pathlib import Path

import numpy as np
from PIL import Image

from vit_jax.data.catalog import open_dataset


def write_jpegs(
    folder: Path, count: int, size: tuple[int, int], across: int, smoke: bool
) -> list[str]:
    """Mosaics of `across` x `across` images with some grain, so they compress like photos."""
    images = open_dataset("fashion_mnist_sample" if smoke else "cifar10").split("test")
    random = np.random.default_rng(0)
    grain = random.integers(-6, 7, (size[1], size[0], 3), np.int16)
    paths = [folder / str(n % 2) / f"{n}.jpg" for n in range(count)]
    for path in paths:
        tiles = images.read(random.integers(len(images), size=across**2))[0]
        mosaic = np.vstack([np.hstack(row) for row in np.split(tiles, across)]).squeeze()
        smooth = Image.fromarray(mosaic).convert("RGB").resize(size, Image.Resampling.BICUBIC)
        photo = np.asarray(smooth) + grain
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return list(map(str, paths))
