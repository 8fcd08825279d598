"""The C kernels against XLA's plain operations, for each instruction set that this CPU has."""

import collections
import functools
import re
import shutil

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

from tests.helpers import (
    assert_close,
    card_for,
    objective_for,
    prepared,
    random_network,
    runner_for,
    tiny_job,
)
from vit_jax.fast import compiled, native
from vit_jax.fast.products import product
from vit_jax.models.resnet import ResNetConfig
from vit_jax.models.transformer import attention_weights
from vit_jax.system import parallel, runtime
from vit_jax.training.gradients import make_gradients

pytestmark = pytest.mark.skipif(
    "avx2" not in runtime.cpu_features() or not shutil.which("cc"),
    reason="the kernels need AVX2 and a C compiler",
)


@pytest.fixture(params=["float32", "int16", "int16 without AVX-512"])
def kernels(request, monkeypatch):
    if "AVX-512" in request.param:
        if "avx512bw" not in runtime.cpu_features():
            pytest.skip("this CPU's own build has no AVX-512")
        monkeypatch.setenv("CFLAGS", "-mno-avx512f")
    return native.kernels(request.param.split()[0])


@pytest.fixture(params=["", "-mno-avx512f", "-mno-avx512f -mno-avxvnni"])
def int8(request, monkeypatch):
    """The kernels for this CPU, and for those without its AVX-512 or its VNNI."""
    if request.param and "avx512bw" not in runtime.cpu_features():
        pytest.skip("this CPU's own build has no AVX-512")
    monkeypatch.setenv("CFLAGS", request.param)
    return native.kernels("int8")


def _arrays(*shapes):
    random = np.random.default_rng(0)
    return [shape and jnp.asarray(random.standard_normal(shape, np.float32)) for shape in shapes]


def _outcome(function, inputs):
    @jax.jit
    def run(*inputs):
        y, pull = jax.vjp(function, *inputs)
        return y, pull(_arrays(y.shape)[0])

    return run(*inputs)


@functools.cache
def _expected(plain, shapes, *options):
    return _outcome(functools.partial(plain, *options), _arrays(*shapes))


def _dense(x, kernel, bias):
    return x @ kernel + (0 if bias is None else bias[None])


def _convolve(stride, pads, x, kernel):
    layout = "NHWC", "HWIO", "NHWC"
    return jax.lax.conv_general_dilated(x, kernel, (stride, stride), pads, dimension_numbers=layout)


def _attend(query, key, value, bias):
    return jnp.einsum("bhqk,bkhd->bqhd", attention_weights(query, key, None, bias), value)


def _layer_norm(x, scale, bias):
    return jax.nn.standardize(x, epsilon=1e-3) * scale[None] + bias[None]


def _check(kernels, function, plain, shapes, *options, rounded=5e-4):
    ours = _outcome(function, _arrays(*shapes))
    assert_close(
        ours,
        _expected(plain, shapes, *options),
        2e-5 if kernels.precision == "float32" else rounded,
    )


@pytest.mark.core
@pytest.mark.parametrize(
    ("rows", "inputs", "outputs"), [(1, 1, 1), (64, 32, 48), (531, 45, 71), (150, 900, 400)]
)
def test_dense(kernels, rows, inputs, outputs):
    shapes = (rows, inputs), (inputs, outputs), (outputs,) if rows % 2 else None
    _check(kernels, functools.partial(compiled.dense, kernels), _dense, shapes)


def test_int16_is_finer_than_bfloat16_at_any_scale_and_cannot_overflow():
    x, kernel = map(np.array, _arrays((40, 1536), (1536, 32)))
    x *= np.logspace(-12, 12, 40, dtype=np.float32)[:, None]
    x[1], x[2], x[3, 5], x[4, 0], kernel[:, 0] = (
        0,
        1,
        1e4,
        np.nan,
        1,
    )  # row 2 is parallel to column 0
    exact = x.astype(np.float64) @ kernel
    ours = np.asarray(compiled.dense(native.kernels("int16"), x, kernel))
    coarse = np.asarray(product("ni,io->no", x, kernel, jnp.bfloat16))
    assert not ours[1].any() and np.isnan(ours[4]).all()
    assert ours[2, 0] == pytest.approx(1536, rel=2e-3)
    ours, coarse, exact = (np.delete(y, [1, 2, 4], axis=0) for y in (ours, coarse, exact))
    errors = [np.linalg.norm(y - exact, axis=1) for y in (ours, coarse)]
    assert (errors[0] > 0).all() and (errors[0] < errors[1] / 2).all()


@pytest.mark.core
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(35, 64, 64), (261, 320, 128)])
def test_int8_errs_by_one_or_two_percent(int8, rows, inputs, outputs):
    shapes = (rows, inputs), (inputs, outputs), (outputs,)
    ours = _outcome(functools.partial(compiled.dense, int8), _arrays(*shapes))
    *errors, of_bias = (
        np.linalg.norm(x - exact) / np.linalg.norm(exact)
        for x, exact in zip(*map(jax.tree.leaves, (ours, _expected(_dense, shapes))), strict=True)
    )
    assert all(0.005 < error < 0.025 for error in errors) and of_bias < 1e-5


def test_int8_cannot_overflow_at_any_scale(int8):
    """Parallel vectors give the largest sums, and those with one or two terms the largest pairs."""
    x = np.array(_arrays((64, 128))[0])
    x[0], x[1], x[2], x[3], x[4, :64] = 1, -1, np.arange(128) == 7, np.arange(128) % 32 == 0, 0
    x[5], x[6] = np.isin(np.arange(128), (0, 32)), np.arange(128) < 64
    x *= np.logspace(-9, 9, 64, dtype=np.float32)[:, None]
    dense, lengths = functools.partial(compiled.dense, int8), np.hypot.reduce(x, 1)
    errors = (dense(x, x.T) - x.astype(float) @ x.T) / np.outer(lengths, lengths)
    assert np.abs(errors).max() < 0.03
    x[7], x[8, 0], x[9, 127] = 0, np.nan, np.nan
    y = np.asarray(dense(x, np.ones((128, 64), np.float32)))
    assert not y[7].any() and np.isnan(y[8:10]).all() and np.isfinite(y[10:]).all()
    y = np.asarray(dense(np.ones((64, 128), np.float32), x.T))
    assert not y[:, 7].any() and np.isnan(y[:, 8:10]).all() and np.isfinite(y[:, 10:]).all()


def test_int8_leaves_other_widths_to_int16():
    shapes = (40, 96), (96, 64), None
    kernels = native.kernels("int8")
    _check(kernels, functools.partial(compiled.dense, kernels), _dense, shapes)


@pytest.mark.parametrize(
    ("image", "kernel", "stride", "pads"),
    [
        ((3, 18, 17, 16), (3, 3, 40), 1, ((1, 1), (1, 1))),
        ((2, 9, 8, 7), (3, 2, 33), 2, ((0, 1), (3, 0))),
        ((2, 8, 6, 8), (1, 1, 9), 2, ((0, 0), (0, 0))),  # which reads neither last row nor column
        ((1, 21, 22, 3), (7, 7, 20), 3, ((3, 3), (-1, 3))),
    ],
)
def test_convolution(kernels, image, kernel, stride, pads):
    shapes = image, (*kernel[:2], image[-1], kernel[2])
    ours = functools.partial(compiled.convolve, kernels, stride=stride, pads=pads)
    _check(kernels, ours, _convolve, shapes, stride, pads)


@pytest.mark.parametrize(
    ("image", "outputs", "pads"),
    [
        ((5, 19, 16, 35), 40, (1, 1)),  # ragged tiles of 4 pixels, in several parts
        ((70, 3, 3, 48), 33, (1, 0)),  # tiles of 3 pixels
        ((9, 6, 5, 32), 32, (0, 1)),
        ((2, 1, 2, 5), 1, (1, 1)),  # tiles of 2 pixels
    ],
)
def test_winograd(kernels, image, outputs, pads):
    shapes = image, (*[sum(pads) + 1] * 2, image[-1], outputs)
    ours = functools.partial(compiled.winograd_convolve, kernels, pads=pads)
    _check(kernels, ours, _convolve, shapes, 1, (pads, pads), rounded=2e-3)


@pytest.mark.parametrize(
    "image",
    [(3, 40, 38, 8), (21, 6, 6, 9)],  # an image in several parts, and several images in a part
)
def test_winograd_with_pooling(image):
    def plain(x, kernel):
        return nn.max_pool(_convolve(1, [(1, 0)] * 2, x, kernel), (2, 2), (2, 2))

    kernels, shapes = native.kernels(), (image, (2, 2, image[-1], 11))
    ours = functools.partial(compiled.winograd_convolve, kernels, pads=(1, 0), pools=True)
    _check(kernels, ours, plain, shapes)


@pytest.mark.parametrize("wanted", [0, 1])
def test_a_convolution_computes_either_gradient_alone(kernels, wanted):
    def gradient(function):
        inputs = _arrays((2, 4, 4, 8), (3, 3, 8, 8))
        return jax.jit(jax.grad(lambda *x: jnp.square(function(*x)).sum(), wanted))(*inputs)

    pads = (1, 1), (1, 1)
    expected = gradient(functools.partial(_convolve, 1, pads))
    assert_close(gradient(lambda *x: compiled.convolve(kernels, *x, 1, pads)), expected, 1e-3)
    assert_close(gradient(lambda *x: compiled.winograd_convolve(kernels, *x, pads[0])), expected)


@pytest.mark.core
def test_layers_of_one_shape_may_need_different_gradients():
    def gradient(dense):
        x, trained, frozen = _arrays(*[(4, 4)] * 3)

        def loss(kernel):
            hidden = dense(x, kernel, None)
            dense(hidden, kernel, None)  # which needs none
            return dense(hidden, frozen, None).sum()

        return jax.jit(jax.grad(loss))(trained), jax.grad(loss)(trained)

    assert_close(gradient(functools.partial(compiled.dense, native.kernels())), gradient(_dense))


@pytest.mark.parametrize(
    ("queries", "keys", "size", "has_bias"),
    [(36, 36, 32, True), (1, 5, 3, True), (130, 131, 40, False)],
)
def test_attention(kernels, queries, keys, size, has_bias):
    bias = (3, queries, keys) if has_bias else None
    shapes = (2, queries, 3, size), *[(2, keys, 3, size)] * 2, bias
    _check(kernels, functools.partial(compiled.attend, kernels), _attend, shapes)


def test_gelu_against_scipy(kernels):
    x = np.append(np.linspace(-9, 9, 1001), [-1e6, 1e6]).astype(np.float32)
    y, pull = jax.vjp(functools.partial(compiled.gelu, kernels), x)
    np.testing.assert_allclose(y, x * norm.cdf(x), rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(pull(np.ones_like(x))[0], norm.cdf(x) + x * norm.pdf(x), atol=1e-6)


def test_gelu_after_a_scale_and_a_bias(kernels):
    def plain(x, scale, bias):
        return jax.nn.gelu(x * scale[None, None, None] + bias[None, None, None], approximate=False)

    shapes = (3, 5, 7, 21), (21,), (21,)
    _check(kernels, functools.partial(compiled.affine_gelu, kernels), plain, shapes, rounded=2e-5)


def test_a_step_runs_the_fused_kernels_and_none_that_they_replace():
    model = ResNetConfig(depth=8, widths=(8, 8, 8), design="pooled", activation="gelu")
    runner = runner_for(card_for(model, (8, 8, 3)), parallel.one_device())
    _, variables, images = random_network(model, batch=2)
    batch = prepared(images, np.eye(2, 5, dtype=np.float32), np.ones(2))
    step = jax.jit(make_gradients(objective_for(runner), runner.execution, runner.mesh, 1))
    state = {"batch_stats": variables["batch_stats"]}
    text = step.lower(variables["params"], {}, state, batch, jax.random.key(0)).compile().as_text()
    called = collections.Counter(re.findall(r'custom_call_target="(\w+)_[0-9a-f]+"', text))
    assert called["winograd"] == called["affine_gelu"] == called["affine_gelu_gradients"] == 6
    assert not called.keys() & {"max_pool", "max_pool_gradient", "gelu", "gelu_gradient"}


def test_attention_takes_huge_scores_and_passes_nan_on(kernels):
    query, key, value = _arrays(*[(1, 20, 1, 8)] * 3)
    query = 4096 * query
    query = query.at[0, 3].set(np.nan)
    ours, expected = (
        compiled.attend(kernels, query, key, value, None),
        _attend(query, key, value, None),
    )
    assert np.isnan(ours[0, 3]).all()
    np.testing.assert_allclose(ours, expected, atol=1e-3)


@pytest.mark.parametrize("width", [5, 48, 77])
def test_norms(kernels, width):
    shapes = (300, width), (width,), (width,)
    ours = _outcome(lambda *x: compiled.layer_norm(kernels, *x, 1e-3), _arrays(*shapes))
    assert_close(ours, _expected(_layer_norm, shapes), 1e-5)
    a, b = _arrays(*[(3, 10, 11, width)] * 2)
    sums = a.sum((0, 1, 2)), (a * b).sum((0, 1, 2))
    assert_close(compiled.channel_sums(kernels, a, b), np.stack(sums), 1e-5)


def test_second_derivatives_and_vmap_still_work(kernels):
    def penalties(dense, normalise):
        def penalty(kernel, x):
            slope = jax.grad(
                lambda x: jnp.sin(dense(normalise(x, kernel[0], kernel[1]), kernel, None)).sum()
            )
            return jnp.square(slope(x)).sum()

        kernel, xs = _arrays((8, 8), (2, 4, 8))
        return jax.jit(jax.vmap(jax.grad(penalty), (None, 0)))(kernel / 4, xs)

    ours = (
        functools.partial(compiled.dense, kernels),
        lambda *x: compiled.layer_norm(kernels, *x, 1e-3),
    )
    assert_close(penalties(*ours), penalties(_dense, _layer_norm))


@pytest.mark.parametrize("compiler", ["false", "no-such-compiler"])
def test_without_a_compiler_xla_computes_everything(monkeypatch, compiler):
    monkeypatch.setenv("CC", compiler)
    method = tiny_job().method
    text = method.trainer.trace(method.feed.largest_batch()).lower().as_text()
    assert "dot_general" in text and "custom_call @attend" not in text
