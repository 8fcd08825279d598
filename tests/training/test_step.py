import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from tests.helpers import (
    assert_close,
    augmented,
    card_for,
    random_network,
    recipe_for,
    runner_for,
    tiny_job,
)
from vit_jax.config.schema import AugmentConfig, Config
from vit_jax.data.loader import Order
from vit_jax.models.vit import ViTConfig

CARD = card_for(ViTConfig(8, 1, 2))


def test_the_loss_is_smoothed_cross_entropy_on_normalised_pixels():
    network, variables, _ = random_network(CARD.model)
    pixels = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    labels, weights = np.array([4, 0, 2]), np.float32([0.5, 0.5, 0])
    recipe = recipe_for(runner_for(CARD, plain=True), Config(label_smoothing=0.1))
    seeds = np.zeros(3, np.uint32)
    batch = augmented(recipe, {"images": pixels, "labels": labels, "weights": weights})
    assert_close(batch["images"], (pixels / 255 - [0.4, 0.5, 0.6]) / [0.2, 0.3, 0.4], 1e-6)
    logs = log_softmax(jax.jit(network.apply)(variables, batch["images"]), axis=1)
    expected = -(0.9 * logs[range(3), labels] + 0.1 * logs.mean(1)) @ weights
    loss, _, metrics = jax.jit(recipe.objective)(
        variables["params"], {}, {}, batch | {"seeds": seeds}, jax.random.key(0)
    )
    assert loss == pytest.approx(expected, rel=1e-5)
    assert metrics["accuracy"] == (logs.argmax(1) == labels) @ weights


def test_alternating_flips_show_each_image_both_ways_in_two_epochs():
    recipe = recipe_for(runner_for(CARD), Config(augment=AugmentConfig(flip="alternate")))
    pixels = np.broadcast_to(np.arange(8, dtype=np.uint8)[:, None], (12, 8, 8, 3))
    indices, epochs = Order(6, 12, 0).at(0)
    batch = {"images": pixels, "labels": indices, "parity": (indices + epochs) % 2}
    images = np.asarray(augmented(recipe, batch)["images"])
    flipped = images[:, 0, 0, 0] > images[:, 0, -1, 0]
    assert sorted(indices[flipped]) == list(range(6))


def test_the_step_donates_its_state_and_averages_its_weights():
    method = tiny_job(ema=0.15).method
    state = first = method.initial_state()
    average = jax.tree.map(lambda x: np.array(x.copy()), state.params)
    steps = method.steps(state, 0)
    for decay in (0.1, 0.15, 0.15):
        state = next(steps).state
        average = jax.tree.map(
            lambda a, p, d=decay: d * a + (1 - d) * np.array(p), average, state.params
        )
    assert_close(state.weights["params"], average, 1e-6)
    assert first.params["head"]["kernel"].is_deleted()


def test_flops_follow_the_image_size_of_each_step():
    feed = tiny_job(augment__scales=(0.5, 0.75, 1.0), total_steps=10).method.feed
    assert [batch["resolution"][0] for batch in feed.batches(0)] == [14] * 3 + [21] * 3 + [28] * 4

    def by_hand(patches):
        tokens = patches + 1
        return 6 * 16 * (patches * 49 * 16 + tokens * (6 * 16**2 + 2 * tokens * 16) + 16 * 10)

    assert feed.flops(3) == 3 * by_hand(4)
    assert feed.flops(10) == 3 * by_hand(4) + 3 * by_hand(9) + 4 * by_hand(16)

    budget = 7.9 * (by_hand(4) + by_hand(16))  # seven whole steps at each size, and no more
    feed = tiny_job(augment__scales=(0.5, 1.0), total_steps=None, total_flops=budget).method.feed
    assert (feed.total_steps, feed.flops(14)) == (14, 7 * (by_hand(4) + by_hand(16)))


def test_muons_products_count_towards_the_budget():
    """An iteration on an m x n matrix, with m <= n, computes A = X Xᵀ, A A and a product with X."""
    fields = {"model__mlp_dim": 24, "optimizer__muon_steps": 3}
    matrices = [(16, 16)] * 4 + [(16, 24)] * 2
    muon = 3 * sum(2 * (2 * m * m * n + m**3) for m, n in matrices)
    step = tiny_job(**fields).method.feed.flops(1) + muon
    fields |= {"optimizer__name": "muon", "total_steps": None, "total_flops": 100.5 * step}
    feed = tiny_job(**fields).method.feed
    assert (feed.total_steps, feed.flops(100)) == (100, 100 * step)
