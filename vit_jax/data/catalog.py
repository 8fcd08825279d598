"""Finds a dataset by name, and divides it into training, validation and test examples."""

from pathlib import Path

import numpy as np

from vit_jax.config.schema import Config
from vit_jax.data import cifar, mnist
from vit_jax.data.own.photos import PhotoSource, open_photos
from vit_jax.data.source import Dataset, Source, Splits, Subset, checksum
from vit_jax.data.tfds import open_tfds
from vit_jax.system.errors import UserError, suggestion

_TEST_FRACTION = 0.1  # of a dataset that has no test split
BUILT_IN: dict[str, cifar.Cifar | mnist.Mnist] = {
    "cifar10": cifar.CIFAR10,
    "cifar100": cifar.CIFAR100,
    "mnist": mnist.MNIST,
    "fashion_mnist": mnist.FASHION_MNIST,
    "fashion_mnist_sample": mnist.FASHION_MNIST_SAMPLE,
}


def open_dataset(name: str) -> Dataset:
    if name.startswith("tfds:"):
        return open_tfds(name.removeprefix("tfds:"))
    if name in BUILT_IN:
        return BUILT_IN[name].open()
    if not name:
        raise UserError("config.dataset is not set. Give your photos: --config.dataset=FOLDER.")
    if not Path(name).expanduser().exists():
        advice = suggestion(name, [*BUILT_IN, "tfds:NAME", "a folder of photos", "a CSV file"])
        raise UserError(f"config.dataset: there is no dataset or path {name!r}. {advice}")
    return open_photos(Path(name).expanduser().resolve())


def located(name: str) -> str:
    """A name that means the same dataset from any folder."""
    prefix = "tfds:" if name.startswith("tfds:") else ""
    path = Path(name.removeprefix(prefix)).expanduser()
    is_path = (path / "dataset_info.json").exists() if prefix else name and path.exists()
    return f"{prefix}{path.resolve()}" if is_path and name not in BUILT_IN else name


def divide(dataset: Dataset, config: Config) -> Splits:
    """Uses the splits that the config names, else the dataset's own, else held-out examples."""
    test_name = config.test_split or _first_of(dataset, "test", "validation")
    val_name = config.val_split or _first_of(dataset, "validation")
    if val_name == test_name and not config.val_split:
        val_name = None

    train = _open(dataset, config.train_split, "train_split")
    if test_name:
        test = _open(dataset, test_name, "test_split")
    else:
        train, test = _hold_out(train, _TEST_FRACTION, "test")
    if val_name:
        val = _open(dataset, val_name, "val_split")
    else:
        train, val = _hold_out(train, config.val_fraction, "val")
    if not len(train) or not len(test):
        raise UserError(f"config.dataset: {config.dataset} has too few examples. Add more.")
    return Splits(train, val, test)


def _first_of(dataset: Dataset, *names: str) -> str | None:
    return next((name for name in names if name in dataset.split_names), None)


def _open(dataset: Dataset, spec: str, field: str) -> Source:
    try:
        source = dataset.split(spec)
    except UserError as error:
        raise UserError(f"config.{field}: {error}") from None
    if not len(source):
        raise UserError(f"config.{field}: {spec} holds no examples. Widen the slice.")
    return source


def _hold_out(source: Source, fraction: float, purpose: str) -> tuple[Source, Source]:
    """Splits at random, but not by `config.seed`: every run is scored on the same examples."""
    if isinstance(source, PhotoSource):
        return source.hold_out(fraction, purpose)
    # NumPy promises that RandomState's stream never changes; Generator's may.
    order = np.random.RandomState(int(checksum(purpose.encode()), 16)).permutation(len(source))
    count = round(fraction * len(source))
    return Subset(source, np.sort(order[count:])), Subset(source, np.sort(order[:count]))
