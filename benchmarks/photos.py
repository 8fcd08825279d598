"""Makes folders of image files out of CIFAR-10, for the benchmarks and the fine-tuning figures.

python -m benchmarks.photos FOLDER [--train=2000] [--test=1000]
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from vit_jax.data.catalog import open_dataset


def write_cifar(folder: Path, counts: dict[str, int]) -> None:
    """The first images of each split, as `FOLDER/SPLIT/CLASS/N.png`."""
    dataset = open_dataset("cifar10")
    for split, count in counts.items():
        for n, (image, label) in enumerate(
            zip(*dataset.split(split).read(np.arange(count)), strict=True)
        ):
            path = folder / split / dataset.class_names[label] / f"{n}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image).save(path)


def write_jpegs(folder: Path, count: int, size: tuple[int, int], across: int) -> list[str]:
    """Mosaics of `across` x `across` images with some grain, so they compress like photos."""
    images, random = open_dataset("cifar10").split("test"), np.random.default_rng(0)
    grain = random.integers(-6, 7, (size[1], size[0], 3), np.int16)
    paths = [folder / str(n % 2) / f"{n}.jpg" for n in range(count)]
    for path in paths:
        tiles = images.read(random.integers(len(images), size=across**2))[0]
        mosaic = tiles.reshape(across, across, 32, 32, 3).swapaxes(1, 2).reshape(32 * across, -1, 3)
        photo = np.asarray(Image.fromarray(mosaic).resize(size, Image.Resampling.BICUBIC)) + grain
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(photo.clip(0, 255).astype(np.uint8)).save(path, quality=90)
    return list(map(str, paths))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=2000)
    parser.add_argument("--test", type=int, default=1000)
    options = parser.parse_args()
    write_cifar(options.folder, {"train": options.train, "test": options.test})
