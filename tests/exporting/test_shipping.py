"""An ONNX file that takes any size, is small, and predicts through our own commands."""

import dataclasses
import json
import re

import numpy as np
import onnxruntime
import pytest
from PIL import Image

import vit_jax
from tests.helpers import ROOT, assert_close, card_for, random_variables, write_photo
from vit_jax.exporting.onnx import quantization
from vit_jax.models.resnet.family import ResNetConfig
from vit_jax.models.vit.family import ViTConfig
from vit_jax.storage import export
from vit_jax.storage.calibration import Calibration
from vit_jax.system import files

STORED = ROOT / "tests" / "pretrained" / "stored"


@pytest.fixture(scope="module")
def probed(colours, tmp_path_factory):
    workdir, config = tmp_path_factory.mktemp("probed"), vit_jax.load_config("finetune")
    config.update(dataset=str(colours), pretrained=str(STORED / "dinov2-headless"), report=False)
    vit_jax.train(config, workdir)
    return workdir


def test_the_snippet_in_the_docs_gives_predicts_answers(probed, tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    assert cli("export", probed, "--any-size")[0] == 0
    snippets = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "exports.md").read_text(), re.S)
    for seed, (size, colour) in enumerate([((90, 41), (200, 60, 60)), ((20, 33), (9, 9, 9))]):
        photo, names = write_photo(tmp_path / "cat.jpg", seed, colour, size=size), {}
        exec("".join(snippets), names)
        (answer,) = vit_jax.load(probed).decide(photo)
        assert (names["label"], names["is_unknown"]) == (answer["label"], answer["unknown"])
        assert_close(names["probabilities"], vit_jax.load(probed).predict(photo), 0.01)


@pytest.mark.parametrize("any_size", [False, True])
def test_predict_and_evaluate_take_the_file(any_size, probed, colours, tmp_path, cli):
    file = tmp_path / "m.onnx"
    vit_jax.export(probed, file, any_size=any_size)
    stranger = write_photo(tmp_path / "dark.png", 0, (0, 0, 0))
    lines = [cli("predict", x, colours / "bee", stranger, "--json")[1] for x in (probed, file)]
    ours, theirs = ([json.loads(line) for line in text.splitlines()] for text in lines)
    for key in ("label", "unknown"):
        assert [x[key] for x in ours] == [x[key] for x in theirs]
    assert {x["unknown"] for x in theirs} == {False, True}
    scores = json.loads(cli("evaluate", file, f"--dataset={colours}", "--json")[1])
    assert scores["confusion"] == (12 * np.eye(3)).tolist()
    for command in (["attention", file, stranger], ["export", file, f"--out={tmp_path}/again"]):
        assert "is an ONNX file" in cli(*command)[2]
    file.write_bytes(file.read_bytes()[:999])
    assert "is damaged" in cli("predict", file, stranger)[2]
    file.write_text("someone else's")
    assert "not an ONNX file that" in cli("predict", file, stranger)[2]


@pytest.mark.parametrize(
    "model", [ResNetConfig(depth=8, widths=(32, 64, 64)), ViTConfig(96, 1, 2)], ids=["conv", "vit"]
)
def test_quantizing_shrinks_the_file_and_keeps_its_answers(model, colours, tmp_path, cli):
    card = card_for(model, classes=3)
    card = dataclasses.replace(card, class_names=("ant", "bee", "cow"))
    variables = random_variables(card.network, np.zeros((1, 8, 8, 3), np.float32))
    (source := tmp_path / "model").mkdir()
    export.write(files.resolve(source), card, variables, Calibration())
    photo = colours / "ant" / "0.png"
    for kind, share, tolerance in [("float16", 0.56, 0.002), ("int8", 0.36, 0.05)]:
        file = tmp_path / f"{kind}.onnx"
        flags = f"--quantize={kind}", "--any-size", f"--dataset={colours}", f"--out={file}"
        log = cli("export", source, *flags)[2]
        assert re.search(rf"validation accuracy.*\nfloat32 .*% .*KB .* ms\n{kind} ", log)
        assert file.stat().st_size < share * 4 * card.parameters
        inputs = {"images": np.asarray(Image.open(photo))[None]}
        (found,) = onnxruntime.InferenceSession(file).run(["probabilities"], inputs)
        assert_close(found, vit_jax.load(source).predict(photo), tolerance)


def test_a_loss_of_accuracy_gets_a_warning(probed, tmp_path, cli, monkeypatch):
    command = "export", probed, "--quantize=int8", f"--out={tmp_path}/m.onnx", "--force"
    assert "Warning" not in cli(*command)[2]
    int8 = quantization.int8
    monkeypatch.setattr(quantization, "int8", lambda path, pixels: int8(path, 0 * pixels + 128))
    assert "int8 loses more than a point" in cli(*command)[2]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--quantize=int8"], "Name them with --dataset"),
        (["--any-size", "--out=m.stablehlo"], "are for ONNX"),
        (["--dataset=photos"], "only to quantize"),
    ],
)
def test_refusals(flags, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in cli("export", STORED / "vit", *flags)[2]
    assert not list(tmp_path.iterdir())
