import jax
import numpy as np
import pytest
from scipy.special import softmax

from tests.helpers import random_network
from vit_jax.config.models import ResNetConfig, ViTConfig
from vit_jax.config.schema import AugmentConfig, Config, FinetuneConfig, OptimizerConfig
from vit_jax.data.loader import Batch
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.source import ArraySource
from vit_jax.storage.checkpoints import by_path
from vit_jax.training import probe
from vit_jax.training.images import class_weights
from vit_jax.training.layerwise import rate_factors
from vit_jax.training.optimizer import make_optimizer
from vit_jax.training.tasks import ImageClassification


def test_each_block_down_learns_more_slowly():
    params = random_network(ViTConfig(8, 11, 2))[1]["params"]
    config = Config(
        optimizer=OptimizerConfig("sgd", 0.0), base_lr=1.0, finetune=FinetuneConfig(layer_decay=0.5)
    )
    optimizer, ones = make_optimizer(config, 1), jax.tree.map(np.ones_like, params)
    updates = by_path(jax.jit(lambda p: optimizer.update(ones, optimizer.init(p), p)[0])(params))
    depths = {
        "head.bias": 0,
        "backbone.encoder.norm.bias": 0,
        "backbone.encoder.block10.mlp.up.bias": 1,
        "backbone.encoder.block2.mlp.up.bias": 9,
        "backbone.class_token": 12,
    }
    assert {name: float(updates[name][0]) for name in depths} == {
        k: -(0.5**n) for k, n in depths.items()
    }


def test_a_resnets_last_blocks():
    params = random_network(ResNetConfig(depth=20))[1]["params"]
    factors = by_path(rate_factors(params, FinetuneConfig(layers=2)))
    assert {name.split(".")[1] for name, rate in factors.items() if rate} == {
        "stage2_1",
        "stage2_2",
        "kernel",
        "bias",
    }


def test_balanced_weights_give_each_class_an_equal_share():
    labels, pixels = np.array([0] * 6 + [1] * 2), np.zeros((8, 8, 8, 3), np.uint8)
    weights = class_weights(Config(class_weights="balanced"), ArraySource(pixels, labels), 2)
    network, neutral = random_network(ViTConfig(8, 1, 2), classes=2)[0], (0.5,) * 3
    task = ImageClassification(
        network,
        Preprocessing(8, 8, neutral, neutral),
        AugmentConfig(),
        0.1,
        (8, 8),
        class_weights=weights,
    )
    batch = jax.jit(task.prepare)(jax.random.key(0), Batch(pixels, labels, np.ones(8)))
    assert np.bincount(labels, batch.weights) == pytest.approx([4, 4])


def test_the_probe_meets_the_conditions_of_the_optimum():
    random = np.random.default_rng(0)
    labels, weights = random.integers(3, size=200), random.uniform(0.5, 2, 200)
    features = 40 + 5 * (random.standard_normal((200, 6)) + np.eye(6)[labels])
    *_, head = probe.fit_heads(probe.Examples(features, labels, weights), 3, (1.0, 0.01))
    errors = (
        (softmax(head.logits(features), axis=1) - np.eye(3)[labels])
        * weights[:, None]
        / weights.sum()
    )
    centred = features - features.mean(0)
    np.testing.assert_allclose(errors.sum(0), 0, atol=1e-4)
    np.testing.assert_allclose(centred.T @ errors, -0.01 * centred.var() * head.kernel, atol=1e-3)
