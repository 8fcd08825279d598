"""Rounded products on the CPU: when they are chosen, what they change, and what they leave."""

import dataclasses
import json
import re
import shutil

import jax
import numpy as np
import pytest
from ml_collections import ConfigDict

import vit_jax
from tests import own_models
from tests.helpers import (
    ROOT,
    assert_identical,
    card_for,
    objective_for,
    prepared,
    random_network,
    rows,
    runner_for,
    tiny_config,
    tiny_job,
)
from vit_jax.fast import native
from vit_jax.models.custom import CustomConfig
from vit_jax.models.resnet import ResNetConfig
from vit_jax.models.tracing import equations
from vit_jax.models.vit import ViTConfig
from vit_jax.system import parallel, runtime
from vit_jax.training.gradients import make_gradients

MODELS = {
    "vit": ViTConfig(32, 1, 2, relative_bias=True),
    "resnet": ResNetConfig(depth=18, stage_blocks=(1, 1), widths=(32, 40), activation="gelu"),
    "own": CustomConfig.of(own_models.Wide(5)),
}


@pytest.fixture
def cpu_with(monkeypatch):
    return lambda *features: monkeypatch.setattr(runtime, "cpu_features", lambda: set(features))


def _products(traced):
    """The types of each matrix product's operands and result."""
    found = [e for e in equations(traced.jaxpr) if e.primitive.name == "dot_general"]
    return {tuple(x.aval.dtype.name for x in (*e.invars, *e.outvars)) for e in found}


@pytest.mark.parametrize(
    ("feature", "dtype", "expected"),
    [
        ("avx512_bf16", "auto", "bfloat16"),
        ("amx_bf16", "auto", "bfloat16"),
        ("avx512f", "auto", "float32"),
        ("avx512_bf16", "float32", "float32"),
        ("avx2", "bfloat16", "bfloat16"),
        ("amx_bf16", "int8", "bfloat16"),
        ("sse2", "int8", "float32"),
        ("sse2", "int16", "float32"),
    ],
)
def test_the_choice_follows_the_cpu_and_keeps_the_fast_path(cpu_with, feature, dtype, expected):
    cpu_with(feature)
    execution = tiny_job(dtype=dtype).evaluator.runner.execution
    assert (execution.precision, execution.per_device) == (expected, True)


@pytest.mark.parametrize(
    ("name", "dtype", "uses_c", "most"),
    [
        pytest.param("vit", "bfloat16", False, 0.04, marks=pytest.mark.core),
        ("resnet", "bfloat16", False, 0.04),
        ("own", "bfloat16", True, 0.04),
        ("vit", "int16", True, 0.002),
        ("resnet", "int16", True, 0.002),
    ],
)
def test_gradients_stay_near_float32_and_predictions_stay_float32(name, dtype, uses_c, most):
    if uses_c and not native.kernels():
        pytest.skip("the kernels need AVX2 and a C compiler")
    card = card_for(MODELS[name], (8, 8, 3))
    _, variables, images = random_network(card.model, batch=16)
    state = {name: tree for name, tree in variables.items() if name != "params"}
    batch = prepared(images, np.eye(16, 5, dtype=np.float32), np.ones(16))
    arguments, grads = (variables["params"], {}, state, batch, jax.random.key(0)), {}
    for precision in ("float32", dtype):
        runner = runner_for(card, parallel.one_device(), dtype=precision)
        runner.execution = dataclasses.replace(runner.execution, uses_c=uses_c)
        step = jax.jit(make_gradients(objective_for(runner), runner.execution, runner.mesh, 1))
        assert _products(step.trace(*arguments)) <= {(dtype, dtype, "float32"), ("float32",) * 3}
        predicting = jax.jit(runner.apply).trace(variables, images)
        assert _products(predicting) <= {("float32",) * 3}
        assert not re.search("options = array<i64: [12]", predicting.lower().as_text())  # integers
        grads[precision] = np.concatenate([x.ravel() for x in jax.tree.leaves(step(*arguments)[0])])
    error = np.linalg.norm(grads[dtype] - grads["float32"]) / np.linalg.norm(grads["float32"])
    assert most / 400 < error < most


def test_a_run_resumes_bit_for_bit_in_the_precision_that_it_began_with(cpu_with, tmp_path):
    config = tiny_config(dtype="auto", model__width=32)
    cpu_with("amx_bf16")
    assert vit_jax.train(config, tmp_path / "whole")["precision"] == "bfloat16"
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints" / "12")
    cpu_with("avx2")
    assert vit_jax.train(config, resumed)["precision"] == "bfloat16"
    assert_identical(*(vit_jax.load(tmp_path / name).variables for name in ("whole", "resumed")))
    assert rows(resumed)[-1]["val_loss"] == rows(tmp_path / "whole")[-1]["val_loss"]


def test_a_run_that_recorded_no_precision_resumes_in_float32(cpu_with, tmp_path):
    workdir = shutil.copytree(ROOT / "tests/storage/stored/run-v1-vit", tmp_path / "run")
    config = ConfigDict(json.loads((workdir / "config.json").read_text()))
    cpu_with("avx512_bf16")
    assert (config.dtype, vit_jax.train(config, workdir)["precision"]) == ("auto", "float32")


@pytest.mark.parametrize(("dtype", "expected"), [("auto", "int16"), ("int8", "int8")])
def test_integers_are_chosen_where_the_kernels_can_be_built(cpu_with, monkeypatch, dtype, expected):
    if not native.kernels():
        pytest.skip("the kernels need AVX2 and a C compiler")
    cpu_with(*runtime.cpu_features() - {"amx_bf16"} | {"avx512_bf16"})
    assert runner_for(card_for(MODELS["vit"]), dtype=dtype).execution.precision == expected
    monkeypatch.setenv("CC", "false")
    assert runner_for(card_for(MODELS["vit"]), dtype=dtype).execution.precision == "bfloat16"


def test_a_run_in_int16_resumes_without_a_compiler(tmp_path, monkeypatch):
    config = tiny_config(dtype="int16", model__width=32)
    assert vit_jax.train(config, tmp_path / "whole")["precision"] == "int16"
    resumed = shutil.copytree(tmp_path / "whole", tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints" / "12")
    monkeypatch.setenv("CC", "false")
    assert vit_jax.train(config, resumed)["precision"] == "float32"
    losses = [rows(folder)[-1]["val_loss"] for folder in (resumed, tmp_path / "whole")]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
