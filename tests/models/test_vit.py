import dataclasses

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_close, random_network
from tests.models import numpy_reference as reference
from vit_jax import UserError
from vit_jax.config.models import MODELS, ViTConfig
from vit_jax.models import positions
from vit_jax.models.attention import Attention
from vit_jax.models.dropout import Dropout
from vit_jax.models.initialization import structured_weights
from vit_jax.models.kernels import Kernels
from vit_jax.models.network import Network
from vit_jax.training.flops import forward_flops

SMALL = ViTConfig(width=16, depth=2, heads=2, mlp_dim=24, patch_size=4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"norm_placement": "post", "activation": "gelu_tanh", "epsilon": 0.1},
        {"norm_placement": "mixed", "activation": "relu", "positions": "sincos"},
        {"pool": "average", "positions": "sincos", "dropout": 0.5, "stochastic_depth": 0.5},
        {"positions": "none", "patch_size": 2, "sequence_length": 6},
    ],
    ids=str,
)
def test_follows_the_formulas_on_non_square_images(options):
    config = dataclasses.replace(SMALL, **options)
    network, variables, images = random_network(config, (8, 12, 3))
    with jax.numpy_rank_promotion("raise"):
        logits = jax.jit(network.apply)(variables, images).logits
    assert_close(logits, reference.vit(images, variables["params"], config, patch=4), 1e-5)


@pytest.mark.parametrize(
    ("name", "count"),
    {
        "ViT-Ti/16": 5_717_416,
        "ViT-S/16": 22_050_664,
        "ViT-B/16": 86_567_656,
        "ViT-B/32": 88_224_232,
        "ViT-L/16": 304_326_632,
        "ViT-H/14": 632_045_800,
    }.items(),
)
def test_published_parameter_counts(name, count):
    network = Network(MODELS[name], 1000, (224, 224))
    shapes = jax.eval_shape(network.init, jax.random.key(0), np.zeros((1, 224, 224, 3), np.float32))
    assert sum(leaf.size for leaf in jax.tree.leaves(shapes)) == count


def test_flops_match_a_count_by_hand():
    network, variables, images = random_network(SMALL, batch=1)
    tokens, width = 5, 16
    block = tokens * (4 * width**2 + 2 * width * 24 + 2 * tokens * width)
    assert forward_flops(network.apply, variables, images) == 2 * (
        4 * 48 * width + 2 * block + width * 5
    )


def test_patch_size_from_a_sequence_length():
    assert ViTConfig(sequence_length=64).patch_for(32, 32) == 4
    assert ViTConfig(sequence_length=16).patch_for(32, 32) == 8
    with pytest.raises(UserError, match=r"model\.sequence_length \(50\).*\[1, 4, 16, 64, 256"):
        ViTConfig(sequence_length=50).patch_for(32, 32)
    with pytest.raises(UserError, match=r"model\.patch_size \(5\)"):
        ViTConfig(patch_size=5).patch_for(32, 32)


def test_attention_takes_a_context_and_a_mask():
    random = np.random.default_rng(0)
    x, context = (random.standard_normal((2, n, 8), np.float32) for n in (3, 5))
    mask = np.tri(3, 5, 1, dtype=bool)
    attention = Attention(2, Kernels())
    variables = jax.jit(attention.init)(jax.random.key(0), x)
    apply = jax.jit(attention.apply)
    expected = reference.attention(x, context, jax.device_get(variables["params"]), 2, mask)
    assert_close(apply(variables, x, context, mask[None, None]), expected, 1e-5)
    assert np.isfinite(apply(variables, x, context, np.zeros_like(mask)[None, None])).all()


def test_dropout_keeps_the_mean_and_draws_independently():
    ones, seeds = np.ones((64, 4096), np.float32), jax.numpy.arange(64, dtype=np.uint32)
    out = np.asarray(Dropout(0.25).apply({}, ones, seeds))
    assert set(np.unique(out)) == {0, np.float32(4 / 3)}
    assert out.mean() == pytest.approx(1, abs=0.005)
    assert np.abs(np.corrcoef(out) - np.eye(64)).max() < 0.08
    assert abs(np.corrcoef(out[:, 1:].ravel(), out[:, :-1].ravel())[0, 1]) < 0.01
    np.testing.assert_array_equal(Dropout(0.25).apply({}, ones[:3], seeds[5:8]), out[5:8])


def test_stochastic_depth_drops_whole_examples():
    seeds = jax.numpy.arange(4000, dtype=np.uint32)
    out = np.asarray(Dropout(0.2, whole_example=True).apply({}, np.ones((4000, 3, 2)), seeds))
    assert (out == out[:, :1, :1]).all()
    assert (out == 0).mean() == pytest.approx(0.2, abs=0.02)


@pytest.mark.parametrize(
    ("old", "new"), [((24, 24), (22, 22)), ((28, 28), (14, 14)), ((14, 14), (10, 16))]
)
def test_a_constant_grid_of_positions_stays_constant(old, new):
    resized = positions.resize(np.full((old[0] * old[1], 4), 3, np.float32), old, new)
    np.testing.assert_allclose(resized, np.full((new[0] * new[1], 4), 3), atol=1e-5)


def _attention_kernels(weights):
    names = ("query", "key", "value", "out")
    return (weights[f"encoder/block0/attention/{name}/kernel"] for name in names)


def test_mimetic_products_have_the_published_diagonals():
    config = ViTConfig(width=128, depth=1, heads=1, init="mimetic")
    query, key, value, out = _attention_kernels(
        structured_weights(config, np.zeros((1, 32, 32, 3)), 0)
    )
    for product, diagonal in ((query @ key.T, 0.7), (value @ out, -0.4)):
        noise = product - diagonal * np.eye(128)
        assert np.diag(noise).mean() == pytest.approx(0, abs=0.02)
        assert noise.std() == pytest.approx(abs(diagonal) / np.sqrt(128), rel=0.05)


def test_local_init_points_each_head_at_its_neighbour():
    config = ViTConfig(width=96, depth=1, heads=4, init="mimetic", local_init=16.0, pool="average")
    weights = structured_weights(config, np.zeros((1, 32, 32, 3)), 0)
    query, key, _, _ = (weights["positions"] @ kernel for kernel in _attention_kernels(weights))
    scores = np.einsum("hd,khd->hk", query[27].reshape(4, 24), key.reshape(64, 4, 24))
    assert scores.argmax(1).tolist() == [27 + 1, 27 + 8, 27 - 1, 27 - 8]


@given(st.integers(0, 1000))
def test_the_whitened_embedding_evens_out_correlated_pixels(seed):
    images = np.random.default_rng(seed).standard_normal((200, 8, 8, 1)).cumsum(1).cumsum(2)
    kernel = structured_weights(ViTConfig(width=24, whiten=True), images, seed)["embedding/kernel"]
    embedded = reference.conv(images, kernel, 4, 0).reshape(-1, 24)
    variances = np.linalg.eigvalsh(embedded.T @ embedded / len(embedded))[-16:]
    assert variances.max() / variances.min() < 1.2
