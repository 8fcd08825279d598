"""MNIST (LeCun, Cortes and Burges) and Fashion-MNIST (Zalando SE), from their IDX files."""

import dataclasses
import functools
import gzip
import math
import struct
import zlib
from pathlib import Path

import numpy as np

from vit_jax.data.download import Remote, data_dir, fetch
from vit_jax.data.source import ArraySource, Dataset, sliced
from vit_jax.system.errors import UserError

_MAX_BYTES = 2**30
_PREFIXES = {"train": "train", "test": "t10k"}


@dataclasses.dataclass(frozen=True)
class Mnist:
    folder: str | Path  # inside the data folder, unless it is absolute
    class_names: tuple[str, ...]
    remotes: tuple[Remote, ...] = ()

    def open(self) -> Dataset:
        folder = data_dir() / self.folder
        for remote in self.remotes:
            if not (folder / remote.name.removesuffix(".gz")).exists():
                fetch(remote, folder)
        readers = {
            split: functools.partial(self._read, folder, prefix)
            for split, prefix in _PREFIXES.items()
        }
        return Dataset(self.class_names, (28, 28, 1), tuple(readers), sliced(readers))

    def _read(self, folder: Path, prefix: str) -> ArraySource:
        images = _read_idx(folder / f"{prefix}-images-idx3-ubyte")
        labels = _read_idx(folder / f"{prefix}-labels-idx1-ubyte")
        if images.shape != (*labels.shape, 28, 28) or (labels >= len(self.class_names)).any():
            raise UserError(
                f"The images and labels in {folder} do not belong together. "
                "Delete the folder to download a new copy."
            )
        return ArraySource(images[..., None], labels.astype(np.int32))


def _read_idx(path: Path) -> np.ndarray:
    if not path.exists():
        path = path.with_name(f"{path.name}.gz")
    try:
        with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
            magic, rank = struct.unpack(">3sB", file.read(4))
            shape = struct.unpack(f">{rank}I", file.read(4 * rank))
            if magic != b"\0\0\x08" or math.prod(shape) > _MAX_BYTES:
                raise ValueError("it is not an IDX file of at most 1 GiB")
            return np.frombuffer(file.read(math.prod(shape) + 1), np.uint8).reshape(shape)
    except (gzip.BadGzipFile, EOFError, ValueError, struct.error, zlib.error) as error:
        raise UserError(f"{path} is damaged: {error}. Delete it to download a new copy.") from None


def _remotes(base: str, *files: tuple[int, str]) -> tuple[Remote, ...]:
    parts = ("images-idx3", "labels-idx1")
    names = [f"{prefix}-{part}-ubyte.gz" for prefix in _PREFIXES.values() for part in parts]
    return tuple(Remote(base + name, *file) for name, file in zip(names, files, strict=True))


MNIST = Mnist(
    "mnist",
    tuple("0123456789"),
    _remotes(
        "https://storage.googleapis.com/cvdf-datasets/mnist/",
        (9912422, "440fcabf73cc546fa21475e81ea370265605f56be210a4024d2ca8f203523609"),
        (28881, "3552534a0a558bbed6aed32b30c495cca23d567ec52cac8be1a0730e8010255c"),
        (1648877, "8d422c7b0a1c1c79245a5bcf07fe86e33eeafee792b84584aec276f5a2dbc4e6"),
        (4542, "f7ae60f92e00ec6debd23a6088c31dbd2371eca3ffa0defaefb259924204aec6"),
    ),
)

FASHION_MNIST = Mnist(
    "fashion_mnist",
    (
        *("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat"),
        *("Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"),
    ),
    _remotes(
        "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/",
        (26421880, "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84"),
        (29515, "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845"),
        (4422102, "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073"),
        (5148, "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5"),
    ),
)

FASHION_MNIST_SAMPLE = Mnist(
    Path(__file__).resolve().with_name("fashion_mnist_sample"), FASHION_MNIST.class_names
)
