"""A segmenter, from training to its export."""

import json
import shutil

import hypothesis
import jax
import numpy as np
import onnxruntime
import orbax.checkpoint as ocp
import pytest
from hypothesis import strategies as st
from PIL import Image

import vit_jax
from tests.dense.scenes import COLOURS, config_for, save, scene, streets
from tests.helpers import assert_identical
from vit_jax.config.loading import freeze
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.windows import Windows
from vit_jax.predict.dense import selected
from vit_jax.predict.runner import Runner
from vit_jax.tasks import segmentation
from vit_jax.training import ladder
from vit_jax.training.builder import Builder

STEPS = {"batch": 4, "total_steps": 60, "base_lr": 4e-3, "checkpoint_every": 30}


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return streets(tmp_path_factory.mktemp("streets"))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("segmenter")
    vit_jax.train(config_for("segment", data, **STEPS), workdir)
    return workdir


def test_the_scores_are_those_of_the_written_masks(data, run, tmp_path, cli):
    status, out, _ = cli("predict", run, data / "test", "--out", tmp_path, "--overlay", "--json")
    lines = [json.loads(line) for line in out.splitlines()]
    images = [Image.open(tmp_path / f"{n}.png") for n in range(6)]
    assert status == 0 and {(x.mode, x.size) for x in images} == {("P", (48, 32))}
    assert Image.open(tmp_path / "0.overlay.png").size == (48, 32)
    guess = np.stack(images)
    assert lines[2]["shares"]["blue"] == pytest.approx((guess[2] == 2).mean(), abs=1e-6)

    truth = np.stack([Image.open(data / "testannot" / f"{n}.png") for n in range(6)])
    guess, truth = guess[:, 1:], truth[:, 1:]  # without the void row
    both, either = (
        np.array([join(guess == n, truth == n).sum() for n in range(3)])
        for join in (np.logical_and, np.logical_or)
    )
    scores = json.loads(cli("evaluate", run, "--json")[1])
    assert [x["name"] for x in scores["classes"]] == ["ground", "red", "blue"]
    np.testing.assert_allclose([x["iou"] for x in scores["classes"]], both / either)
    np.testing.assert_allclose([x["dice"] for x in scores["classes"]], 2 * both / (both + either))
    result = json.loads((run / "result.json").read_text())
    assert result["test_mean_iou"] == pytest.approx((both / either).mean())
    assert result["test_mean_iou"] > 0.7
    assert "worst, mean IoU" in (run / "report.html").read_text()


def test_predict_replaces_no_file_of_the_users(data, run, cli):
    before = (data / "testannot" / "0.png").read_bytes()
    status, _, err = cli("predict", run, data / "test", "--out", data / "testannot")
    assert status == 1 and "did not draw it" in err
    assert (data / "testannot" / "0.png").read_bytes() == before


def test_a_stopped_run_resumes_exactly(data, run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    shutil.rmtree(copy / "checkpoints" / "60")
    (copy / "result.json").unlink()
    vit_jax.train(config_for("segment", data, report=False, **STEPS), copy)
    assert_identical(*(vit_jax.load(x)._model.variables for x in (copy, run)))


def test_onnx_agrees_with_predict_on_photos_of_any_size(run, tmp_path):
    vit_jax.export(run, path := tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(path)
    for size in ((32, 48), (21, 40), (150, 50), (101, 173)):
        photo, truth = scene(7, size)
        (ours,) = vit_jax.load(run).predict(photo)
        assert (ours == truth).mean() > 0.9
        assert (session.run(["mask"], {"images": photo[None]})[0][0] == ours).mean() > 0.997
    assert (vit_jax.load(path).predict(photo)[0] == ours).mean() > 0.999
    vit_jax.export(run, tmp_path / "model.stablehlo")  # it checks its own outputs


def test_lora_starts_from_the_decoder_and_never_ends_below_it(data, tmp_path):
    config = config_for("segment", data, total_steps=2, batch=4, report=False)
    config.segment.start_steps = 4
    config.finetune.update(layers=None, lora=True, lora_layers=1)
    result = vit_jax.train(config, tmp_path)
    assert result["val_mean_iou"] >= result["decoder_val_mean_iou"] > 0
    assert (tmp_path / "decoder" / "checkpoints" / "4").exists()


def test_the_lora_preset_trains_its_decoder_on_the_adapted_backbone(data, tmp_path, monkeypatch):
    config = config_for("segment:lora", data, total_steps=2, report=False)
    config.segment.start_steps, config.finetune.lora_layers = 4, 1
    backbones, run = [], Runner.run

    def spied(runner, function, variables, *arrays, **options):
        if function is selected:
            backbones.append(jax.device_get(variables["params"]["backbone"]))
        return run(runner, function, variables, *arrays, **options)

    monkeypatch.setattr(Runner, "run", spied)
    result = vit_jax.train(config, tmp_path)
    assert result["val_mean_iou"] >= result["lora_val_mean_iou"] > 0
    final, adapted = (
        ocp.StandardCheckpointer().restore(tmp_path / folder / "params")["backbone"]
        for folder in ("checkpoints/2", "lora/checkpoints/4")
    )
    assert_identical(final, adapted)
    assert_identical(backbones[0], adapted)
    pretrained = vit_jax.load(config.pretrained).variables["params"]["backbone"]
    queries = [x["encoder"]["block1"]["attention"]["query"]["kernel"] for x in (final, pretrained)]
    assert not np.array_equal(*queries)


def test_a_classifiers_commands_say_what_they_need(data, run, tmp_path, cli):
    photo = save(scene(0)[0], tmp_path / "a.png")
    for words in (["attention", run, photo], ["evaluate", run, "--precision=0.9"]):
        status, _, err = cli(*words)
        assert status == 1 and "needs a classifier" in err


def test_the_loss_is_the_weighted_cross_entropy_of_the_pixels_that_are_not_void():
    random, weights = np.random.default_rng(0), np.array([0.5, 2, 1], np.float32)
    logits = random.standard_normal((2, 3, 4, 3), np.float32)
    masks = random.choice(np.array([0, 1, 2, 255], np.uint8), (2, 6, 8))
    expected = np.zeros(2)
    for (n, row, column), number in np.ndenumerate(masks):
        if number != 255:
            own = logits[n, row // 2, column // 2]
            expected[n] -= weights[number] * np.log(np.exp(own[number]) / np.exp(own).sum()) / 48
    np.testing.assert_allclose(segmentation.loss(logits, masks, weights), expected, rtol=1e-5)


@hypothesis.given(st.integers(1, 300), st.integers(1, 300), st.sampled_from([0, 0.37, 1, 2]))
def test_each_pixel_is_answered_once_from_its_own_place(height, width, zoom):
    grid = Windows.of((height, width), Preprocessing(16, 24, (0.5,), (0.5,)), zoom)
    places, times = np.zeros((height, width, 2)), np.zeros((height, width))
    for number in range(len(grid)):  # each cell of the output holds its own place in the photo
        left, top, right, bottom = grid.box(number)
        cell = np.array([(bottom - top) / 8, (right - left) / 12])
        output = (np.moveaxis(np.mgrid[:8, :12], 0, -1) + 0.5) * cell + (top, left)
        for rows, columns, values in grid.parts(number, output):
            places[rows, columns] = values
            times[rows, columns] += 1
    centres = np.moveaxis(np.mgrid[:height, :width], 0, -1) + 0.5
    assert (times == 1).all()
    expected = centres.clip(cell / 2, (height, width) - cell / 2)
    np.testing.assert_allclose(places, expected, atol=1e-3)


def test_the_backbone_trains_on_crops_whose_masks_fit_their_photos(data, monkeypatch):
    monkeypatch.setattr("vit_jax.training.segmentation._CROP_PIXELS", 24)
    config = ladder.RUNS_BELOW["lora"].config(freeze(config_for("segment:lora", data)))
    batches = Builder(config).gradient_descent.feed.batches(0)
    batch = next(batches)
    images, masks = np.asarray(batch["images"], int), np.asarray(batch["masks"])
    assert images.shape == (4, 24, 24, 3) and set(np.unique(masks)) <= {0, 1, 2, 255}
    nearest = np.abs(images[..., None, :] - COLOURS).sum(axis=-1).argmin(axis=-1)
    assert (nearest == masks)[masks != 255].mean() > 0.97
