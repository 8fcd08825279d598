import json
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
from jax.sharding import AxisType, Mesh
from PIL import Image

from tests import tiny
from vit_jax.cli.train import open_problem
from vit_jax.config.loading import freeze
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.source import Splits
from vit_jax.models.kernels import Kernels
from vit_jax.models.network import Network
from vit_jax.storage.card import ModelCard
from vit_jax.system.parallel import AXIS, make_mesh
from vit_jax.training.images import ImageProblem
from vit_jax.training.trainer import Trainer

ROOT = Path(__file__).parents[1]
TINY = ROOT / "tests" / "tiny.py"


def tiny_config(kind="vit", **fields):
    """Nested fields are written with two underscores: `model__depth=2`."""
    config = tiny.get_config(kind)
    config.update_from_flattened_dict({k.replace("__", "."): v for k, v in fields.items()})
    return config


def tiny_trainer(kind="vit", **fields):
    return Trainer(open_problem(freeze(tiny_config(kind, **fields))))


def first_devices(count):
    return Mesh(np.array(jax.devices()[:count]), (AXIS,), axis_types=(AxisType.Auto,))


def problem_without_data(config, side, classes=10, examples=50_000, mesh=None):
    """For what follows from shapes alone."""
    names, neutral = tuple(map(str, range(classes))), (0.5,) * 3
    card = ModelCard(config.model, names, Preprocessing(side, side, neutral, neutral))
    return ImageProblem(config, mesh or make_mesh(), card, Splits(*[range(examples)] * 3))


def start(*words, **options):
    """Starts the real command line in a process of its own."""
    command = [sys.executable, "-m", "vit_jax.main", *map(str, words)]
    options = {"cwd": ROOT, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen(command, text=True, **options)


def rows(workdir):
    return [json.loads(line) for line in (workdir / "metrics.jsonl").read_text().splitlines()]


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def random_network(config, shape=(8, 8, 3), classes=5, batch=4, kernels=None):
    """A network, random variables for it, and images."""
    random = np.random.default_rng(0)
    network = Network(config, classes, shape[:2], kernels or Kernels())
    images = random.standard_normal((batch, *shape), np.float32)
    return network, random_variables(network, images, random=random), images


def random_variables(network, *inputs, random=None):
    """All are random, so that no zero hides a fault."""
    random = random or np.random.default_rng(0)

    def draw(path, leaf):
        if path[-1].key in ("scale", "variance"):
            return random.uniform(0.5, 1.5, leaf.shape).astype(np.float32)
        inputs = leaf.size / leaf.shape[-1] if path[-1].key in ("kernel", "filters") else 10
        return (random.standard_normal(leaf.shape) / np.sqrt(inputs)).astype(np.float32)

    return jax.tree.map_with_path(draw, jax.eval_shape(network.init, jax.random.key(0), *inputs))


def assert_close(actual, expected, tolerance=1e-4):
    """Within `tolerance` of the largest expected value, over whole trees."""
    scale = max(float(np.abs(leaf).max()) for leaf in jax.tree.leaves(expected))
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=0, atol=tolerance * scale),
        actual,
        expected,
    )


def assert_identical(actual, expected):
    jax.tree.map(np.testing.assert_array_equal, actual, expected)


def write_photo(path, seed, colour=(128, 128, 128), kind=None, size=(40, 36)):
    """A smooth random picture around a colour."""
    coarse = np.random.default_rng(seed).integers(-50, 50, (6, 6, 3)) + colour
    path.parent.mkdir(parents=True, exist_ok=True)
    image = Image.fromarray(coarse.clip(0, 255).astype(np.uint8))
    image.resize(size, Image.Resampling.BICUBIC).save(path, kind)
    return path


def write_script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)
