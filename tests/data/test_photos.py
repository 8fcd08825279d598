"""Class folders, tables, and `check-data`."""

import itertools
import shutil
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from tests.helpers import write_photo
from vit_jax import UserError
from vit_jax.config.schema import Config
from vit_jax.data import catalog
from vit_jax.data.loader import ImageLoader, Order
from vit_jax.data.own import inspection
from vit_jax.data.own.listing import Entry
from vit_jax.data.own.photos import Collection, Photo, PhotoSource
from vit_jax.data.own.table import list_table
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.system import parallel

SEEDS = itertools.count()


def _fill(root, counts):
    for folder, count in counts.items():
        for _ in range(count):
            seed = next(SEEDS)
            write_photo(root / folder / f"{seed}.png", seed)


def _splits(root):
    """split -> {path: class name}"""
    dataset = catalog.open_dataset(str(root))
    splits = vars(catalog.divide(dataset, Config()))
    read = {name: source.read(np.arange(len(source))) for name, source in splits.items()}
    return {
        name: {p: dataset.class_names[n] for p, n in zip(*pair, strict=True)}
        for name, pair in read.items()
    }


def test_every_format_is_read_and_litter_is_not(tmp_path):
    names = ["a.JPG", "b.jpeg", "c.png", "d.webp", "e.bmp", "f.tif", "deep/er/g.gif"]
    for seed, name in enumerate(names):
        write_photo(tmp_path / "cats" / name, seed)
    write_photo(tmp_path / "cats" / "png.jpg", 9, kind="PNG")
    for litter in (
        "cats/._a.jpg",
        "__MACOSX/cats/a.jpg",
        ".ipynb_checkpoints/a.jpg",
        "cats/.ipynb_checkpoints/a.jpg",
    ):
        write_photo(tmp_path / litter, 0)
    for litter in (".DS_Store", "cats/Thumbs.db", "README.md", "cats/README.txt"):
        (tmp_path / litter).write_text("text")
    (tmp_path / "cats" / "circle").symlink_to(tmp_path / "cats")
    collection = Collection.scan(tmp_path)
    assert (len(collection.photos), collection.problems) == (8, [])
    assert collection.dataset().class_names == ("cats",)


@pytest.mark.parametrize("other", ["val", "Valid", "VALIDATION", "Test"])
def test_split_folders_in_any_case_are_scored_by_name(other, tmp_path):
    _fill(tmp_path, {"Train/a": 3, "Train/b": 3, "Train/c": 3, f"{other}/a": 1, f"{other}/c": 2})
    splits = _splits(tmp_path)
    assert sorted(splits["test"].values()) == ["a", "c", "c"]
    assert (len(splits["train"]), len(splits["val"])) == (6, 3)


def test_train_can_be_a_class(tmp_path):
    _fill(tmp_path, {"bus": 1, "train": 1})
    assert catalog.open_dataset(str(tmp_path)).class_names == ("bus", "train")


@pytest.mark.parametrize(
    ("counts", "message"),
    [
        ({"train/a": 2, "test/zebra": 1}, "training lacks: zebra"),
        ({"train/a": 2, "extra/b": 1}, r"beside others \(extra\)"),
        ({".": 2}, "no class folders"),
        ({"a": 1, "b": 1}, "too few examples"),
    ],
)
def test_layouts_that_cannot_work(counts, message, tmp_path):
    _fill(tmp_path, counts)
    with pytest.raises(UserError, match=message):
        _splits(tmp_path)


def test_a_held_out_split_is_stratified_and_stays_when_files_come(tmp_path):
    for seed in range(330):
        write_photo(tmp_path / "ab"[seed % 3 == 0] / f"{seed}.bmp", seed)
    for seed in range(3):
        write_photo(tmp_path / "rare" / f"{seed}.bmp", 999 + seed)
    before = _splits(tmp_path)
    for split in ("val", "test"):
        labels = list(before[split].values())
        assert 10 <= labels.count("a") <= 33 and 5 <= labels.count("b") <= 17
        assert labels.count("rare") == 1
    for seed in range(400, 460):
        write_photo(tmp_path / "ab"[seed % 2] / f"0{seed}.bmp", seed)
    after = _splits(tmp_path)
    moved = [
        name for split in before for path, name in before[split].items() if path not in after[split]
    ]
    assert len(moved) <= 2  # only where a class's lots needed correcting


@pytest.mark.parametrize("seed", range(5))
def test_in_a_large_class_no_file_ever_moves(seed):
    digests = [f"{n:016x}" for n in np.random.default_rng(seed).integers(2**62, size=900)]
    photos = [
        Photo(Entry(digest, "a", None), inspection.Finding("", digest=digest)) for digest in digests
    ]
    (kept, held), (more_kept, more_held) = (
        PhotoSource(p, {"a": 0}).hold_out(0.1, "test") for p in (photos[:600], photos)
    )
    assert set(kept.photos) < set(more_kept.photos) and set(held.photos) < set(more_held.photos)


def test_class_names_keep_their_spelling_in_a_natural_order(tmp_path):
    decomposed = unicodedata.normalize("NFD", "café au lait")
    _fill(tmp_path, {f"train/{name}": 1 for name in ("10", "2", "1", "猫", decomposed)})
    _fill(tmp_path, {"test/café au lait": 1})
    assert catalog.open_dataset(str(tmp_path)).class_names == ("1", "2", "10", "café au lait", "猫")


def test_check_data_names_faults_duplicates_and_imbalance(tmp_path, cli):
    _fill(tmp_path, {"train/many": 10, "train/few": 2, "test/few": 1})
    whole = write_photo(tmp_path / "train/many/whole.jpg", 7001, size=(300, 300))
    (tmp_path / "train/many/half.jpg").write_bytes(whole.read_bytes()[:3000])
    (tmp_path / "train/many/empty.png").touch()
    shutil.copy(whole, tmp_path / "test/few/copy.jpg")
    Image.open(whole).resize((150, 150)).save(tmp_path / "test/few/smaller.png")

    status, out, _ = cli("check-data", tmp_path)
    assert status == 0
    assert ["few", "1", "1", "3"] in [line.split() for line in out.splitlines()]
    assert (
        "left out: 2" in out and "half.jpg: image file is truncated" in out and "empty.png" in out
    )
    for twin in ("copy.jpg", "smaller.png"):
        assert f"{whole} = {tmp_path / 'test/few' / twin}" in out
    assert "many has 11 images and few has 2" in out
    used = [Path(path).name for split in _splits(tmp_path).values() for path in split]
    assert len(used) == 16 and "half.jpg" not in used


def test_files_are_opened_again_only_when_they_change(tmp_path, monkeypatch):
    paths = [write_photo(tmp_path / "a" / f"{seed}.png", seed) for seed in range(3)]
    Collection.scan(tmp_path)
    opened, decode = [], inspection.decode
    monkeypatch.setattr(
        inspection, "decode", lambda path, **k: opened.append(path) or decode(path, **k)
    )
    paths[1].write_bytes(b"spoilt")
    assert len(Collection.scan(tmp_path).problems) == 1
    assert opened == [str(paths[1])]


CLEAN = "path,label\nimg/a.png,cat\nimg/é b.png,chien âgé\n"


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.encode(),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("cp1252"),
        CLEAN.replace(",", "\t").encode("utf-16"),
        unicodedata.normalize("NFD", CLEAN).encode(),
        *(
            text.encode()
            for text in (
                CLEAN.replace(",", ";").replace("\n", "\r\n"),
                CLEAN.replace("path,label", " File Name , CLASS "),
                CLEAN.replace("\n", "\n\n,\n"),
                "My photos, 2024\n\n" + CLEAN,
                "sep=;\n" + CLEAN.replace(",", ";"),
                CLEAN.replace("/", "\\"),
                CLEAN.replace("path,label\n", ""),
                'id,Label,image\n1,cat,img/a.png\n2,"chien âgé",./img/é b.png\n3,cat,img/a.png',
            )
        ),
    ],
)
def test_tables_as_people_save_them(content, tmp_path):
    paths = [write_photo(tmp_path / "img" / name, len(name)) for name in ("a.png", "é b.png")]
    (tmp_path / "labels.csv").write_bytes(content)
    found = {
        entry.path: entry.label for entry, _ in Collection.scan(tmp_path / "labels.csv").photos
    }
    assert found == {str(paths[0]): "cat", str(paths[1]): "chien âgé"}


def test_a_table_with_splits_and_a_missing_file(tmp_path):
    for seed in range(3):
        write_photo(tmp_path / f"{seed}.png", seed)
    table = tmp_path / "labels.csv"
    table.write_text("path,label,split\n0.png,a,train\n1.png,a,Valid\n2.png,a,test\n3.png,a,test\n")
    assert [list(split) for split in _splits(table).values()] == [
        [f"{tmp_path}/{n}.png"] for n in range(3)
    ]
    assert "3.png: No such file" in Collection.scan(table).problems[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\na.png,\n", "line 2: the label is empty"),
        ("path,label\na.png,x\na.png,y\n", "line 3: .* two labels"),
        ("path,label,split\na.png,x,dev\n", "line 2: the split 'dev'"),
        ("file,x,y\na.png,1,2\n", "which column holds the labels"),
        ("id,label\n1,x\n", "names no image files"),
    ],
)
def test_tables_that_cannot_be_understood(text, message, tmp_path):
    (tmp_path / "labels.csv").write_text(text)
    with pytest.raises(UserError, match=message):
        Collection.scan(tmp_path / "labels.csv")


def test_memory_does_not_hold_the_images(tmp_path):
    original = write_photo(tmp_path / "original.jpg", 0, size=(128, 128))

    def peak(files):
        (folder := tmp_path / str(files) / "a").mkdir(parents=True)
        for n in range(files):
            (folder / f"{n}.jpg").hardlink_to(original)
        tracemalloc.start()
        source = catalog.open_dataset(str(folder.parent)).split("train")
        loader = ImageLoader(
            source, Preprocessing(128, 128, (0.5,) * 3, (0.5,) * 3), parallel.make_mesh()
        )
        for _ in itertools.islice(loader.shuffled(Order(files, 8, 0), 0), files // 8):
            pass
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    few, many = peak(80), peak(800)
    assert (many - few) / 720 < 128 * 128 * 3 / 10


def test_a_split_column_is_not_taken_for_the_labels(tmp_path):
    (tmp_path / "labels.csv").write_text("path,split\na.jpg,train\nb.jpg,test\n")
    with pytest.raises(UserError, match="which column holds the labels"):
        list_table(tmp_path / "labels.csv")
