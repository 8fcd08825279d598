"""Every fast path computes the same function as the plain layers."""

import dataclasses
import functools

import flax.linen as nn
import jax
import numpy as np
import pytest

from tests import own_models
from tests.helpers import (
    assert_close,
    card_for,
    objective_for,
    prepared,
    random_network,
    runner_for,
    tiny_job,
)
from tests.models import numpy_reference as reference
from vit_jax.fast import cpu, layers
from vit_jax.fast.arithmetic import Arithmetic
from vit_jax.models.custom import CustomConfig
from vit_jax.models.layers import MaxPool
from vit_jax.models.resnet import ResNetConfig
from vit_jax.models.tracing import count_flops
from vit_jax.models.vit import ViTConfig
from vit_jax.training.gradients import differentiated, make_gradients

MODELS = {
    "lean resnet": ResNetConfig(depth=18, stage_blocks=(1, 1), widths=(8, 12), activation="gelu"),
    "vit": ViTConfig(width=16, depth=2, heads=2, dropout=0.2, stochastic_depth=0.3),
    "local vit": ViTConfig(16, 1, 2, rotary=True, relative_bias=True),
    "mixed vit": ViTConfig(width=8, depth=1, heads=2, norm_placement="mixed", layer_scale=True),
    "vit with a conv stem": ViTConfig(16, 1, 2, stem="conv", stem_widths=(8,), mlp_conv=True),
    "resnet": ResNetConfig(depth=8, widths=(8, 8, 12)),
    "pooled resnet": ResNetConfig(depth=8, widths=(8, 8, 8), design="pooled", activation="gelu"),
    "own": CustomConfig.of(own_models.Small(5)),
}


def _both_ways(layer, variables, x):
    """The output and the gradients: by XLA's fast paths and by any C kernels, and twice plainly."""

    def run(variables, x):
        out, pull = jax.vjp(layer.apply, variables, x)
        return out, *pull(np.cos(np.arange(out.size, dtype=np.float32)).reshape(out.shape))

    def quickly(uses_c):
        arithmetic = Arithmetic.of(np.float32, uses_c)
        with nn.intercept_methods(cpu.interceptor(arithmetic)):
            quick = jax.jit(lambda *args: run(*args)).lower(variables, x)
        assert "stablehlo.convolution" not in quick.as_text()
        return quick.compile()(variables, x)

    return [quickly(False), quickly(True)], [jax.jit(run)(variables, x)] * 2


def _drop(layer, x, seeds):
    with nn.intercept_methods(layers.from_seeds(jax.numpy.asarray(seeds, np.uint32))):
        return np.asarray(layer.apply({}, x, False))


@pytest.mark.core
@pytest.mark.parametrize(
    ("shape", "size", "stride", "padding"),
    [
        ((6, 32, 32, 8), 3, 1, 1),  # Winograd, in three parts
        ((3, 7, 10, 64), 3, 1, 1),  # ragged tiles
        ((2, 1, 2, 8), 3, 1, 1),
        ((4, 17, 18, 3), 3, 1, 1),
        ((2, 9, 8, 8), 3, 2, 1),
        ((2, 9, 8, 8), 1, 2, 0),
        ((2, 11, 12, 3), 7, 2, 3),
        ((2, 8, 13, 3), 4, 4, 0),
        ((2, 5, 5, 3), 2, 1, 0),
    ],
)
def test_convolutions_and_their_gradients(shape, size, stride, padding):
    random = np.random.default_rng(0)
    x = random.standard_normal(shape, np.float32)
    kernel = random.standard_normal((size, size, shape[-1], 5), np.float32)
    layer = nn.Conv(5, (size, size), stride, padding, use_bias=False)
    quick, plain = _both_ways(layer, {"params": {"kernel": kernel}}, x)
    assert_close(quick[0][0], reference.conv(x, kernel, stride, padding), 1e-5)
    assert_close(quick, plain, 2e-5)


@pytest.mark.parametrize(
    ("shape", "pads"),
    [
        ((6, 32, 32, 8), ((1, 0), (1, 0))),  # Winograd, in three parts
        ((3, 7, 1, 8), ((0, 1), (0, 1))),  # ragged tiles
        ((2, 5, 6, 8), ((0, 1), (1, 0))),  # not Winograd's
    ],
)
def test_2x2_convolutions_that_keep_the_size(shape, pads):
    random = np.random.default_rng(0)
    x = random.standard_normal(shape, np.float32)
    kernel = random.standard_normal((2, 2, 8, 5), np.float32)
    layer = nn.Conv(5, (2, 2), padding=pads, use_bias=False)
    quick, plain = _both_ways(layer, {"params": {"kernel": kernel}}, x)
    assert_close(
        quick[0][0], reference.conv(np.pad(x, ((0, 0), *pads, (0, 0))), kernel, 1, 0), 1e-5
    )
    assert_close(quick, plain, 2e-5)


@pytest.mark.parametrize(
    "layer",
    [
        nn.Conv(6, (3, 3), 2, feature_group_count=6),
        nn.Conv(6, (5, 2), (3, 1), [(0, 3), (2, 1)], feature_group_count=6),
        nn.Conv(6, (3, 3), kernel_dilation=2, feature_group_count=6),
        nn.Conv(4, (1, 1)),
        nn.Conv(12, (3, 3), feature_group_count=6),
        nn.Conv(4, (2, 2), 2, feature_group_count=2),
        nn.Conv(4, (3, 2), (2, 1), kernel_dilation=(2, 3)),
        nn.Conv(4, (1, 5), (1, 3), "CIRCULAR"),
        nn.Conv(4, (3,), 2, "CAUSAL"),
    ],
    ids=[
        "depthwise",
        "uneven",
        "spread",
        "pointwise",
        "multiplied",
        "grouped",
        "dilated",
        "circular",
        "sequence",
    ],
)
def test_other_convolutions_that_a_user_may_write(layer):
    x = np.random.default_rng(0).standard_normal((2, 8, 9, 6), np.float32)
    assert_close(*_both_ways(layer, jax.jit(layer.init)(jax.random.key(0), x), x), 2e-5)


def test_max_pooling_with_ties_and_an_odd_size():
    x = np.random.default_rng(0).integers(0, 3, (2, 7, 6, 4)).astype(np.float32)
    assert_close(*_both_ways(MaxPool(2, 2), {}, x), 0)


def test_dropout_keeps_the_mean_and_draws_independently():
    ones, seeds = np.ones((64, 4096), np.float32), np.arange(64)
    out = _drop(nn.Dropout(0.25), ones, seeds)
    assert set(np.unique(out)) == {0, np.float32(4 / 3)}
    assert out.mean() == pytest.approx(1, abs=0.005)
    assert np.abs(np.corrcoef(out) - np.eye(64)).max() < 0.08
    assert abs(np.corrcoef(out[:, 1:].ravel(), out[:, :-1].ravel())[0, 1]) < 0.01
    np.testing.assert_array_equal(_drop(nn.Dropout(0.25), ones[:3], seeds[5:8]), out[5:8])


def test_stochastic_depth_drops_whole_examples():
    out = _drop(nn.Dropout(0.2, (1, 2)), np.ones((4000, 3, 2)), np.arange(4000))
    assert (out == out[:, :1, :1]).all()
    assert (out == 0).mean() == pytest.approx(0.2, abs=0.02)


def test_a_dropout_layer_that_is_called_twice_draws_twice():
    class Twice(nn.Module):
        @nn.compact
        def __call__(self, x, deterministic):
            layer = nn.Dropout(0.5, deterministic=deterministic)
            return layer(layer(x))

    kept = _drop(Twice(), np.ones((4, 4096)), np.arange(4)) > 0
    assert kept.mean() == pytest.approx(0.25, abs=0.02)


@pytest.mark.parametrize(
    ("name", "uses_c"),
    [*((name, True) for name in MODELS), ("local vit", False), ("resnet", False)],
)
def test_losses_statistics_gradients_and_predictions(name, uses_c):
    """Four devices, micro-batches, accumulation and remat, against one plain call per part."""
    card, random = card_for(MODELS[name], (12, 12, 3)), np.random.default_rng(1)
    network, state, images = random_network(card.model, (12, 12, 3), batch=16)
    targets = np.eye(5, dtype=np.float32)[random.integers(5, size=16)]
    batch, variables = prepared(images, targets, random.random(16)), dict(state)
    params, key = state.pop("params"), jax.random.key(0)

    plain = jax.jit(differentiated(objective_for(runner_for(card, plain=True))))
    first, second = (jax.tree.map(lambda x, n=n: x[n::2], batch) for n in (0, 1))
    *first_half, middle = plain(params, {}, state, first, key)
    *second_half, last = plain(params, {}, middle, second, key)

    runner = runner_for(card, remat=True)
    lean = {"remat": False, "stored_maps": 10**9} if name == "lean resnet" else {}
    runner.execution = dataclasses.replace(runner.execution, micro_batch=1, uses_c=uses_c, **lean)
    assert runner.execution.per_device and card.layout.blocks
    gradients = jax.jit(make_gradients(objective_for(runner), runner.execution, runner.mesh, 2))
    grads, metrics, new_state = gradients(params, {}, state, batch, key)
    expected = jax.tree.map(np.add, first_half, second_half)
    assert_close((metrics, new_state), (expected[1], last), 1e-5)
    assert_close(grads, expected[0], zero=("key.bias",))

    pixels = random.integers(0, 256, images.shape, np.uint8)
    logits = jax.jit(lambda x: network.apply(variables, x, False))(
        card.preprocessing.normalize(pixels)
    )
    assert_close(runner.outputs(variables, pixels).logits, logits)


def test_the_last_block_computes_only_the_class_token():
    card = card_for(ViTConfig(16, 2, 2, mlp_dim=24))
    execution = dataclasses.replace(runner_for(card).execution, uses_c=False)  # to see the products
    quick = count_flops(
        functools.partial(execution.apply, card.network), card.shapes, *card.example()
    )
    rows, tokens, width = 4, 5, 16  # the rows that are skipped
    skipped = rows * (2 * width**2 + 2 * width * 24 + 2 * tokens * width)
    assert card.flops(*card.example()) - quick == 2 * skipped


def test_remat_recomputes_the_blocks_of_a_users_model():
    card = card_for(MODELS["own"], (12, 12, 3))
    assert card.layout.blocks == (("Unit_1",), ("Unit_0",))  # in the order of their calls
    _, state, images = random_network(card.model, (12, 12, 3))
    batch = prepared(images, np.ones((4, 5)), np.ones(4))

    def flops(remat):
        runner = runner_for(card, remat=remat)
        runner.execution = dataclasses.replace(runner.execution, per_device=False)
        arguments = state["params"], {}, {"batch_stats": state["batch_stats"]}, batch
        return count_flops(differentiated(objective_for(runner)), *arguments, jax.random.key(0))

    assert flops(remat=True) > 1.1 * flops(remat=False)


def test_accumulation_puts_no_convolution_in_its_loop():
    method = tiny_job("resnet", model__design="classic", accum_steps=2).method
    text = method.trainer.trace(method.feed.largest_batch()).lower().as_text()
    assert "stablehlo.while" in text
    assert "stablehlo.convolution" not in text
