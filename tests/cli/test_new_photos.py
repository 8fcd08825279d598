"""A score is about new photos, and no default makes a model worse."""

import csv
import json
import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw

import vit_jax
from tests.helpers import ROOT, tiny_config, write_photo
from vit_jax.config.schema import AugmentConfig
from vit_jax.data import label_preserving
from vit_jax.data.labels import ONE_CLASS
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.source import ArraySource
from vit_jax.storage.run import Run

BACKBONE = ROOT / "tests" / "pretrained" / "stored" / "dinov2-headless"


def _config(dataset, preset="default", **fields):
    config = vit_jax.load_config(f"finetune:{preset}")
    config.update(dataset=str(dataset), pretrained=str(BACKBONE), dtype="float32", report=False)
    config.update(fields)
    return config


def _manifest(workdir):
    with (workdir / "manifest.csv").open(encoding="utf-8-sig") as file:
        return list(csv.DictReader(file))


def _paths(workdir, split):
    return {row["path"] for row in _manifest(workdir) if row["split"] == split}


def _scored(source, table, **arguments):
    scores = vit_jax.evaluate(source, csv=table, **arguments)
    with table.open() as file:
        return scores, {row["path"] for row in csv.DictReader(file)}


@pytest.fixture
def photos(tmp_path):
    for n in range(60):
        colour = (160, 100, 100) if n % 2 else (100, 100, 160)
        write_photo(tmp_path / "photos" / "ab"[n % 2] / f"{n}.png", n, colour, size=(80, 72))
    return tmp_path / "photos"


@pytest.fixture
def run(photos, tmp_path):
    vit_jax.train(_config(photos), tmp_path / "run")
    return tmp_path / "run"


def test_labels_that_only_siblings_give_away_score_as_chance(tmp_path):
    """Each object has a colour of its own and a random label, so nothing can be learnt."""
    random = np.random.default_rng(0)
    for n in range(40):
        colour = random.integers(50, 200, 3)
        for shot in range(5):
            path = tmp_path / "photos" / "ab"[n % 2] / f"part{n}_{shot}.png"
            write_photo(path, n, colour + 5 * shot)
    grouped = vit_jax.train(_config(tmp_path / "photos"), tmp_path / "grouped")
    flattered = vit_jax.train(_config(tmp_path / "photos", find_groups=False), tmp_path / "random")
    assert grouped["cross_validated_accuracy"] < 0.65 < flattered["cross_validated_accuracy"]
    assert grouped["cross_validated_examples"] == 200 - grouped["test_examples"]
    assert 5 * grouped["cross_validated_groups"] == grouped["cross_validated_examples"]


def test_training_photos_are_left_out_of_a_moved_and_grown_dataset(run, photos, cli, tmp_path):
    trained = len(_paths(run, "train"))
    moved = shutil.move(photos, tmp_path / "moved")
    for n in range(5):
        write_photo(moved / "a" / f"new{n}.png", 100 + n, (100, 100, 160))
    vit_jax.export(run, tmp_path / "exported")
    vit_jax.export(run, tmp_path / "model.onnx")
    for model in (run, tmp_path / "exported", tmp_path / "model.onnx"):
        status, out, log = cli("evaluate", model, f"--dataset={moved}", "--json")
        assert status == 0 and f"Left out {trained} images of 65" in log
        scores = json.loads(out)
        assert (scores["left_out_as_trained_on"], scores["examples"]) == (trained, 65 - trained)
    assert vit_jax.evaluate(run, moved, "train")["examples"] == 65


def test_photos_that_are_saved_again_keep_their_splits(run, photos, cli, tmp_path):
    splits = {name: _paths(run, name) for name in ("train", "val", "test")}
    for path in photos.rglob("*.png"):
        Image.open(path).convert("RGB").save(path, "JPEG", quality=90)
    assert _scored(run, tmp_path / "own.csv")[1] == splits["test"]
    copy = shutil.copytree(photos, tmp_path / "copy")
    assert vit_jax.evaluate(run, copy)["left_out_as_trained_on"] == len(splits["train"])
    assert cli("refit", run)[0] == 0
    assert {name: _paths(tmp_path / "run-2", name) for name in splits} == splits


def test_only_training_photos_give_no_score(run, cli, tmp_path):
    for row in _manifest(run):
        if row["split"] == "train":
            (tmp_path / "seen" / row["label"]).mkdir(parents=True, exist_ok=True)
            shutil.copy(row["path"], tmp_path / "seen" / row["label"])
    status, out, log = cli("evaluate", run, f"--dataset={tmp_path / 'seen'}")
    assert (status, out) == (1, "") and "was trained on all" in log and "--split=train" in log


def test_the_manifest_is_a_dataset_with_the_same_splits(run, tmp_path):
    vit_jax.train(_config(run / "manifest.csv"), tmp_path / "again")
    assert _manifest(tmp_path / "again") == _manifest(run)


def test_a_run_that_starts_from_another_is_not_scored_on_its_training_photos(run, photos, tmp_path):
    vit_jax.train(_config(photos, pretrained=str(run), val_fraction=0.5), tmp_path / "next")
    assert _paths(tmp_path / "next", "train") == _paths(run, "train")


def test_a_copy_or_a_group_in_two_given_splits_leaves_training(photos, capsys, tmp_path):
    rows = [
        f"{photos}/{'ab'[n % 2]}/{n}.png,{'ab'[n % 2]},{'test' if n > 49 else 'train'},p{n % 58}"
        for n in range(60)
    ]
    smaller = write_photo(photos / "copy.jpg", 50, (100, 100, 160), size=(60, 54))
    table = tmp_path / "table.csv"
    table.write_text("\n".join(["path,label,split,patient", *rows, f"{smaller},a,train,other"]))
    result = vit_jax.train(_config(table), tmp_path / "run")
    assert "Left out of training" in capsys.readouterr().err
    used = {row["path"] for row in _manifest(tmp_path / "run")}
    assert used == {row.split(",")[0] for row in rows[2:]} and result["test_examples"] == 10
    assert vit_jax.train(_config(table), tmp_path / "run") == result


def test_arrays_and_slices_leak_nothing(tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (60, 28, 28, 1), np.uint8)
    labels = np.arange(60) % 2
    data = {"train": (images[:50], labels[:50]), "test": (images[40:], labels[40:])}
    config = tiny_config(train_split="train", test_split="test", val_fraction=0.0)
    assert vit_jax.train(config, tmp_path / "run", data=data)["train_examples"] == 40
    assert vit_jax.evaluate(tmp_path / "run", (images, labels))["left_out_as_trained_on"] == 40
    with pytest.raises(vit_jax.UserError, match=r"overlap.*share 50 examples"):
        vit_jax.train(tiny_config(test_split="train[:50]"), tmp_path / "overlap")


def test_the_audit_counts_leaks_between_the_splits_that_training_draws(photos, cli, tmp_path):
    for path in list(photos.rglob("*.png")):
        Image.open(path).crop((1, 1, 79, 71)).save(path.with_name(f"crop-{path.name}"))
        Image.open(path).transpose(Image.Transpose.FLIP_LEFT_RIGHT).save(f"{path}.flipped.png")
    for flags in ([], ["--config.find_groups=false"]):
        images = json.loads(cli("check-data", photos, "--json", *flags)[1])["images"]
        split_of = {image["path"]: image["split"] for image in images}
        cli("audit", photos, f"--out={tmp_path}/audit", f"--config.pretrained={BACKBONE}", *flags)
        with (tmp_path / "audit" / "audit.csv").open() as file:
            copies = [x for x in csv.DictReader(file) if x["suggestion"].startswith("copy of ")]
        straddle = [split_of[x["path"]] != split_of[x["suggestion"][8:]] for x in copies]
        assert [x["issue"] == "leak" for x in copies] == straddle
        assert copies and any(straddle) == bool(flags)


def _arrows(count):
    random, images = np.random.default_rng(0), []
    for n in range(count):
        image = Image.fromarray(random.integers(0, 40, (28, 28), np.uint8))
        x, y = random.integers(2, 6, 2)
        ImageDraw.Draw(image).polygon([(x, y), (x + 20, y + 10), (x, y + 20)], fill=220)
        images.append(np.asarray(image)[:, :: 1 if n % 2 else -1])
    return np.stack(images), np.arange(count) % 2


def test_mirroring_is_off_where_it_changes_the_label(capsys, tmp_path):
    config = tiny_config(train_split="train", test_split=None, total_steps=60, base_lr=0.01)
    data = _arrows(200)
    result = vit_jax.train(config, tmp_path / "run", data=data)
    assert "Mirroring changes the answer for 0, 1" in capsys.readouterr().err
    assert result["test_accuracy"] == 1
    assert Run(tmp_path / "run").config().augment.flip == "none"
    assert vit_jax.train(config, tmp_path / "run", data=data) == result
    config.augment.keep_labels = False
    assert vit_jax.train(config, tmp_path / "mirrored", data=data)["test_accuracy"] < 0.8


@pytest.mark.parametrize("has_a_top", [True, False])
def test_turning_is_off_where_the_model_answers_turned_photos_worse(has_a_top):
    labels = np.arange(200) % 2
    images = np.random.default_rng(0).integers(0, 60, (200, 8, 8, 1), np.uint8)
    images[labels == 1, : 4 if has_a_top else 8] += 150

    def predict(pixels):  # it looks at the upper left corner, so only some turns mislead it
        return np.eye(2)[(pixels[:, :4, :4].mean(axis=(1, 2, 3)) > 100).astype(int)]

    how, source = Preprocessing(8, 8, (0.5,), (0.5,)), ArraySource(images, labels)
    harmful = label_preserving.harmful_augmentations(
        AugmentConfig(turn=True), source, ONE_CLASS, ("a", "b"), how,
        label_preserving.Predictor(how, predict),
    )  # fmt: skip
    assert harmful == ({"turn": ["a", "b"]} if has_a_top else {})


def test_mirroring_stays_on_where_it_does_not(finished_run):
    assert Run(finished_run).config().augment.flip == "random"
