import jax
import numpy as np
import pytest
from scipy.special import log_softmax

from tests.helpers import assert_close, problem_without_data, random_network, tiny_trainer
from vit_jax.config.loading import freeze, load_config
from vit_jax.config.models import ViTConfig
from vit_jax.config.schema import AugmentConfig
from vit_jax.data.loader import Batch, Order
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.training.tasks import ImageClassification

PREPROCESSING = Preprocessing(8, 8, (0.2, 0.4, 0.6), (0.5, 0.25, 0.1))


def test_the_loss_is_smoothed_cross_entropy_on_normalised_pixels():
    network, variables, _ = random_network(ViTConfig(8, 1, 2))
    pixels = np.random.default_rng(0).integers(0, 256, (3, 8, 8, 3), np.uint8)
    labels, weights = np.array([4, 0, 2]), np.float32([0.5, 0.5, 0])
    task = ImageClassification(network, PREPROCESSING, AugmentConfig(), 0.1, (8, 8))
    batch = jax.jit(task.prepare)(jax.random.key(0), Batch(pixels, labels, weights))
    assert_close(batch.inputs, (pixels / 255 - PREPROCESSING.mean) / PREPROCESSING.std, 1e-6)
    logs = log_softmax(jax.jit(network.apply)(variables, batch.inputs).logits, axis=1)
    expected = -(0.9 * logs[range(3), labels] + 0.1 * logs.mean(1)) @ weights
    assert jax.jit(task.loss)(variables["params"], {}, batch)[0] == pytest.approx(
        expected, rel=1e-5
    )


def test_alternating_flips_show_each_image_both_ways_in_two_epochs():
    network, _, _ = random_network(ViTConfig(8, 1, 2))
    task = ImageClassification(network, PREPROCESSING, AugmentConfig(flip="alternate"), 0, (8, 8))
    pixels = np.broadcast_to(np.arange(8, dtype=np.uint8)[:, None], (12, 8, 8, 3))
    indices, epochs = Order(6, 12, 0).at(0)
    batch = Batch(pixels, indices, np.ones(12), indices + epochs)
    images = np.asarray(jax.jit(task.prepare)(jax.random.key(0), batch).inputs)
    flipped = images[:, 0, 0, 0] > images[:, 0, -1, 0]
    assert sorted(indices[flipped]) == list(range(6))


def test_the_step_donates_its_state_and_averages_its_weights():
    trainer = tiny_trainer(ema=0.15)
    state = first = trainer.initial_state()
    average = jax.tree.map(lambda x: np.array(x.copy()), state.params)
    steps = trainer.steps(state, trainer.problem.batches(0), 0)
    for decay in (0.1, 0.15, 0.15):
        _, state, _ = next(steps)
        average = jax.tree.map(
            lambda a, p, d=decay: d * a + (1 - d) * np.array(p), average, state.params
        )
    assert_close(state.weights["params"], average, 1e-6)
    assert first.params["head"]["kernel"].is_deleted()


def test_flops_follow_the_image_size_of_each_step():
    problem = tiny_trainer(augment__scales=(0.5, 0.75, 1.0), total_steps=10).problem
    assert [problem.task_at(step).size[0] for step in range(10)] == [14] * 3 + [21] * 3 + [28] * 4

    def by_hand(patches):
        tokens = patches + 1
        return 6 * 16 * (patches * 49 * 16 + tokens * (6 * 16**2 + 2 * tokens * 16) + 16 * 10)

    assert problem.flops(3) == 3 * by_hand(4)
    assert problem.flops(10) == 3 * by_hand(4) + 3 * by_hand(9) + 4 * by_hand(16)


@pytest.mark.parametrize("name", ["vit_cifar", "vit_cifar:conv", "resnet_cifar"])
def test_the_default_recipes_keep_to_their_budget(name):
    config = freeze(load_config(name))
    problem = problem_without_data(config, 32, examples=round(50_000 * (1 - config.val_fraction)))
    assert 0.9e14 < problem.flops(problem.total_steps) <= 1e14
