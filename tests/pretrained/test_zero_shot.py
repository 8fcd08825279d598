"""Classes from names alone, and features from `embed`."""

import json
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import softmax

import vit_jax
from tests.helpers import ROOT, assert_close

STORED = ROOT / "tests" / "pretrained" / "stored"
SIGLIP = STORED / "siglip-headless"
PIXELS = np.load(STORED / "pixels.npy")
EXPECTED = json.loads((STORED / "outputs.json").read_text())["siglip-headless"]


def test_the_logits_are_those_of_transformers(tmp_path):
    model = vit_jax.load(SIGLIP, classes=["Ant", "honey_bee", "cow!"])
    logits = model.module.apply(model.variables, model.preprocess(PIXELS))
    np.testing.assert_allclose(logits, EXPECTED["captions"], atol=1e-4)
    vit_jax.export(model, tmp_path / "m.onnx")
    assert_close(vit_jax.load(tmp_path / "m.onnx").predict(PIXELS), softmax(logits, axis=1))


@pytest.mark.parametrize(
    "typed", ["ant,honey bee", " ant , honey bee,", "ant; honey bee", "ant\nhoney bee\n"]
)
def test_names_as_users_type_them(typed, cli):
    line = json.loads(cli("predict", SIGLIP, STORED / "photo.jpg", "--classes", typed, "--json")[1])
    assert sorted(x["label"] for x in line["top"]) == ["ant", "honey bee"]


def test_its_csv_is_a_dataset_wherever_it_is_saved(colours, cli, tmp_path, monkeypatch):
    shutil.copytree(colours, tmp_path / "photos")
    monkeypatch.chdir(tmp_path)
    first, second = (  # a random model gives nearly all photos the same class
        cli("predict", SIGLIP, *folders, f"--classes={names}", "--csv")[1].splitlines(True)
        for names, folders in {
            "ant,2": ["photos/ant"],
            "cow,=bee": ["photos/bee", "photos/cow"],
        }.items()
    )
    for table in (tmp_path / "labels.csv", tmp_path / "out" / "labels.csv"):
        table.parent.mkdir(exist_ok=True)
        table.write_text("".join(first + second[1:]))
        counts = pd.read_csv(table)["label"].value_counts()
        assert f"Found 36 images in {len(counts)} classes" in "".join(cli("check-data", table)[1:])
    flags = f"--config.pretrained={SIGLIP}"
    assert cli("audit", table, flags)[0] == 0
    train = "--config=finetune", f"--config.dataset={table}", flags, "--config.report=false"
    assert cli(*train, "--workdir=run")[0] == 0
    assert set(vit_jax.load("run").class_names) == {name.lstrip("'") for name in counts.index}


@pytest.mark.parametrize(
    ("model", "classes", "message"),
    [
        (SIGLIP, "ant", "Give from 2 to"),
        (SIGLIP, "ant,Ant", "read the same"),
        (SIGLIP, "ant,?", "no letters or digits"),
        (SIGLIP, "ant," + "bee " * 40, "over 32 subwords"),
        (STORED / "vit", "ant,bee", "has no text tower"),
        (STORED / "siglip", "ant,bee", "has no text tower"),
        (STORED / "nothing", "ant,bee", "does not exist"),
    ],
)
def test_refusals(model, classes, message, cli):
    status, _, error = cli("predict", model, STORED / "photo.jpg", f"--classes={classes}")
    assert status == 1 and message in error


@pytest.mark.parametrize("suffix", [".npz", ".csv", ".parquet"])
def test_embed_writes_features_with_their_paths(suffix, cli, tmp_path):
    (tmp_path / "broken.jpg").touch()
    out = tmp_path / f"features{suffix}"
    command = "embed", SIGLIP, tmp_path / "broken.jpg", STORED / "photo.jpg", f"--out={out}"
    out.write_text("mine")
    assert "does not hold features" in cli(*command, "--force")[2]
    out.unlink()
    assert "1 of 2 files could not be read" in cli(*command)[2]
    assert "--force" in cli(*command)[2] and "Wrote" in cli(*command, "--force")[2]
    if suffix == ".npz":
        paths, features = np.load(out).values()
    else:
        table = (pd.read_csv if suffix == ".csv" else pd.read_parquet)(out)
        paths, features = table.pop("path"), np.stack([np.hstack(row) for row in table.to_numpy()])
    assert list(paths) == [str(STORED / "photo.jpg")]
    np.testing.assert_allclose(features, EXPECTED["photo"], atol=0.02)
