"""Our real training path, a few steps at a time."""

from vit_jax.system import allocator

if __name__ == "__main__":
    allocator.restart_with_huge_pages()  # as `vit-jax` does, before JAX is imported

import atexit
import dataclasses
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workers
from vit_jax.cli.train import open_problem
from vit_jax.config.loading import freeze
from vit_jax.data import catalog
from vit_jax.data.source import ArraySource, Dataset
from vit_jax.storage.run import Run
from vit_jax.system import parallel
from vit_jax.training.loop import Loop, Notes
from vit_jax.training.trainer import Trainer


class Noise:
    """A dataset of random images, for timing models whose real data is not at hand."""

    def __init__(self, count: int, side: int) -> None:
        random = np.random.default_rng(0)
        images = random.integers(0, 256, (count, side, side, 3), np.uint8)
        self.source = ArraySource(images, random.integers(0, 1000, count, np.int32))

    def open(self) -> Dataset:
        names, shape = tuple(map(str, range(1000))), self.source.images.shape[1:]
        return Dataset(names, shape, ("train", "test"), lambda split: self.source)


class Contender:
    def __init__(self, fields: dict[str, Any]) -> None:
        self.config = config = freeze(fields)
        if config.dataset == "noise":
            catalog.BUILT_IN["noise"] = Noise(4 * config.batch, config.image_size)
        self.problem = open_problem(config)
        self.trainer, self.folder = Trainer(self.problem), tempfile.TemporaryDirectory()
        self.state = self.trainer.initial_state()
        loop = Loop(self.trainer, Run(self.folder.name), Notes(), time.monotonic())
        self.steps = loop.steps(self.state)
        atexit.register(self.steps.close)

    def describe(self) -> dict[str, Any]:
        problem = self.problem
        pixels = len(problem.splits.train) * np.prod(problem.card.preprocessing.shape)
        return {
            "jax": jax.__version__,
            "devices": parallel.describe(problem.mesh),
            "flops_per_image": problem.flops(1) // self.config.batch,
            "dataset_megabytes": pixels / 1e6,
        }

    def speed(self, steps: int) -> float:
        """Images a second through the whole loop: loader, step and logging."""
        start = time.perf_counter()
        for state in itertools.islice(self.steps, steps):
            self.state = state
        jax.block_until_ready(self.state)
        return steps * self.config.batch / (time.perf_counter() - start)

    def bare_speed(self, steps: int) -> float:
        """Images a second through the compiled step alone, on one batch."""
        step, batch = self.trainer.compiled(self.problem.task_at(0)), next(self.problem.batches(0))
        state = jax.block_until_ready(jax.tree.map(jnp.copy, self.state))
        start = time.perf_counter()
        for _ in range(steps):
            state, _ = step(state, batch)
        jax.block_until_ready(state)
        return steps * self.config.batch / (time.perf_counter() - start)

    def matmul_rate(self) -> float:
        """FLOP/s of a large product on each device, in the type that training uses."""
        problem = self.problem
        side = 2048 if parallel.platform(problem.mesh) == "cpu" else 8192
        shape, dtype = (problem.mesh.size, side, side), problem.execution.kernels.dtype
        matrices = jax.random.normal(jax.random.key(0), shape, dtype)
        matrices = jax.device_put(matrices, parallel.by_example(problem.mesh))
        square = jax.jit(lambda x: x @ x)
        return workers.best_rate(
            lambda: square(matrices).block_until_ready(), 2 * side * matrices.size
        )

    def for_torch(self, folder: str) -> dict[str, Any]:
        """Writes our splits into `folder`, and describes the same job for the PyTorch worker."""
        config, card = self.config, self.problem.card
        arrays = {}
        for name, source in vars(self.problem.splits).items():
            arrays[f"{name}_images"], arrays[f"{name}_labels"] = source.read(np.arange(len(source)))
        np.savez(Path(folder, "data.npz"), **arrays)
        return {
            "data": str(Path(folder, "data.npz")),
            "model": vars(config.model),
            "classes": len(card.class_names),
            "mean": card.preprocessing.mean,
            "std": card.preprocessing.std,
            "crop": config.augment.crop,
            **{
                n: getattr(config, n)
                for n in ("batch", "base_lr", "weight_decay", "label_smoothing")
            },
        }

    def text_for_torch(self, folder: str, steps: int) -> dict[str, Any]:
        """Writes our first batches into `folder`, and compiles the step for their shapes."""
        batches = list(itertools.islice(self.problem.batches(0), steps))
        for batch in {batch.inputs.shape: batch for batch in batches}.values():
            self.trainer.compiled(self.problem.task_at(0))(
                jax.tree.map(jnp.copy, self.state), batch
            )
        np.savez(Path(folder, "data.npz"), *(np.stack([b.inputs, b.targets]) for b in batches))
        return {
            **dataclasses.asdict(self.config),
            "data": str(Path(folder, "data.npz")),
            "subwords": len(self.problem.card.vocabulary),
        }


if __name__ == "__main__":
    workers.serve(Contender)
