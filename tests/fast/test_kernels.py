"""The C kernels against XLA's plain operations, for each instruction set that this CPU has."""

import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

from tests.helpers import assert_close, tiny_job
from vit_jax.fast import compiled, native
from vit_jax.fast.products import product
from vit_jax.models.transformer import attention_weights
from vit_jax.system import runtime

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
    return native.kernels(may_round="int16" in request.param)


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
    assert_close(ours, _expected(plain, shapes, *options), rounded if kernels.may_round else 2e-5)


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
    ours = np.asarray(compiled.dense(native.kernels(may_round=True), x, kernel))
    coarse = np.asarray(product("ni,io->no", x, kernel, jnp.bfloat16))
    assert not ours[1].any() and np.isnan(ours[4]).all()
    assert ours[2, 0] == pytest.approx(1536, rel=2e-3)
    ours, coarse, exact = (np.delete(y, [1, 2, 4], axis=0) for y in (ours, coarse, exact))
    errors = [np.linalg.norm(y - exact, axis=1) for y in (ours, coarse)]
    assert (errors[0] > 0).all() and (errors[0] < errors[1] / 2).all()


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
