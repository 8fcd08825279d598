"""Layouts and tables are generated from a known listing, which must come back."""

import csv
import io
import json
import tempfile
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from tests.data.helpers import as_text, lay_out, listing_of
from vit_jax import UserError

CLASSES = ["cat", "Hot dog", "café", "猫", "0", "1", "10", "a,b", "test_tube", "bus", "x.y"]
SPLIT_NAMES = {
    "train": ["train", "Training", "train_set", "TrainData", "train2017"],
    "validation": ["val", "valid", "Validation", "val_images", "dev"],
    "test": ["test", "TEST", "testing", "test-set"],
}
WRAPPERS = st.lists(st.sampled_from(["archive", "data", "My photos", "v2"]), max_size=2)


@st.composite
def listings(draw):
    """Rows of (stem, label, split), and how each split is spelt."""
    classes = draw(st.lists(st.sampled_from(CLASSES), min_size=2, max_size=4, unique=True))
    splits = draw(st.sampled_from([[None], ["train", "test"], [*SPLIT_NAMES]]))
    stem = draw(st.sampled_from(["{}", "{:04}", "IMG_{}", "photo {} é", "a.{}"]))
    pairs = [(label, splits[0]) for label in 2 * classes]
    for split in splits[1:]:
        labels = draw(st.lists(st.sampled_from(classes), min_size=1, max_size=3))
        pairs += [(label, split) for label in labels]
    rows = [(stem.format(n), *pair) for n, pair in enumerate(draw(st.permutations(pairs)))]
    return rows, {split: draw(st.sampled_from(names)) for split, names in SPLIT_NAMES.items()}


def _encoded(draw, headings, rows):
    """A file's suffix and content, in one of the ways in which a table is saved."""
    order = draw(st.permutations(range(len(headings))))
    headings, *rows = ([row[n] for n in order] for row in [headings, *rows])
    delimiter = draw(st.sampled_from([",", ";", "\t", "|", " ", None]))
    if delimiter is None:
        lines = [json.dumps(dict(zip(headings, row, strict=True))) for row in rows]
        return ".jsonl", "\n".join(lines).encode()
    writer = csv.writer(
        text := io.StringIO(),
        delimiter=delimiter,
        lineterminator=draw(st.sampled_from(["\n", "\r\n", "\r"])),
        quoting=draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])),
    )
    writer.writerows([*draw(st.sampled_from([[], [["Photos"], []]])), headings, *rows])
    return ".csv", text.getvalue().encode(draw(st.sampled_from(["utf-8", "utf-8-sig", "utf-16"])))


def _read_back(images, tables, inside=""):
    with tempfile.TemporaryDirectory() as name:
        lay_out(root := Path(name, "root"), images, tables)
        listing = listing_of(root / inside)
        assert not listing.left_out
        return as_text(listing, root)


def _text(label, split):
    return f"{label} {split}" if split else label


@settings(max_examples=100)
@given(listings(), WRAPPERS, st.booleans(), st.sampled_from(["", "images"]))
def test_folders(listing, wrappers, is_doubled, inner):
    rows, spelling = listing
    expected = {}
    for stem, label, split in rows:
        splits = [spelling[split]] * (1 + is_doubled) if split else []
        expected[str(Path(*wrappers, *splits, label, inner, f"{stem}.jpg"))] = _text(label, split)
    assert _read_back(expected, {}) == expected


@settings(max_examples=150)
@given(listings(), WRAPPERS, st.data())
def test_one_table(listing, wrappers, data):
    rows, spelling = listing
    form = data.draw(
        st.sampled_from(["img/{}.png", "img\\{}.png", "{}.png", "{}", "/x/img/{}.png"])
    )
    classes = sorted({label for _, label, _ in rows}) if data.draw(st.booleans()) else []
    headings = [data.draw(st.sampled_from(["path", "File Name", "image_id", "id"]))]
    headings += classes or [data.draw(st.sampled_from(["label", "Class", "species"]))]
    headings += [data.draw(st.sampled_from(["split", "Set", "usage"]))] if rows[0][2] else []
    cells = [
        [form.format(stem), *([int(c == label) for c in classes] or [label]), spelling.get(split)]
        for stem, label, split in rows
    ]
    suffix, content = _encoded(data.draw, headings, cells)
    table = str(Path(*wrappers, f"labels{suffix}"))
    expected = {str(Path(*wrappers, "img", f"{stem}.png")): _text(*rest) for stem, *rest in rows}
    assert (
        _read_back(expected, {table: content}, data.draw(st.sampled_from(["", table]))) == expected
    )


@settings(max_examples=100)
@given(listings().filter(lambda listing: listing[0][0][2]), WRAPPERS, st.booleans(), st.data())
def test_a_table_for_each_split(listing, wrappers, is_inside, data):
    rows, spelling = listing
    expected, tables = {}, {}
    for split in sorted({row[2] for row in rows}):
        folder, labels = Path(*wrappers, spelling[split]), [r[1] for r in rows if r[2] == split]
        cells = [[f"{n}.jpg", label] for n, label in enumerate(labels)]  # the names repeat
        expected |= {str(folder / name): _text(label, split) for name, label in cells}
        suffix, content = _encoded(data.draw, ["file_name", "label"], cells)
        tables[f"{folder}/metadata{suffix}" if is_inside else f"{folder}{suffix}"] = content
    assert _read_back(expected, tables) == expected


@settings(max_examples=200)
@given(
    st.lists(
        st.sampled_from(["1.png", "2", "label", "path", "split", "train", *',;\t\n\r "#0{}[]\0']),
        max_size=14,
    )
)
def test_any_text_is_read_or_refused(pieces):
    with tempfile.TemporaryDirectory() as name:
        lay_out(root := Path(name), ["1.png", "2.png"], {"a.csv": "".join(pieces)})
        for path in (root, root / "a.csv"):
            try:
                assert set(as_text(listing_of(path), root)) <= {"1.png", "2.png"}
            except UserError as error:
                assert name in str(error)
