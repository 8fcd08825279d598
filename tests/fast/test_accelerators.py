"""What can be checked of the GPU and TPU paths on a CPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import assert_close, problem_without_data, random_network
from vit_jax import fast
from vit_jax.config.loading import freeze, load_config
from vit_jax.config.models import ResNetConfig, ViTConfig
from vit_jax.fast import gpu
from vit_jax.models.kernels import Kernels
from vit_jax.system import parallel
from vit_jax.training.trainer import Trainer


@pytest.mark.core
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["vit_cifar:full", "resnet_cifar:full", "vit_imagenet"])
def test_the_train_step_lowers_in_bfloat16(name, platform, monkeypatch):
    monkeypatch.setattr(parallel, "platform", lambda mesh: {"cuda": "gpu"}.get(platform, platform))
    monkeypatch.setattr(fast, "has_cudnn_attention", lambda mesh: False)
    shallow = {} if "resnet" in name else {"model.depth": "1"}
    config = freeze(load_config(name), {"accum_steps": "2", "remat": "true", **shallow})
    traced = Trainer(problem_without_data(config, config.image_size)).trace()
    text = traced.lower(lowering_platforms=(platform,)).as_text()
    products = [
        line for line in text.splitlines() if "dot_general" in line or "convolution" in line
    ]
    assert sum("xbf16>" in line for line in products) > 10
    assert "tf.aliasing_output" in text  # the state is donated
    assert {leaf.dtype for leaf in jax.tree.leaves(traced.out_info[0].params)} == {
        np.dtype("float32")
    }


@pytest.mark.parametrize("config", [ViTConfig(16, 2, 2), ResNetConfig(depth=8, widths=(4, 4, 4))])
def test_bfloat16_stays_near_float32(config):
    network, variables, images = random_network(config)
    halved = network.clone(kernels=Kernels(jnp.bfloat16, skip_unread_rows=True))
    logits = jax.jit(halved.apply)(variables, images).logits
    assert logits.dtype == np.float32
    assert_close(logits, jax.jit(network.apply)(variables, images).logits, 0.03)


def test_cudnn_is_asked_only_for_what_it_can_do(monkeypatch):
    asked, real = [], jax.nn.dot_product_attention

    def stand_in(*heads, implementation):
        asked.append((implementation, heads[0].shape))
        return real(*heads, implementation="xla")

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    random = np.random.default_rng(0)
    for size, mask in ((16, None), (12, None), (136, None), (16, jnp.ones((1, 1, 5, 5), bool))):
        heads = jnp.asarray(random.standard_normal((3, 2, 5, 2, size), np.float32))
        assert_close(
            *(jax.jit(kind().attend)(*heads, mask) for kind in (gpu.CudnnKernels, Kernels))
        )
    assert asked == [("cudnn", (2, 5, 2, 16))]


def test_a_gpu_without_cudnn_attention_falls_back(monkeypatch):
    monkeypatch.setattr(parallel, "platform", lambda mesh: "gpu")
    gpu.has_cudnn_attention.cache_clear()
    kernels = fast.choose(parallel.make_mesh(), ViTConfig(), (32, 32)).kernels
    assert kernels == Kernels(jnp.dtype("bfloat16"), skip_unread_rows=True)
