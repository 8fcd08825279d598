"""Each benchmark script, at a tiny size. Nothing here depends on how long a step takes."""

import importlib
import json
import os

import numpy as np
import pytest

from tests.helpers import ROOT
from vit_jax.config.loading import freeze, load_config
from vit_jax.data.catalog import open_dataset


@pytest.fixture
def smoke(tmp_path, monkeypatch):
    def run(script, *flags, needs=()):
        for package in needs:
            pytest.importorskip(package)
        out = tmp_path / "out.json"
        importlib.import_module(f"benchmarks.{script}").main(["--smoke", f"--out={out}", *flags])
        return json.loads(out.read_text())["results"]

    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")
    monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", os.environ["VIT_JAX_TEST_CACHE"])  # one sets it
    return run


@pytest.mark.torch
def test_step_speed(smoke):
    (result,) = smoke("step_speed", "--rounds=1", needs=["torch"]).values()
    assert result["flops_per_image"] == 6 * (16 * 49 * 16 + 17 * (6 * 16**2 + 34 * 16) + 160)
    assert set(result["images_per_second"]) == {"ours", "eager float32", "bare"}
    assert result["flops_per_image"] - result["needed_flops"] == 6 * 16 * (4 * 16**2 + 34 * 16)


@pytest.mark.torch
def test_time_to_accuracy(smoke):
    result = smoke("time_to_accuracy", "--minutes=0.002", "--budgets=1e8", needs=["torch"])
    assert result["torch"]["steps"] > 0 and 0.9e8 < result["ours"][0]["train_flops"] <= 1e8


@pytest.mark.torch
def test_translation_speed(smoke, tmp_path):
    (tmp_path / "pairs.tsv").write_text("ein Hund\ta dog\n" * 40)
    result = smoke("translation_speed", str(tmp_path / "pairs.tsv"), "--rounds=1", needs=["torch"])
    assert set(result["sentences_per_second"]) == {"ours", "eager float32"}


@pytest.mark.torch
def test_pretrained(smoke):
    result = smoke("pretrained", needs=["torch", "transformers"])
    assert result["agreement"]["dinov2"]["logits"] < 1e-4
    assert set(result["speed"]["ratios"]) == {"training", "prediction"}


def test_backbones(smoke):
    (model,) = smoke("backbones")
    assert model["bytes"] == 4 * model["parameters"] and model["grocery_accuracy"] is None


def test_gpu(smoke):
    for part in ("check", "ViT-S/16", "cifar-resnet"):
        results = smoke("gpu", part)
    check, speed, cifar = results.values()  # each call adds to the file
    assert check["logits"] > 0  # it did compare two precisions
    assert speed["images_per_second"] > 0 and speed["precision"] == "bfloat16"
    assert cifar["test_examples"] == 37 and cifar["stepping_seconds"] < cifar["wall_seconds"]


def test_the_gpu_check_fails_without_cudnn():
    with pytest.raises(SystemExit, match="does not call cuDNN"):
        next(importlib.import_module("benchmarks.gpu").check(smoke=False))


def test_soak(smoke):
    result = smoke("soak", "--kills=1")
    assert result["identical_log"] and result["identical_arrays"] == result["arrays"] > 0


def test_sequence_length(smoke):
    by_hand = 6 * (4 * 256 * 16 + 4 * (6 * 16**2 + 8 * 16) + 160)
    assert smoke("sequence_length")["4"]["flops_per_image"] == by_hand


def test_loader_speed(smoke, data_dir):
    result = smoke("loader_speed")
    assert [len(result[x]["images_per_second"]["ours"]) for x in ("web photos", "shards")] == [5, 5]


def test_wrong_labels(tmp_path):
    labels = open_dataset("fashion_mnist_sample").split("train").read(np.arange(60))[1]
    np.savetxt(tmp_path / "labels.txt", np.append(labels[:-3], (labels[-3:] + 1) % 10), "%d")
    flags = [f"--out={tmp_path}/out.json", "--dataset=fashion_mnist_sample"]
    flags.append(f"--config.pretrained={ROOT}/tests/pretrained/stored/dinov2-headless")
    script = importlib.import_module("benchmarks.wrong_labels")
    script.main([f"{tmp_path}/labels.txt", *flags])
    assert json.loads((tmp_path / "out.json").read_text())["results"]["all"]["wrong"] == 3
    found = script.scores(*np.array([[1, 2, 0, 0, 3], [0, 0, 0, 0, 0], [1, 1, 1, 1, 0]]))
    assert (found["precision"], found["recall"], found["right_suggestions"]) == (2 / 3, 0.5, 0.5)


def test_accuracy_figure(tmp_path):
    script = importlib.import_module("benchmarks.accuracy_figure")
    script.main([f"--out={tmp_path}/figure.png"])
    assert (tmp_path / "figure.png").read_bytes().startswith(b"\x89PNG")
    resnet20 = script.PUBLISHED["ResNet-20 (He et al.)"][0]  # known for 41 million multiply-adds
    assert script.training_flops(resnet20, 1) == pytest.approx(6 * 41e6 * 50_000, rel=0.01)


def test_the_config_for_planning_vit_large():
    assert freeze(load_config(ROOT / "benchmarks" / "vit_large.py")).model.depth == 24


def test_wall_time(smoke):
    result = smoke("wall_time", "help", "--rounds=1")["help"]["seconds"]
    assert result["ratio"]["median"] == pytest.approx(result["now"][0] / result["then"][0], 1e-3)


def test_trainings_take_turns_until_each_has_ended():
    order = []

    def job(name, turns):
        for _ in range(turns):
            order.append(name)
            yield
        return name

    in_turns = importlib.import_module("benchmarks.wall_time").in_turns
    assert in_turns([job("a", 3), job("b", 1), job("c", 2)]) == ["a", "b", "c"]
    assert "".join(order) == "abcaca"


def test_active_learning(colours, tmp_path, capsys):
    (pool := tmp_path / "pool").mkdir()
    rows = {f"{x.parent.name}{x.name}": x for x in colours.glob("*/*.png")}
    for name, photo in rows.items():
        (pool / name).symlink_to(photo)
    (tmp_path / "answers.csv").write_text("path,label\n" + "".join(f"{x},{x[:3]}\n" for x in rows))
    flags = ["--labels=15", "--seeds=1", f"--figure={tmp_path}/figure.png"]
    flags.append(f"--model={ROOT}/tests/pretrained/stored/dinov2-headless")
    paths = map(str, (pool, tmp_path / "answers.csv", colours))
    importlib.import_module("benchmarks.active_learning").main([*paths, *flags])
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["mean"]["chosen"][0] > 0.9
