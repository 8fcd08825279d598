"""Fast paths. Each computes the same function as the plain `Kernels`, and a test shows it."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax.sharding import Mesh

from vit_jax.config.models import ModelConfig, ViTConfig
from vit_jax.fast.chunks import part_count
from vit_jax.fast.cpu import CpuKernels, LeanCpuKernels
from vit_jax.fast.gpu import CudnnKernels, has_cudnn_attention
from vit_jax.models.kernels import Kernels
from vit_jax.system import parallel, runtime

_CACHED_FLOATS = 110_000  # one activation of a micro-batch, so that a layer stays in cache


@dataclasses.dataclass(frozen=True)
class Execution:
    """How to run a network on some hardware."""

    kernels: Kernels
    per_device: bool = False  # under shard_map, instead of letting the compiler split the batch
    micro_batch: int = 2**31  # the most examples that one device takes at a time
    compiler_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def micro_batches(self, examples: int) -> int:
        return part_count(examples, self.micro_batch)


def choose(
    mesh: Mesh,
    model: ModelConfig,
    image_size: tuple[int, int],
    dtype: str = "auto",
    remat: bool = False,
) -> Execution:
    """For an image model."""
    if isinstance(model, ViTConfig):
        floats, kind = math.prod(model.grid_for(*image_size)) * model.width, CpuKernels
    else:
        # The last stages read all their filters for few positions, so they want larger parts.
        fewer = 512 if model.stem == "imagenet" else 8
        floats = max(1, math.prod(image_size) * model.stage_widths[0] // fewer)
        kind = LeanCpuKernels if model.stage_widths[0] >= 64 else CpuKernels
    return for_hardware(mesh, dtype, remat, kind, max(1, _CACHED_FLOATS // floats))


def for_hardware(
    mesh: Mesh,
    dtype: str,
    remat: bool,
    cpu_kernels: type[CpuKernels] = CpuKernels,
    cpu_micro_batch: int = 2**31,
) -> Execution:
    platform = parallel.platform(mesh)
    if dtype == "auto":
        capability = float(getattr(mesh.devices.flat[0], "compute_capability", 8))
        dtype = "float32" if platform == "cpu" or capability < 8 else "bfloat16"
    if platform != "cpu":
        kind = CudnnKernels if dtype == "bfloat16" and has_cudnn_attention(mesh) else Kernels
        return Execution(kind(jnp.dtype(dtype), remat, skip_unread_rows=True))

    if dtype != "float32":
        return Execution(Kernels(jnp.dtype(dtype), remat, skip_unread_rows=True))
    # The default schedule starts every independent operation early, which doubles the memory.
    options: dict[str, Any] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    if mesh.size >= runtime.cores():  # every core has a device, so threads only get in the way
        options["xla_cpu_multi_thread_eigen"] = False
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    kernels = cpu_kernels(jnp.dtype(dtype), remat, skip_unread_rows=True)
    return Execution(kernels, True, cpu_micro_batch, options)
