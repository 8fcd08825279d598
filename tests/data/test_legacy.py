"""A run that version 0.1.0 began keeps its classes, its examples and their order."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from vit_jax.config.schema import Config
from vit_jax.data import catalog


def _write(root, folders, count=20, suffix=".bmp"):
    """Uncompressed files of fixed content, so that their digests never change."""
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for n in range(count):
            seed = list(f"{folder}/{n}".encode())
            coarse = np.random.RandomState(seed).randint(0, 256, (4, 4, 3)).astype(np.uint8)
            Image.fromarray(coarse.repeat(4, 0).repeat(4, 1)).save(root / folder / f"{n}{suffix}")


def with_copies(root):
    _write(root, ["cat", "Cat", "dog/young"])
    for n in range(20):
        shutil.copy(root / f"cat/{n}.bmp", root / f"cat/{n} copy.bmp")
        large = np.asarray(Image.open(root / f"Cat/{n}.bmp")).repeat(2, 0).repeat(2, 1)
        Image.fromarray(large).save(root / f"Cat/{n} large.bmp")
    (root / "dog/up").symlink_to("..")
    return root


def with_files_that_it_left_out(root):
    _write(root, ["train/a", "train/b", "Valid/a", "test"])
    _write(root, ["train/c"], suffix=".ppm")
    shutil.copy(root / "train/c/0.ppm", root / "train/a/ppm.png")
    shutil.copy(Path(__file__).parent / "stored" / "turned.heic", root / "train/a")
    image = Image.open(root / "train/a/0.bmp")
    image.save(root / "train/a/profile.png", icc_profile=bytes(2_000_000))
    image.save(root / "train/a/exif.png", exif=b"Exif\0\0not a directory")
    image.resize((160, 120)).save(jpeg := io.BytesIO(), "JPEG", progressive=True)
    (root / "train/b/open.jpg").write_bytes(jpeg.getvalue()[:-2])
    return root


def with_a_wrapper(root):
    _write(root, ["pets/a", "pets/b"])
    return root


def with_other_split_names(root):
    _write(root, ["training_set/a", "training_set/b", "test_set/a"])
    return root


def with_a_table(root):
    _write(root, ["img"], 40)
    labels = ["dog", "Dog", "1", "1.0"]
    rows = [f"img\\{n}.bmp;img/0.bmp;{labels[n % 4]};{n > 30}" for n in range(42)]
    (root / "a.csv").write_text("\n".join(["Pets", "original_name;path;Class;is_valid", *rows]))
    return root / "a.csv"


def summary(dataset, train_split):
    splits = catalog.divide(dataset, Config(train_split=train_split))
    return [" ".join(dataset.class_names), *splits.fingerprints().values()]


# Computed with version 0.1.0.
EXPECTED = {
    (with_copies, "train"): [
        "Cat cat dog",
        "152 examples, 01a6e4f7",
        "14 examples, 5b89d547",
        "14 examples, cb84c7d8",
    ],
    (with_files_that_it_left_out, "train"): [
        "a b",
        "37 examples, f6f9fe19",
        "3 examples, 4007a38b",
        "20 examples, c7765110",
    ],
    (with_a_wrapper, "train"): [
        "pets",
        "31 examples, e32c6c89",
        "3 examples, b6691312",
        "6 examples, 127706b3",
    ],
    (with_other_split_names, "train"): [
        "test_set training_set",
        "47 examples, c94c913d",
        "6 examples, 4653183f",
        "7 examples, 0869a028",
    ],
    (with_a_table, "train"): [
        "1 1.0 Dog dog",
        "29 examples, e1329a36",
        "5 examples, 8d13aa7a",
        "6 examples, 93add0ae",
    ],
    (with_copies, "train[:50%]"): [
        "Cat cat dog",
        "73 examples, 8089ee2b",
        "8 examples, ee15f65a",
        "9 examples, d30f3c12",
    ],
}


@pytest.mark.parametrize(("write", "train_split"), EXPECTED)
def test_the_splits_are_those_of_the_first_release(write, train_split, tmp_path):
    dataset = catalog.open_dataset(str(write(tmp_path)), legacy=True)
    assert summary(dataset, train_split) == EXPECTED[write, train_split]
