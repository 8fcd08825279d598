"""Masks as they are published all give the same class numbers."""

import json
import runpy

import numpy as np
import pytest
from PIL import Image

from tests.dense.scenes import parts, save, scene
from tests.helpers import ROOT
from vit_jax.config.loading import freeze
from vit_jax.data import catalog
from vit_jax.data.discovery import masks
from vit_jax.data.discovery.reading import read_path
from vit_jax.data.splits import divide
from vit_jax.system.errors import UserError

PALETTE = np.array([(0, 0, 0), (128, 0, 0), (0, 128, 0)], np.uint8)
NAMES = ("ground", "red", "blue")


def listed(path, task="segmentation", **flags):
    return read_path(path, freeze({}, {"task": task, **flags}))


def with_palette(mask):
    image = Image.fromarray(mask)
    image.putpalette(PALETTE.tobytes())
    return image


def lay_out(root, photo="images/{}.jpg", mask="masks/{}.png", encode=lambda mask: mask):
    for n in range(3):
        save(scene(n)[0], root / photo.format(n))
        save(encode(scene(n)[1]), root / mask.format(n))
    return root


def assert_masks(listing, expected=lambda mask: mask):
    assert len(listing.entries) == 3 and not listing.left_out
    for n, entry in enumerate(listing.entries):
        np.testing.assert_array_equal(entry.mask.read(), expected(scene(n)[1]))


@pytest.mark.parametrize(
    ("photo", "mask"),
    [
        ("images/{}.jpg", "masks/{}.png"),
        ("Images/{}.JPG", "Labels/{}.PNG"),
        ("train/{}.jpg", "trainannot/{}.png"),
        ("images/training/{}.jpg", "annotations/training/{}.png"),
        ("train/img/{}.jpg", "train/gt/{}.bmp"),
        ("JPEGImages/{}.jpg", "SegmentationClass/{}.png"),
        ("{}.jpg", "{}_mask.png"),
        ("{}.jpg", "masks/{}.jpg.png"),
        ("{}_sat.jpg", "{}-Mask.tif"),
        ("case{}/image.png", "case{}/mask.png"),
        ("seg_data/images/img_{}.jpg", "seg_data/masks/mask_{}.png"),
        ("leftImg8bit/train/a/{}_leftImg8bit.png", "gtFine/train/a/{}_gtFine_labelIds.png"),
    ],
)
def test_a_mask_is_found_where_datasets_put_it(tmp_path, photo, mask):
    assert_masks(listed(lay_out(tmp_path, photo, mask)))


@pytest.mark.parametrize(
    ("encode", "name", "text"),
    [
        (np.array, "classes.txt", "ground\r\nred\r\n\r\nblue\r\n"),
        (np.array, "Classes.TXT", "\ufeffMy classes\nname\nground\nred\nblue"),
        (np.array, "_classes.csv", "Pixel Value, Class\n0, ground\n1, red\n2, blue\n,\n"),
        (np.array, "classes.csv", "name;id\nblue;2\nground;0\nred;1.0\n"),
        (np.array, "class_dict.csv", "name,r,g,b\nground,0,0,0\nred,128,0,0\nblue,0,128,0"),
        (lambda x: x.astype(np.uint16), "labels.txt", "0 ground\n1 red\n2 blue"),
        (lambda x: np.dstack([x] * 3), "classes.txt", "ground\nred\nblue"),
        (with_palette, "classes.txt", "ground\nred\nblue"),
        (
            with_palette,
            "labelmap.txt",
            "# label:color\nground:0,0,0::\nred:128,0,0::\nblue:0,128,0::",
        ),
        (
            PALETTE.__getitem__,
            "class_dict.csv",
            "name,r,g,b\nground,0,0,0\nred,128,0,0\nblue,0,128,0",
        ),
        (
            PALETTE.__getitem__,
            "classes.csv",
            "B;G;R;Note;Name\n0;0;0;a;ground\n0;0;128;;red\n0;128;0;;blue",
        ),
        (PALETTE.__getitem__, "label_colors.txt", "0 0 0\tground\n128 0 0\tred\n0 128 0\tblue\n"),
        (PALETTE.__getitem__, "classes.csv", 'ground,#000000\n"red",#800000\nblue,#008000'),
    ],
)
def test_numbers_palettes_and_colours_give_the_same_classes(tmp_path, encode, name, text):
    (lay_out(tmp_path, encode=encode) / name).write_text(text)
    listing = listed(tmp_path)
    assert listing.value_names == NAMES
    assert_masks(listing)


@pytest.mark.parametrize(
    ("values", "classes", "names"),
    [
        ((0, 255, 0), (0, 1, 0), ("background", "object")),
        ((0, 1, 255), (0, 1, 255), ("0", "1")),
        ((1, 2, 3), (1, 2, 3), ("0", "1", "2", "3")),
        ((0, 128, 255), (0, 1, 2), ("0", "128", "255")),
        (PALETTE, (0, 2, 1), ("#000000", "#008000", "#800000")),
    ],
)
def test_without_a_table_the_values_say_what_they_are(tmp_path, values, classes, names):
    listing = listed(lay_out(tmp_path, encode=np.array(values, np.uint8).__getitem__))
    assert listing.value_names == names
    assert_masks(listing, np.array(classes).__getitem__)


def test_a_mask_of_0_and_255_may_be_a_jpeg(tmp_path):
    lay_out(tmp_path, mask="masks/{}.jpg", encode=lambda mask: np.uint8(255) * (mask > 0))
    assert_masks(listed(tmp_path), lambda mask: mask > 0)


def test_values_that_the_table_lacks_are_refused(tmp_path):
    (lay_out(tmp_path) / "classes.txt").write_text("ground\nred\n")
    with pytest.raises(UserError, match=r"classes.txt does not list: 2\."):
        listed(tmp_path)
    (tmp_path / "classes.txt").write_text("name,r,g,b\nground,0,0,0\nred,NA,0,0\nblue,0,128,0")
    with pytest.raises(UserError, match="numbers of 'red' and 'ground' cannot be read alike"):
        listed(tmp_path)


@pytest.mark.parametrize("orientation", [3, 6])
def test_a_mask_follows_its_photos_turn(tmp_path, orientation):
    (photo, mask), exif = scene(0), Image.Exif()
    exif[0x0112], upright = orientation, np.rot90(mask, {3: 2, 6: -1}[orientation])
    for name, stored in {"as stored": mask, "drawn upright": upright}.items():
        save(photo, tmp_path / f"{name}.jpg", exif=exif)
        save(np.ascontiguousarray(stored), tmp_path / "masks" / f"{name}.png")
    as_stored, drawn_upright = listed(tmp_path).entries
    np.testing.assert_array_equal(as_stored.mask.read(), upright)
    if orientation == 6:  # only then does its shape tell
        np.testing.assert_array_equal(drawn_upright.mask.read(), upright)


def test_a_mask_that_is_missing_or_of_another_shape_is_named(tmp_path, cli):
    for n in range(3, 12):
        save(scene(n)[0], tmp_path / "images" / f"{n}.jpg")
        save(scene(n)[1], tmp_path / "masks" / f"{n}.png")
    (lay_out(tmp_path) / "masks" / "0.png").unlink()
    save(scene(1)[1][:20], tmp_path / "masks" / "1.png")
    status, out, _ = cli("check-data", tmp_path, "--config.task=segmentation")
    assert status == 0 and "Found 10 images with 3 classes" in out
    assert "its mask is missing" in out and "images/0.jpg" in out
    assert "masks/1.png is 48x20, and the photo 48x32" in out


@pytest.mark.parametrize(
    "text",
    [
        "path,mask\n{rows}",
        "Our masks\n\nFile;Mask\n{swapped}",
        "{rows}",
    ],
)
def test_a_table_may_name_the_masks(tmp_path, text):
    lay_out(tmp_path, "a/{}.jpg", "b/other{}.png")
    rows = "\n".join(f"a/{n}.jpg,b/other{n}.png" for n in range(3))
    (tmp_path / "pairs.csv").write_text(text.format(rows=rows, swapped=rows.replace(",", ";")))
    assert_masks(listed(tmp_path / "pairs.csv"))


def test_coco_polygons_and_run_lengths_become_masks(tmp_path):
    save(scene(0, (16, 20))[0], tmp_path / "train" / "a.jpg")
    outlines = {7: {"size": [16, 20], "counts": [3 * 16 + 4, 2, 20 * 16 - 54]}}
    outlines[2] = [[2, 1, 10, 1, 10, 9, 2, 9]]
    content = {
        "images": [{"id": 1, "file_name": "a.jpg", "height": 16, "width": 20}],
        "categories": [{"id": n, "name": x} for n, x in {0: "all", 2: "car", 7: "lamp"}.items()],
        "annotations": [
            {"image_id": 1, "category_id": n, "segmentation": x} for n, x in outlines.items()
        ],
    }
    (path := tmp_path / "train" / "_annotations.coco.json").write_text(json.dumps(content))
    expected = np.zeros((16, 20))
    expected[1:9, 2:10], expected[4:6, 3] = 1, 2
    for listing in (listed(tmp_path), listed(path)):
        assert listing.value_names == ("background", "car", "lamp")
        np.testing.assert_array_equal(listing.entries[0].mask.read(), expected)
    path.write_text(json.dumps(content | {"annotations": [{"bbox": [1, 1, 2, 2]}]}))
    with pytest.raises(UserError, match="has boxes but no outlines"):
        listed(tmp_path)


def test_the_mvtec_layout_gives_good_photos_and_defects_with_masks(tmp_path):
    listing = listed(parts(tmp_path), "anomaly")
    assert listing.value_names == ("good", "crack", "torn_label")
    for entry in listing.entries:
        mask = entry.path.replace("/test/", "/ground_truth/").replace(".png", "_mask.png")
        assert (entry.mask and entry.mask.path) == (None if entry.label == "good" else mask)


def test_defects_in_class_folders_are_never_trained_on(tmp_path):
    folder = parts(tmp_path) / "test"
    (folder / "good").rename(folder / "fine")
    with pytest.raises(UserError, match=r"Which photos .* are the good ones"):
        listed(folder, "anomaly")
    config = freeze({}, {"task": "anomaly", "anomaly.good": "Fine", "val_fraction": "0"})
    splits = divide(catalog.open_dataset(str(folder), config), config)
    assert {entry.label for entry in splits.train.entries} == {"good"}
    assert sum(entry.label != "good" for entry in splits.test.entries) == 6
    assert {x.label for x in listed(folder / "fine", "anomaly").entries} == {"good"}


def test_the_tutorials_datasets_are_read(tmp_path):
    runpy.run_path(str(ROOT / "examples" / "draw_datasets.py"))["main"](tmp_path, 12)
    assert listed(tmp_path / "wardrobe").value_names[:2] == ("background", "top")
    assert sum(bool(entry.mask) for entry in listed(tmp_path / "cloth", "anomaly").entries) == 2


def test_a_lone_class_folder_is_not_taken_for_good(tmp_path):
    save(scene(0)[0], tmp_path / "crack" / "0.png")
    with pytest.raises(UserError, match="are the good ones"):
        listed(tmp_path, "anomaly")


def test_only_a_changed_mask_is_read_again(tmp_path, monkeypatch):
    before, read, read_values = listed(lay_out(tmp_path)), [], masks.read_values
    save(np.zeros((32, 48), np.uint8), tmp_path / "masks" / "1.png")
    monkeypatch.setattr(masks, "read_values", lambda *x: read.append(x[0]) or read_values(*x))
    after = listed(tmp_path)
    assert read == [str(tmp_path / "masks" / "1.png")]
    counts = [[entry.mask.counts for entry in x.entries] for x in (before, after)]
    assert counts[1] == [counts[0][0], (32 * 48, 0, 0), counts[0][2]]
