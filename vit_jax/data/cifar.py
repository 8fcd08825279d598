"""CIFAR-10 and CIFAR-100 (Krizhevsky, Nair and Hinton), from their binary archives."""

import dataclasses
import functools
import tarfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from vit_jax.data.download import Remote, data_dir, fetch
from vit_jax.data.source import ArraySource, Dataset, sliced
from vit_jax.system.errors import UserError

_PIXELS = 3 * 32 * 32


@dataclasses.dataclass(frozen=True)
class Cifar:
    archive: Remote
    folder: str  # what the archive unpacks to
    splits: dict[str, dict[str, int]]  # split -> file -> records
    label_bytes: int  # the last one is the class
    names: tuple[str, ...] | str  # the classes, or the file that lists them

    def open(self) -> Dataset:
        location = data_dir() / self.folder
        if not location.is_dir():
            location = fetch(self.archive, data_dir())
        names = self.names
        if isinstance(names, str):
            names = tuple(dict(self._files(location, [names]))[names].decode().split())
        readers = {
            split: functools.partial(self._read, location, counts, len(names))
            for split, counts in self.splits.items()
        }
        return Dataset(names, (32, 32, 3), tuple(readers), sliced(readers))

    def _read(self, location: Path, counts: dict[str, int], classes: int) -> ArraySource:
        starts = dict(zip(counts, np.cumsum([0, *counts.values()]), strict=False))
        images = np.empty((sum(counts.values()), 32, 32, 3), np.uint8)
        labels = np.empty(len(images), np.int32)
        for name, content in self._files(location, list(counts)):
            expected = counts[name] * (self.label_bytes + _PIXELS)
            if len(content) != expected:
                raise _damaged(location, f"{name} has {len(content):,} bytes, not {expected:,}")
            records = np.frombuffer(content, np.uint8).reshape(counts[name], -1)
            rows = slice(starts[name], starts[name] + counts[name])
            labels[rows] = records[:, self.label_bytes - 1]
            images[rows] = records[:, -_PIXELS:].reshape(-1, 3, 32, 32).transpose(0, 2, 3, 1)
        if labels.max() >= classes:
            raise _damaged(location, f"it holds the label {labels.max()}")
        return ArraySource(images, labels)

    def _files(self, location: Path, names: Sequence[str]) -> Iterator[tuple[str, bytes]]:
        """Reads files from the folder, or straight from the archive without unpacking it."""
        try:
            if location.is_dir():
                yield from ((name, (location / name).read_bytes()) for name in names)
                return
            wanted = {f"{self.folder}/{name}": name for name in names}
            with tarfile.open(location, "r|gz") as archive:
                for member in archive:
                    name = wanted.get(member.name.removeprefix("./"))
                    if name and member.size < 2**28 and (file := archive.extractfile(member)):
                        yield wanted.pop(f"{self.folder}/{name}"), file.read()
                    if not wanted:
                        return
            raise _damaged(location, f"it lacks {', '.join(wanted)}")
        except (FileNotFoundError, EOFError, tarfile.TarError, zlib.error) as error:
            raise _damaged(location, str(error)) from None


def _damaged(location: Path, problem: str) -> UserError:
    return UserError(f"{location} is damaged: {problem}. Delete it to download a new copy.")


CIFAR10 = Cifar(
    Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz",
        170052171,
        "c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd",
    ),
    "cifar-10-batches-bin",
    {
        "train": {f"data_batch_{number}.bin": 10_000 for number in range(1, 6)},
        "test": {"test_batch.bin": 10_000},
    },
    label_bytes=1,
    names=(
        "airplane",
        "automobile",
        "bird",
        "cat",
        "deer",
        "dog",
        "frog",
        "horse",
        "ship",
        "truck",
    ),
)

CIFAR100 = Cifar(
    Remote(
        "https://www.cs.toronto.edu/~kriz/cifar-100-binary.tar.gz",
        168513733,
        "58a81ae192c23a4be8b1804d68e518ed807d710a4eb253b1f2a199162a40d8ec",
    ),
    "cifar-100-binary",
    {"train": {"train.bin": 50_000}, "test": {"test.bin": 10_000}},
    label_bytes=2,
    names="fine_label_names.txt",
)
