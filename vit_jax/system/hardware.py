"""What accelerators can do, from their makers' data sheets, and what a device is measured to do."""

import contextlib
import dataclasses
import functools
import os
import re
import subprocess
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from vit_jax.system import runtime
from vit_jax.system.errors import UserError, suggestion

_OLDEST_FOR_CUDA_13 = 580, 7.5  # the driver, and the compute capability
_REPEATS = 20  # of the product that measures a peak


@dataclasses.dataclass(frozen=True)
class Accelerator:
    """One device, as JAX counts them: a TPU v2 or v3 chip is two."""

    name: str
    platform: str
    gigabytes: int
    teraflops: float  # of dense products in bfloat16; or in float32, where it has no bfloat16
    kind: str  # a pattern for JAX's `device_kind`
    has_bfloat16: bool = True

    @property
    def usable_bytes(self) -> int:
        """Returns the memory that JAX uses by default, which on a GPU is three quarters."""
        return int(self.gigabytes * 1e9 * (0.75 if self.platform == "gpu" else 1))


ACCELERATORS = (
    Accelerator("T4", "gpu", 16, 8.1, r"\bT4\b", has_bfloat16=False),
    Accelerator("V100", "gpu", 16, 15.7, r"V100", has_bfloat16=False),
    Accelerator("L4", "gpu", 24, 121, r"\bL4\b"),
    Accelerator("A10", "gpu", 24, 125, r"\bA10\b"),
    Accelerator("L40S", "gpu", 48, 362, r"L40S"),
    Accelerator("RTX-3090", "gpu", 24, 71, r"RTX 3090$"),
    Accelerator("RTX-4090", "gpu", 24, 165, r"RTX 4090$"),
    Accelerator("G4", "gpu", 96, 500, r"RTX PRO 6000 Blackwell"),  # as Colab calls it
    Accelerator("A100-80GB", "gpu", 80, 312, r"A100.*80GB"),
    Accelerator("A100", "gpu", 40, 312, r"\bA100"),
    Accelerator("H100-PCIe", "gpu", 80, 756, r"H100 PCIe"),
    Accelerator("H100", "gpu", 80, 989, r"H100 80GB HBM3"),
    Accelerator("H200", "gpu", 141, 989, r"\bH200$"),
    Accelerator("B200", "gpu", 180, 2250, r"\bB200"),
    Accelerator("TPU-v2", "tpu", 8, 22.5, r"TPU v2"),
    Accelerator("TPU-v3", "tpu", 16, 61.5, r"TPU v3"),
    Accelerator("TPU-v4", "tpu", 32, 275, r"TPU v4$"),
    Accelerator("TPU-v5e", "tpu", 16, 197, r"TPU v5( lite|e)"),
    Accelerator("TPU-v5p", "tpu", 95, 459, r"TPU v5p?$"),
    Accelerator("TPU-v6e", "tpu", 32, 918, r"TPU v6( lite|e)"),
)


def accelerator_named(name: str) -> Accelerator:
    """Returns the accelerator for a name like `h100`, `NVIDIA H100`, `A100 40GB` or `v5e`."""

    def plain(text: str) -> str:
        return re.sub(r"nvidia|tesla|geforce|rtx|tpu|sxm\d?|[\W_]", "", text.lower())

    for known in ACCELERATORS:
        if plain(name) in (plain(known.name), f"{plain(known.name)}{known.gigabytes}gb"):
            return known
    advice = suggestion(name, [known.name for known in ACCELERATORS])
    raise UserError(f"--accelerator: {name!r} is not known. {advice}")


def has_bfloat16(accelerator: Any) -> bool:
    """Whether the device computes in bfloat16 natively.

    NVIDIA's compute capability is a number, AMD's is a name such as `gfx942`, and TPUs have none.
    """
    capability = str(getattr(accelerator, "compute_capability", 8))
    if amd := re.match(r"gfx([0-9a-f]+)", capability):
        number = int(amd[1], 16)
        return number in (0x908, 0x90A) or 0x940 <= number < 0x1000 or number >= 0x1100
    return float(capability) >= 8


@functools.cache
def peak_rate(devices: tuple[Any, ...], dtype: str) -> float:
    """Returns the devices' total peak FLOP/s, from the data sheet or by timing a large matmul."""
    if dtype in ("int16", "int8"):  # which XLA lacks. A vector holds more of them than of float32.
        return peak_rate(devices, "float32") * 4 / np.dtype(dtype).itemsize
    for known in ACCELERATORS:
        is_listed = known.has_bfloat16 == (dtype == "bfloat16")
        if is_listed and re.search(known.kind, devices[0].device_kind):
            return len(devices) * known.teraflops * 1e12
    own = [device for device in devices if device.process_index == jax.process_index()]
    side = 768 if devices[0].platform == "cpu" else 4096
    matrix = np.random.default_rng(0).standard_normal((side, side)).astype(jnp.dtype(dtype))
    matrices = [jax.device_put(matrix, device) for device in own]
    square = jax.jit(lambda x: jnp.matmul(x, x, preferred_element_type=jnp.float32))
    jax.block_until_ready([*map(square, matrices)])  # compiles it
    durations, cpu_began = [], time.process_time()
    for _ in range(_REPEATS):
        began = time.perf_counter()
        jax.block_until_ready([*map(square, matrices)])
        durations.append(time.perf_counter() - began)
    seconds = min(durations)
    if devices[0].platform == "cpu" and (cpu_seconds := time.process_time() - cpu_began):
        # Other programs stretch the clock's time, but not the CPU time that the products take.
        seconds = min(seconds, cpu_seconds / _REPEATS / runtime.cores())
    return len(devices) * 2 * side**3 / seconds


def unused_gpu() -> str | None:
    """Returns a warning if the machine has an NVIDIA GPU but JAX uses the CPU, or else None."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if jax.default_backend() != "cpu" or is_hidden or os.environ.get("JAX_PLATFORMS") == "cpu":
        return None
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    with contextlib.suppress(OSError, ValueError, IndexError, subprocess.SubprocessError):
        first = subprocess.check_output(query, text=True, timeout=10).splitlines()[0]
        name, driver, capability = first.split(", ")
        least_driver, least_capability = _OLDEST_FOR_CUDA_13
        is_new = int(driver.split(".")[0]) >= least_driver and float(capability) >= least_capability
        extra = "cuda" if is_new else "cuda12"
        return (
            f"THIS RUNS ON THE CPU, although the machine has a GPU: {name}, with driver {driver}. "
            f'Install the `{extra}` extra, by `pip install ".[{extra}]"` or with '
            f"VIT_JAX_EXTRAS={extra} for launch/run.sh. JAX_PLATFORMS=cpu silences this."
        )
    return None
