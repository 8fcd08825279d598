"""Our real training path, a few steps at a time."""

from vit_jax.system import allocator

if __name__ == "__main__":
    allocator.restart_with_huge_pages()  # as `vit-jax` does, before JAX is imported

import atexit
import dataclasses
import functools
import itertools
import tempfile
import time
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import workers
from vit_jax.config.loading import freeze
from vit_jax.fast.arithmetic import Arithmetic
from vit_jax.fast.execution import Execution
from vit_jax.models.tracing import count_flops
from vit_jax.storage.run import Run
from vit_jax.system import hardware, parallel, runtime
from vit_jax.training.builder import Builder
from vit_jax.training.callbacks import Progress
from vit_jax.training.user_code import UserCode


def noise(count: int, side: int) -> dict[str, Any]:
    """Random images in 1,000 classes, for timing models whose real data is not at hand."""
    images = np.random.default_rng(0).integers(0, 256, (count + 1, side, side, 3), np.uint8)
    labels = 999 - np.arange(count + 1) % 1000
    return {"train": (images[:-1], labels[:-1]), "test": (images[-1:], labels[-1:])}


class Contender:
    def __init__(self, fields: dict[str, Any]) -> None:
        runtime.configure()
        self.config = config = freeze(fields)
        data = noise(4 * config.batch, config.image_size) if config.dataset == "noise" else None
        self.job = Builder(config, user=UserCode(data=data)).job()
        self.folder = tempfile.TemporaryDirectory()
        self.runner, self.feed = self.job.evaluator.runner, self.job.method.feed
        self.state, progress = self.job.method.initial_state(), Progress()
        progress.start_clock(time.monotonic())
        self.steps = self.job.method.loop(Run(self.folder.name), self.state, progress)
        atexit.register(self.steps.close)

    def describe(self) -> dict[str, Any]:
        pixels = self.feed.examples * np.prod(self.runner.card.preprocessing.shape)
        card, precision = self.runner.card, self.runner.execution.precision
        needed = functools.partial(Execution(card.layout).apply, card.network)
        return {
            "jax": jax.__version__,
            "precision": precision,
            "devices": parallel.describe(self.runner.mesh),
            "flops_per_image": self.feed.flops(1) // self.config.batch,
            "needed_flops": 3 * count_flops(needed, card.shapes, *card.example()),  # no unread rows
            "dataset_megabytes": pixels / 1e6,
            "peak_flops": hardware.peak_rate(tuple(self.runner.mesh.devices), precision),
        }

    def lowered(self) -> str:
        return self.job.method.trainer.trace(self.feed.largest_batch()).lower().as_text()

    def speed(self, steps: int) -> float:
        """Images per second through the whole loop: loader, step and logging."""
        start = time.perf_counter()
        for step in itertools.islice(self.steps, steps):
            self.state = step.state
        jax.block_until_ready(self.state)
        return steps * self.config.batch / (time.perf_counter() - start)

    def bare_speed(self, steps: int) -> float:
        """Images per second through the compiled step alone, on one batch."""
        step, batch = self.job.method.trainer.step, next(self.feed.batches(0))
        state = jax.block_until_ready(jax.tree.map(jnp.copy, self.state))
        start = time.perf_counter()
        for _ in range(steps):
            state, _ = step(state, batch)
        jax.block_until_ready(state)
        return steps * self.config.batch / (time.perf_counter() - start)

    def matmul_rate(self, side: int) -> float:
        """FLOP/s of a large product on each device, in the type that training uses."""
        mesh = self.runner.mesh
        shape, dtype = (mesh.size, side, side), self.runner.execution.dtype
        if jnp.issubdtype(dtype, jnp.integer):  # which only the C kernels have
            x = jax.random.normal(jax.random.key(0), (mesh.size * side, side))
            dense, rows = Arithmetic.of(dtype, uses_c=True).matmul, parallel.by_example(mesh)
            specs = {"in_specs": rows.spec, "out_specs": rows.spec, "check_vma": False}
            square = jax.jit(jax.shard_map(lambda x: dense(x, x), mesh=mesh, **specs))
            x = jax.device_put(x, rows)
            return workers.best_rate(lambda: square(x).block_until_ready(), 2 * side * x.size)
        matrices = jax.random.normal(jax.random.key(0), shape, dtype)
        matrices = jax.device_put(matrices, parallel.by_example(mesh))
        square = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=jnp.float32))
        return workers.best_rate(
            lambda: square(matrices).block_until_ready(), 2 * side * matrices.size
        )

    def for_torch(self, folder: str) -> dict[str, Any]:
        """Writes our splits into `folder`, and describes the same job for the PyTorch worker."""
        config, card = self.config, self.runner.card
        arrays = {}
        for name, source in vars(self.job.splits).items():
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
        batches = list(itertools.islice(self.feed.batches(0), steps))
        for batch in {batch["source"].shape: batch for batch in batches}.values():
            self.job.method.trainer.step(jax.tree.map(jnp.copy, self.state), batch)
        np.savez(Path(folder, "data.npz"), *(np.stack([b["source"], b["target"]]) for b in batches))
        return {
            **dataclasses.asdict(self.config),
            "data": str(Path(folder, "data.npz")),
            "subwords": len(self.runner.card.vocabulary),
        }


if __name__ == "__main__":
    workers.serve(Contender)
