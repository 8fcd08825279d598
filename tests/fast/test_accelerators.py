"""What can be checked of the GPU and TPU paths on a CPU."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests.helpers import assert_close, card_for, random_network, task_for
from vit_jax.config.loading import freeze, load_config
from vit_jax.fast import gpu
from vit_jax.fast.execution import Execution, choose
from vit_jax.models.resnet.family import ResNetConfig
from vit_jax.models.transformer import Attention
from vit_jax.models.vit.family import ViTConfig
from vit_jax.system import parallel
from vit_jax.tasks.image_feed import ImageSchedule
from vit_jax.training.descent import Trainer


@pytest.mark.core
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize("name", ["vit_cifar:full", "resnet_cifar:full", "vit_imagenet"])
def test_the_train_step_lowers_in_bfloat16(name, platform, monkeypatch):
    monkeypatch.setattr(parallel, "platform", lambda mesh: {"cuda": "gpu"}.get(platform, platform))
    monkeypatch.setattr(gpu, "has_cudnn_attention", lambda mesh: False)
    shallow = {} if "resnet" in name else {"model.depth": "1"}
    config = freeze(load_config(name), {"accum_steps": "2", "remat": "true", **shallow})
    card = card_for(config.model, (config.image_size, config.image_size, 3))
    task, batch = (
        task_for(card, config, dtype="auto"),
        ImageSchedule(config, card, 1).largest_batch(),
    )
    traced = Trainer(config, task.runner, task, 100).trace(batch)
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
    halved = Execution(card_for(config).layout, jnp.bfloat16, jnp.bfloat16)
    logits = jax.jit(lambda *a: halved.apply(network, *a))(variables, images)
    assert not np.array_equal(logits, jax.jit(network.apply)(variables, images))
    assert logits.dtype == np.float32
    assert_close(logits, jax.jit(network.apply)(variables, images), 0.03)


def test_cudnn_is_asked_only_for_what_it_can_do(monkeypatch):
    asked, real = [], jax.nn.dot_product_attention

    def stand_in(*heads, implementation):
        asked.append((implementation, heads[0].shape))
        return real(*heads, implementation="xla")

    monkeypatch.setattr(jax.nn, "dot_product_attention", stand_in)
    random = np.random.default_rng(0)
    for size, mask in ((16, None), (12, None), (136, None), (16, jnp.ones((1, 1, 5, 5), bool))):
        heads = jnp.asarray(random.standard_normal((3, 2, 5, 2, size), np.float32))
        plain = Attention(2).apply({}, *heads, mask, method="attend")
        with nn.intercept_methods(gpu.intercept):
            assert_close(Attention(2).apply({}, *heads, mask, method="attend"), plain)
    assert asked == [("cudnn", (2, 5, 2, 16))]


def test_a_gpu_without_cudnn_attention_falls_back(monkeypatch):
    monkeypatch.setattr(parallel, "platform", lambda mesh: "gpu")
    gpu.has_cudnn_attention.cache_clear()
    execution = choose(card_for(ViTConfig(8, 1, 2)), parallel.make_mesh())
    assert (execution.dtype, execution.cudnn, execution.per_device) == (jnp.bfloat16, False, False)
