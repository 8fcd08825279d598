"""Each update rule against its formula in NumPy."""

import jax
import numpy as np
import optax
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.helpers import assert_close
from vit_jax.config.schema import Config, OptimizerConfig
from vit_jax.models.family import Layout
from vit_jax.system import parallel
from vit_jax.training.optimizer import make_optimizer, schedule

pytestmark = pytest.mark.core
SHAPES = {"conv": {"kernel": (2, 1, 2, 8), "bias": (8,)}, "head": {"kernel": (8, 3)}}


def _random(seed):
    random = np.random.default_rng(seed)
    return {
        a: {b: random.standard_normal(s, np.float32) for b, s in d.items()}
        for a, d in SHAPES.items()
    }


def _newton_schulz(matrix):
    left, values, right = np.linalg.svd(matrix / np.linalg.norm(matrix), full_matrices=False)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    return left * values @ right


def _by_hand(name, w, gradients, decay):
    m = v = 0
    for t, g in enumerate(gradients, start=1):
        g = g + decay * w if name in ("sgd", "adam") else g
        rate = (0.02 if name == "muon" else 0.1) * (1 - (t - 1) / 4)
        if name == "sgd":
            m = 0.9 * m + g
            w = w - rate * (g + 0.9 * m)
            continue
        m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
        if name == "muon":
            ahead = 0.9 * m / (1 - 0.9 ** (t + 1)) + 0.1 * g / (1 - 0.9**t)
            update = _newton_schulz(ahead.reshape(4, 8)).reshape(w.shape) * np.sqrt(8 / 4)
        else:
            update = m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.999**t)) + 1e-8)
        w = w - rate * (update + (0 if name == "adam" else decay * w))
    return w


@pytest.mark.parametrize(
    ("name", "mask"),
    [
        ("sgd", "all"),
        ("sgd", "kernels"),
        ("adam", "kernels"),
        ("adamw", "kernels"),
        ("muon", "kernels"),
    ],
)
def test_three_clipped_and_decayed_steps(name, mask):
    options = OptimizerConfig(name, decay_mask=mask)
    config = Config(
        optimizer=options, base_lr=0.1, weight_decay=0.3, grad_norm_clip=2.0, decay_type="linear"
    )
    optimizer, params, gradients = (
        make_optimizer(config, Layout(head=("head",)), 4),
        _random(0),
        [_random(n) for n in (1, 2, 3)],
    )
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for grads in gradients:
        updates, state = update(grads, state, params)
        params = optax.apply_updates(params, updates)

    norms = [np.sqrt(sum((g**2).sum() for g in jax.tree.leaves(grads))) for grads in gradients]
    for layer, leaf in (("conv", "kernel"), ("conv", "bias"), ("head", "kernel")):
        rule = "adamw" if name == "muon" and (layer, leaf) != ("conv", "kernel") else name
        clipped = [
            2 * grads[layer][leaf] / norm for grads, norm in zip(gradients, norms, strict=True)
        ]
        decay = 0.3 if leaf == "kernel" or mask == "all" else 0
        assert_close(
            params[layer][leaf], _by_hand(rule, _random(0)[layer][leaf], clipped, decay), 1e-5
        )


def test_warm_up_then_cosine():
    rates = schedule(Config(warmup_steps=3), 7)(np.arange(8))
    expected = [0.25, 0.5, 0.75, *(1 + np.cos(np.pi * np.arange(5) / 4)) / 2]
    np.testing.assert_allclose(rates, expected, atol=1e-6)


def test_warm_up_then_the_inverse_square_root():
    rates = schedule(Config(warmup_steps=3, decay_type="rsqrt"), 100)(np.array([0, 2, 3, 15, 99]))
    np.testing.assert_allclose(rates, [1 / 4, 3 / 4, 1, 1 / 2, 1 / 5], rtol=1e-6)


@given(st.integers(1, 63), st.none() | st.integers(0, 1000), st.sampled_from(["cosine", "linear"]))
def test_any_length_of_run_reaches_the_peak_and_wastes_no_step(total, warmup, decay):
    rates = np.asarray(
        schedule(Config(warmup_steps=warmup, decay_type=decay), total)(np.arange(64))
    )
    assert rates[:total].max() == 1
    assert rates[:total].min() > 0
    assert rates[total] == pytest.approx(0, abs=1e-6)


def test_devices_that_share_muon_take_the_same_step():
    shapes = [(6, 6)] * 4 + [(3, 3, 5, 7), (2, 9), (2, 9)]  # split by matrix, by row and by column
    random = np.random.default_rng(0)
    params = {
        str(n): {"kernel": random.standard_normal(s, np.float32)} for n, s in enumerate(shapes)
    }
    config = Config(optimizer=OptimizerConfig(name="muon"))

    def step(mesh):
        optimizer = make_optimizer(config, Layout(), 4, mesh=mesh)
        return jax.jit(lambda x: optimizer.update(x, optimizer.init(x), x))(params)

    assert_close(step(parallel.make_mesh()), step(None), 1e-5)
