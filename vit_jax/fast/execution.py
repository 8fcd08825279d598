"""Chooses how to run a network on some hardware, and runs it that way."""

import contextlib
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jaxtyping import Array, UInt32

from vit_jax.fast import cpu, gpu, layers, native
from vit_jax.fast.arithmetic import Arithmetic
from vit_jax.fast.products import part_count
from vit_jax.models import auxiliary
from vit_jax.models.card import Card
from vit_jax.models.family import Layout
from vit_jax.models.tracing import Tree, has_interceptors, is_inside
from vit_jax.system import hardware, parallel, runtime

# A part of a batch should keep a layer's output in cache, and give each product enough rows.
_CACHED_FLOATS = 110_000
_ROWS = 512
_QUICK_TO_RUN = 20_000_000  # random numbers, which unoptimised code draws in about two seconds
_LARGE_MAPS = 64 * 400_000  # floats from one device's convolutions; beyond them, memory is tight


@dataclasses.dataclass(frozen=True)
class Execution:
    """The precision, kernels and micro-batches to run with. The defaults run the plain model."""

    layout: Layout = dataclasses.field(default_factory=Layout)
    # The precision of training's products; weights and statistics stay float32.
    dtype: Any = jnp.float32
    evaluation_dtype: Any = jnp.float32
    remat: bool = False  # whether each block is recomputed in the backward pass
    # The floats in one example's feature maps. If they are many, blocks recompute cheap values.
    stored_maps: int = 0
    examples_apart: bool = True  # see `Family.treats_examples_apart`
    per_device: bool = False  # whether it runs under shard_map, with the CPU's kernels
    uses_c: bool = False  # whether those include the C kernels, where they can be built
    micro_batch: int = 2**31  # the most examples that one device takes at a time
    whole_batch_loss: bool = False  # whether the loss looks across examples: no micro-batches
    example_size: int = 1  # the size of the usual input, which `micro_batch` is meant for
    fixed_statistics: bool = False  # whether BatchNorm keeps its stored statistics in training
    gpus: Mesh | None = None  # the devices, if the GPU kernels are used
    compiler_options: dict[str, Any] = dataclasses.field(default_factory=dict)  # XLA's options

    @property
    def precision(self) -> str:
        return jnp.dtype(self.dtype).name

    def micro_batches(self, inputs: Array) -> int:
        """Returns the number of micro-batches to cut the inputs into. Smaller inputs need fewer."""
        return part_count(len(inputs), self.micro_batch * self.example_size // inputs[0].size)

    def apply(self, network: nn.Module, variables: Tree, *inputs: Any, **options: Any) -> Any:
        """Returns `network.apply(variables, *inputs, train=False, **options)`, computed faster."""
        # Unless they are told otherwise, GPUs and TPUs round the operands of float32 products.
        is_exact = self.evaluation_dtype != jnp.bfloat16 and not self.per_device
        precision = jax.default_matmul_precision("highest" if is_exact else None)
        shortcuts = self._shortcuts(options)
        with precision, _intercepting(*shortcuts, *self._kernels(self.evaluation_dtype)):
            return network.apply(variables, *inputs, train=False, **options)

    def train(
        self,
        network: nn.Module,
        variables: Tree,
        *inputs: Any,
        seeds: UInt32[Array, " batch"],
        **options: Any,
    ) -> tuple[Any, Tree]:
        """Returns the output in training mode, and the new collections other than `params`.
        Among them are the auxiliary losses of this call alone.

        Args:
          seeds: one for each example, for dropout.
        """
        interceptors: list[Callable] = [*self._shortcuts(options)]
        if self.per_device:
            interceptors.append(layers.batch_axis)
        is_fixed = (lambda path: True) if self.fixed_statistics else self.layout.is_fixed
        interceptors.insert(0, layers.fixed_statistics(is_fixed))
        keys = {}
        if self.examples_apart:
            interceptors.append(layers.from_seeds(seeds))
        else:
            keys["params"] = jax.random.key(seeds[0])  # Flax's stand-in for any stream of keys
        is_large = self.stored_maps * len(seeds) > _LARGE_MAPS
        if (self.remat or is_large) and not has_interceptors():  # which would see each block twice
            policy = None if self.remat else cpu.KEEP_COSTLY
            interceptors.append(layers.recomputed(self.layout.blocks, policy))
        elif self.gpus and not has_interceptors():  # recomputing an activation beats storing it
            mlps = [(*block, "mlp") for block in self.layout.blocks]
            interceptors.append(layers.recomputed(mlps, gpu.KEEP_PRODUCTS))
        variables = auxiliary.without_losses(variables)
        mutable = [name for name in (*variables, *auxiliary.COLLECTIONS) if name != "params"]
        with _intercepting(*interceptors, *self._kernels(self.dtype)):
            return network.apply(
                variables, *inputs, train=True, rngs=keys, mutable=mutable, **options
            )

    def on_whole_batch(self, loss: Callable[..., Array]) -> Callable[..., Array]:
        """Returns a per-example loss that sees the examples of all devices, if it needs to."""
        if not (self.whole_batch_loss and self.per_device):
            return loss

        def own_rows(*arrays: Array) -> Array:
            losses = loss(*jax.lax.all_gather(arrays, parallel.AXIS, tiled=True))
            return losses.reshape(-1, len(arrays[0]))[jax.lax.axis_index(parallel.AXIS)]

        return own_rows

    def _shortcuts(self, options: Mapping[str, Any]) -> Iterator[Callable]:
        """Yields the interceptors that skip work which the head does not read.

        A call of another method, such as `features`, gets none, since it may need every token.
        """
        if self.layout.first_token_only and "method" not in options:
            yield layers.first_token_only(self.layout.first_token_only)

    def _kernels(self, dtype: Any) -> Iterator[Callable]:
        if self.per_device:
            yield cpu.interceptor(Arithmetic.of(dtype, self.uses_c))
        elif dtype == jnp.bfloat16:  # the activations take it too
            yield layers.in_dtype(dtype, but=self.layout.head)
        if self.gpus:
            yield functools.partial(gpu.intercept, mesh=self.gpus)


def choose(
    card: Card, mesh: Mesh, dtype: str = "auto", remat: bool = False, whole_batch: bool = False
) -> Execution:
    """Returns the fastest way to run the card's network on these devices.

    Args:
      whole_batch: whether the caller looks across examples, so that no batch may be cut into parts.
    """
    examples_apart = not whole_batch and card.treats_examples_apart
    dtype = _available_precision(dtype, mesh, examples_apart)
    execution = Execution(card.layout, jnp.dtype(dtype), remat=remat, examples_apart=examples_apart)
    if parallel.platform(mesh) != "cpu":
        return dataclasses.replace(
            execution, gpus=mesh if parallel.platform(mesh) == "gpu" else None
        )
    if not execution.examples_apart:
        return execution

    # The default schedule starts every independent operation early, which doubles the memory.
    options: dict[str, Any] = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}
    if "avx512_bf16" in runtime.cpu_features():  # older AVX-512 cores slow down on wide vectors
        options["xla_cpu_prefer_vector_width"] = 512
    if mesh.size >= runtime.cores():  # every core has a device, so threads only get in the way
        options["xla_cpu_multi_thread_eigen"] = False
        options["xla_disable_hlo_passes"] = "cpu-parallel-task-assigner"
    return dataclasses.replace(
        execution,
        uses_c=_suits_c(mesh),
        stored_maps=_stored_maps(card),
        per_device=True,
        micro_batch=_micro_batch(card),
        example_size=card.example()[0].size,
        compiler_options=options,
    )


def jit_for_one_call(function: Callable, size: int, **options: Any) -> Callable:
    """Returns `jax.jit(function)`, tuned for a function that computes `size` numbers only once.

    On a CPU, optimising the code that draws a small model's weights takes far longer than running
    it without any optimisation.
    """
    is_small = size <= _QUICK_TO_RUN and jax.default_backend() == "cpu"
    tuning = {"xla_backend_optimization_level": 0} if is_small else {}
    return jax.jit(function, compiler_options=tuning, **options)


def _available_precision(wanted: str, mesh: Mesh, examples_apart: bool) -> str:
    """Returns what `config.dtype` comes to on these devices. Only the C kernels have integers."""
    if wanted in ("float32", "bfloat16"):
        return wanted
    if parallel.platform(mesh) != "cpu":
        is_rounded = wanted != "int16" and hardware.has_bfloat16(mesh.devices.flat[0])
        return "bfloat16" if is_rounded else "float32"
    if not examples_apart or jax.process_count() > 1:  # hosts with different CPUs must agree
        return "float32"
    features = runtime.cpu_features()
    prefers_amx = "amx_bf16" in features and wanted != "int16"  # which only XLA can use
    if not prefers_amx and _suits_c(mesh) and native.kernels():
        return "int16" if wanted == "auto" else wanted
    return "bfloat16" if wanted != "int16" and {"avx512_bf16", "amx_bf16"} & features else "float32"


def _suits_c(mesh: Mesh) -> bool:
    """A C kernel has one thread, so it suits a machine with about as many devices as cores."""
    return 2 * mesh.size >= runtime.cores() and jax.process_count() == 1


def _micro_batch(card: Card) -> int:
    """Returns the size of a micro-batch that stays in cache and gives each product enough rows.

    Layers with one row per example, such as the head, cost too little to count.
    """
    shapes = [layer.shape for layer in card.survey.layers if layer.is_product]
    shapes = [shape for shape in shapes if math.prod(shape[:-1]) > 1] or [(1, 1)]
    floats = statistics.median_low(map(math.prod, shapes))
    rows = min(math.prod(shape[:-1]) for shape in shapes)
    return max(1, _CACHED_FLOATS // floats, _ROWS // rows)


def _stored_maps(card: Card) -> int:
    """Returns the floats in one example's convolution outputs, or 0 without BatchNorm.

    BatchNorm takes a device's whole batch at once, so all of its feature maps are stored.
    """
    inner = [x for x in card.survey.layers if any(is_inside(x.path, b) for b in card.layout.blocks)]
    floats = sum(math.prod(layer.shape) for layer in inner if issubclass(layer.type, nn.Conv))
    return floats if "batch_stats" in card.shapes else 0


@contextlib.contextmanager
def _intercepting(*interceptors: Callable) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for interceptor in interceptors:
            stack.enter_context(nn.intercept_methods(interceptor))
        yield
