"""Every fast path computes the same function as the plain one."""

import dataclasses

import jax
import numpy as np
import pytest

from tests.helpers import assert_close, random_network, tiny_trainer
from tests.models import numpy_reference as reference
from vit_jax import fast
from vit_jax.config.models import ResNetConfig, ViTConfig
from vit_jax.config.schema import AugmentConfig
from vit_jax.data.loader import Batch
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.fast.cpu import CpuKernels, LeanCpuKernels
from vit_jax.models.kernels import Kernels
from vit_jax.system import parallel
from vit_jax.training.evaluation import compile_forward
from vit_jax.training.gradients import make_gradients
from vit_jax.training.tasks import ImageClassification

PREPROCESSING = Preprocessing(12, 12, (0.5,) * 3, (0.25,) * 3)
MODELS = {
    "lean resnet": ResNetConfig(depth=18, stage_blocks=(1, 1), widths=(8, 12), activation="gelu"),
    "vit": ViTConfig(width=16, depth=2, heads=2, dropout=0.2, stochastic_depth=0.3),
    "vit with a conv stem": ViTConfig(16, 1, 2, stem="conv", stem_widths=(8,), pool="average"),
    "resnet": ResNetConfig(depth=8, widths=(8, 8, 12)),
}


def _with_gradients(function, *arguments):
    def run(*arguments):
        out, pull = jax.vjp(function, *arguments)
        return out, *pull(np.cos(np.arange(out.size, dtype=np.float32)).reshape(out.shape))

    return jax.jit(run)(*arguments)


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
    quick, plain = (
        _with_gradients(
            lambda x, k, kernels=kernels: kernels.conv(x, k, stride, padding), x, kernel
        )
        for kernels in (CpuKernels(), Kernels())
    )
    assert_close(quick[0], reference.conv(x, kernel, stride, padding), 1e-5)
    for ours, expected in zip(quick, plain, strict=True):
        assert_close(ours, expected, 2e-5)


def test_max_pooling_with_ties_and_an_odd_size():
    x = np.random.default_rng(0).integers(0, 3, (2, 7, 6, 4)).astype(np.float32)
    quick = _with_gradients(lambda x: CpuKernels().max_pool(x, 2, 2, 0), x)
    assert_close(quick, _with_gradients(lambda x: Kernels().max_pool(x, 2, 2, 0), x), 0)


@pytest.mark.parametrize("name", MODELS)
def test_losses_statistics_gradients_and_predictions(name):
    """Four devices, micro-batches, accumulation and remat, against one plain call a part."""
    network, variables, images = random_network(MODELS[name], PREPROCESSING.shape, batch=16)
    random, mesh = np.random.default_rng(1), parallel.make_mesh()
    targets = np.eye(5, dtype=np.float32)[random.integers(5, size=16)]
    batch = Batch(
        images, targets, np.float32(random.random(16)), seeds=np.arange(16, dtype=np.uint32)
    )
    params, state = variables["params"], {k: v for k, v in variables.items() if k != "params"}
    execution = fast.choose(mesh, MODELS[name], (12, 12), remat=True)
    if name == "lean resnet":
        execution = fast.for_hardware(mesh, "float32", False, LeanCpuKernels)
    execution = dataclasses.replace(execution, micro_batch=1)
    quick = network.clone(kernels=execution.kernels)

    def task(network):
        return ImageClassification(network, PREPROCESSING, AugmentConfig(), 0.0, (12, 12))

    plain = jax.jit(jax.value_and_grad(task(network).loss, has_aux=True))
    first, second = (jax.tree.map(lambda x, n=n: x[n::2], batch) for n in (0, 1))
    (loss_1, middle), grads_1 = plain(params, state, first)
    (loss_2, last), grads_2 = plain(params, middle, second)

    (loss, new_state), grads = jax.jit(make_gradients(task(quick), execution, mesh, 2))(
        params, state, batch
    )
    assert_close((loss, new_state), (loss_1 + loss_2, last), 1e-5)
    assert_close(grads, jax.tree.map(np.add, grads_1, grads_2))

    pixels = random.integers(0, 256, images.shape, np.uint8)
    expected = jax.jit(network.apply)(variables, PREPROCESSING.normalize(pixels))
    assert_close(
        compile_forward(quick, PREPROCESSING, execution, mesh)(variables, pixels), expected
    )


def test_accumulation_puts_no_convolution_in_its_loop():
    trainer = tiny_trainer("resnet", model__design="classic", accum_steps=2)
    text = trainer.trace().lower().as_text()
    assert "stablehlo.while" in text
    assert "stablehlo.convolution" not in text
