"""Makes folders of image files out of CIFAR-10, for the benchmarks and the fine-tuning figures.

python -m benchmarks.photos FOLDER [--train=2000] [--test=1000]
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image

from vit_jax.data.catalog import open_dataset


def write_folders(folder: Path, name: str, counts: dict[str, int]) -> None:
    """The first images of each split, as `FOLDER/SPLIT/CLASS/N.png`."""
    dataset = open_dataset(name)
    for split, count in counts.items():
        for n, (image, label) in enumerate(
            zip(*dataset.split(split).read(np.arange(count)), strict=True)
        ):
            path = folder / split / dataset.class_names[label].replace("/", "-") / f"{n}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.squeeze()).save(path)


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


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=2000)
    parser.add_argument("--test", type=int, default=1000)
    parser.add_argument("--dataset", default="cifar10")
    options = parser.parse_args(argv)
    write_folders(options.folder, options.dataset, {"train": options.train, "test": options.test})


if __name__ == "__main__":
    main()
