"""Defect maps from good photos, and thresholds for false alarms and for recall."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
from PIL import Image
from scipy import spatial, special, stats

import vit_jax
from benchmarks import pointing_game
from tests.dense.scenes import config_for, parts
from vit_jax.models import dense
from vit_jax.tasks import anomaly
from vit_jax.training.anomaly import coreset, slack_of


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return parts(tmp_path_factory.mktemp("parts"))


@pytest.fixture(scope="module")
def run(data, tmp_path_factory):
    workdir = tmp_path_factory.mktemp("detector")
    vit_jax.train(config_for("anomaly", data), workdir)
    return workdir


def predicted(cli, model, folder, *flags):
    status, out, _ = cli("predict", model, folder, "--json", *flags)
    assert status == 0
    return [json.loads(line) for line in out.splitlines()]


def mann_whitney(scores, is_bad):
    statistic = stats.mannwhitneyu(scores[is_bad], scores[~is_bad]).statistic
    return statistic / is_bad.sum() / (~is_bad).sum()


def test_the_aurocs_are_those_of_the_predictions(data, run, tmp_path, cli):
    lines = predicted(cli, run, data / "test", "--out", tmp_path)
    paths, scores = [x["path"] for x in lines], np.array([x["score"] for x in lines])
    is_bad = np.array(["/good/" not in path for path in paths])
    assert [x["anomalous"] for x in lines] == (scores > 1).tolist()
    assert Image.open(tmp_path / "crack" / "0.png").size == (48, 32)  # names repeat among folders
    masks = np.zeros((len(paths), 32, 48), bool)
    for n in np.flatnonzero(is_bad):
        masks[n] = Image.open(paths[n].replace("/test/", "/ground_truth/")[:-4] + "_mask.png")
        left, top, right, bottom = lines[n]["box"]
        assert masks[n, top:bottom, left:right].any()

    found = json.loads(cli("evaluate", run, "--json")[1])
    assert found["auroc"] == pytest.approx(mann_whitney(scores, is_bad)) and found["auroc"] > 0.9
    maps = np.stack(vit_jax.load(run).predict(paths))
    assert found["pixel_auroc"] == pytest.approx(mann_whitney(maps, masks), abs=1e-3)
    assert found["false_alarms"] == (scores[~is_bad] > 1).mean()
    assert found["kinds"][0] == {"name": "crack", "examples": 3, "caught": (scores[:3] > 1).mean()}
    report = (run / "report.html").read_text()
    assert "a typical defect" in report and "balanced accuracy" not in report


def test_predict_and_the_exports_apply_the_threshold_for_a_recall(data, run, tmp_path, cli):
    copy = shutil.copytree(run, tmp_path / "copy")
    status, out, _ = cli("evaluate", copy, "--recall=50%")
    assert status == 0 and "It rejects 0.0% of 6 good parts" in out
    lines = predicted(cli, copy, data / "test")
    assert sum(x["anomalous"] for x in lines) == 4 < sum(x["score"] > 1 for x in lines)
    vit_jax.export(copy, tmp_path / "model.onnx")
    vit_jax.export(copy, tmp_path / "weights")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    for line in lines:
        score, verdict, values = session.run(
            None, {"images": np.array(Image.open(line["path"]))[None]}
        )
        assert score == pytest.approx(line["score"], rel=1e-2) and verdict == line["anomalous"]
    np.testing.assert_allclose(values[0], vit_jax.load(copy).predict(line["path"])[0], atol=0.02)
    for export in ("model.onnx", "weights"):
        theirs = predicted(cli, tmp_path / export, data / "test")
        assert [x["anomalous"] for x in theirs] == [x["anomalous"] for x in lines]


def test_a_classifier_gets_a_threshold_for_a_recall_too(run_copy, tmp_path, cli):
    status, _, err = cli("evaluate", run_copy, "--recall=0.9")
    assert status == 1 and "--good" in err
    found = vit_jax.evaluate(run_copy, recall=0.9, good="trouser")["for_recall"]
    assert 0.9 <= found["recall"] < 0.95 and found["is_enough"]
    images = np.random.default_rng(0).integers(0, 256, (16, 28, 28, 1), np.uint8)
    scores = 1 - (model := vit_jax.load(run_copy)).predict(images)[:, 1]
    lines = model.decide(images)
    np.testing.assert_allclose([x["score"] for x in lines], scores, atol=1e-6)
    assert [x["anomalous"] for x in lines] == (scores > found["threshold"]).tolist()
    vit_jax.export(run_copy, tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.run(["anomalous"], {"images": images})[0].tolist() == [
        x["anomalous"] for x in lines
    ]


@pytest.mark.parametrize(("groups", "photos"), [(20, 1), (25, 6), (200, 3)])
def test_the_thresholds_hold_on_new_parts(groups, photos):
    random, numbers = np.random.default_rng(0), np.arange(groups).repeat(photos)
    alarms, caught = [], []
    for _ in range(300):  # the photos of one part are alike, and all scores are standard normal
        scores = 0.8 * random.normal(size=groups)[numbers] + 0.6 * random.normal(size=len(numbers))
        alarms.append(stats.norm.sf(anomaly.threshold_for_alarms(scores, numbers, 0.05)[0]))
        caught.append(stats.norm.sf(anomaly.threshold_for_recall(scores + 9, numbers, 0.9)[0] - 9))
    assert 0.01 < np.mean(alarms) < 0.052 and 0.898 < np.mean(caught) < 0.96


def test_the_coreset_keeps_rare_patches():
    patches = np.random.default_rng(0).normal(size=(3000, 4))
    patches[:5] += 20 * np.arange(1, 6)[:, None]
    chosen = coreset(patches, 64, seed=0)
    assert len(set(chosen)) == 64 and set(range(5)) <= set(chosen)


def test_the_pointing_game_counts_peaks_inside_masks(data, tmp_path):
    config = config_for("finetune", data / "test", report=False, val_fraction=0.0)
    vit_jax.train(config, tmp_path)
    found = pointing_game.play(tmp_path, data)
    assert found["photos"] == 6 and found["chance"] == 0.25
    assert found.keys() == {"photos", "chance", "evidence", "rollout"}


@pytest.mark.parametrize(("groups", "photos"), [(2, 1), (2, 30), (3, 6), (8, 1), (8, 6), (18, 3)])
def test_the_share_of_false_alarms_holds_with_few_parts(groups, photos):
    random, numbers, alarms = np.random.default_rng(0), np.arange(groups).repeat(photos), []
    for _ in range(2000):
        parts = random.normal(size=groups)[numbers]
        scores = 1 + 0.1 * (0.95 * parts + 0.31 * random.normal(size=len(numbers)))
        alarms.append(anomaly.extrapolated_threshold(scores, numbers, 0.05))
    assert 0.01 < stats.norm.sf(alarms, 1, 0.1).mean() < 0.055


def test_a_patch_gets_more_slack_where_good_patches_vary_more():
    random = np.random.default_rng(0)
    tight, loose = 0.01 * random.normal(size=(60, 8)), 3 + 0.3 * random.normal(size=(60, 8))
    good, owners = np.float32([*tight, *loose]), np.arange(120) % 4
    distances = spatial.distance.cdist(good, good)
    radii = np.where(owners[:, None] == owners, np.inf, distances).min(axis=1)
    slack = slack_of(good, owners)
    np.testing.assert_allclose(slack, 0.6 * (radii - np.median(radii)), atol=2e-3)

    new = good[[0, 60]] + np.float32(0.1)
    squares = spatial.distance.cdist(new, good, "sqeuclidean")
    wanted = np.sqrt(squares.min(axis=1)) - special.softmax(-squares / 0.08, axis=1) @ slack
    found = dense.excess_distances(new, good, slack)
    np.testing.assert_allclose(found, wanted, atol=2e-3)
    assert found[0] > found[1] + 0.2
