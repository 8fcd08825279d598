"""A loader of random resized crops, at 224 pixels, in uint8 batches of 32."""

import itertools
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks import workers

BATCH, SIDE, SMALLEST = 32, 224, 0.08


def ours(folder: str) -> Iterator[Any]:
    from vit_jax.data.catalog import open_dataset
    from vit_jax.data.loader import ImageLoader, Order
    from vit_jax.data.preprocessing import Preprocessing
    from vit_jax.system import parallel, runtime

    runtime.configure()
    source = open_dataset(folder).split("train")
    preprocessing = Preprocessing(SIDE, SIDE, (0.5,) * 3, (0.5,) * 3)
    loader = ImageLoader(source, preprocessing, parallel.make_mesh())
    return loader.shuffled(Order(len(source), BATCH, 0), 0, SMALLEST)


def webdataset(folder: str) -> Iterator[Any]:
    import torch
    import webdataset as wds
    from torchvision import transforms

    steps = [transforms.RandomResizedCrop(SIDE, (SMALLEST, 1)), transforms.PILToTensor()]
    shards = sorted(map(str, Path(folder).glob("*.tar")))
    examples = wds.WebDataset(shards, resampled=True, shardshuffle=False).shuffle(1000)
    examples = examples.decode("pil").to_tuple("jpg", "cls")
    batches = examples.map_tuple(transforms.Compose(steps), int).batched(BATCH)
    return iter(torch.utils.data.DataLoader(batches, None, num_workers=os.cpu_count()))


def pytorch(folder: str) -> Iterator[Any]:
    import torch
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(SIDE, (SMALLEST, 1)), transforms.PILToTensor()]
    dataset = datasets.ImageFolder(folder, transforms.Compose(steps))
    endless = torch.utils.data.RandomSampler(dataset, replacement=True, num_samples=10**9)
    return iter(
        torch.utils.data.DataLoader(dataset, BATCH, sampler=endless, num_workers=os.cpu_count())
    )


class Contender:
    def __init__(self, spec: list[str]) -> None:
        self.batches = {"pytorch": pytorch, "webdataset": webdataset}.get(spec[0], ours)(spec[1])

    def speed(self, batches: int) -> float:
        """Images per second, once what was prefetched in the idle time is used up."""
        self._take(2 * os.cpu_count() + 2)
        start = time.perf_counter()
        self._take(batches)
        seconds = time.perf_counter() - start
        time.sleep(6 * seconds / batches)  # prefetching must not run into the next one's turn
        return batches * BATCH / seconds

    def _take(self, count: int) -> None:
        for _ in itertools.islice(self.batches, count):
            pass


if __name__ == "__main__":
    workers.serve(Contender)
