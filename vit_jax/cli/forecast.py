"""`vit-jax plan --accelerator`: memory and time on devices that are not at hand."""

import bisect
import dataclasses
import math
from collections.abc import Callable, Iterable

import jax.numpy as jnp
from humanfriendly import format_timespan

from vit_jax.config.schema import Config
from vit_jax.fast.execution import Execution
from vit_jax.system.hardware import Accelerator
from vit_jax.tasks.task import Task
from vit_jax.training import footprint
from vit_jax.training.descent import Schedule, Trainer

_SHARES_OF_PEAK = 0.45, 0.2  # of a well-fed large model, and of a small one
_SHORTEST_STEP = 0.002  # seconds, for launching its kernels
_PHOTOS_PER_CORE = 400  # each second: see "Loading photos" in docs/performance.md


@dataclasses.dataclass(frozen=True)
class Target:
    accelerator: Accelerator
    devices: int

    def precision(self, config: Config) -> str:
        best = "bfloat16" if self.accelerator.has_bfloat16 else "float32"
        return best if config.dtype == "auto" else config.dtype

    def line(self, config: Config) -> str:
        sharded = ", state sharded" * (config.sharding == "fsdp")
        name = f"{self.accelerator.name} with {self.accelerator.gigabytes} GB"
        return f"Device    {self.devices} x {name}{sharded}, {self.precision(config)}"

    def plan(self, task: Task, schedule: Schedule, memory: int | None) -> dict:
        config, memory = task.config, memory or self.accelerator.usable_bytes
        task.runner.execution = Execution(
            task.runner.card.layout, jnp.dtype(self.precision(config))
        )
        trainer = Trainer(config, task.runner, task, schedule.total_steps)
        has_cudnn = self.accelerator.platform == "gpu" and self.accelerator.has_bfloat16
        usage = footprint.estimate(trainer, schedule.largest_batch(), self.devices, has_cudnn)
        share = max(1, round(config.batch / self.devices))
        parts = fewest_parts(share, lambda parts: usage.at(share, parts)["total"] <= memory)
        most = bisect.bisect(range(1, 2**24), memory, key=lambda n: usage.at(n, 1)["total"])

        flops = schedule.flops(schedule.total_steps) / schedule.total_steps
        flops *= 4 / 3 if config.remat else 1  # the forward pass runs twice
        steps = [max(_SHORTEST_STEP, flops / (x * self._peak(config))) for x in _SHARES_OF_PEAK]
        return {
            "accelerator": self.accelerator.name,
            "memory": memory,
            "bytes_per_device": usage.at(share, parts or config.accum_steps),
            "batch": share * self.devices,
            "accum_steps": parts,
            "largest_batch": most * self.devices,
            "examples_per_second": [round(config.batch / x) for x in reversed(steps)],
            "seconds": [x * schedule.total_steps for x in steps] if schedule.examples else None,
        }

    def explain(self, plan: dict, config: Config, unit: str) -> list[str]:
        slow, fast = plan["examples_per_second"]
        seconds = plan["seconds"] or [1e6 / max(1, speed) for speed in (fast, slow)]
        times = _span(format_timespan(math.ceil(x), max_units=2) for x in seconds)
        high, low = _SHARES_OF_PEAK
        lines = [
            f"Time      {times}{'' if plan['seconds'] else f' for a million {unit}'}, "
            f"at {_span((f'{slow:,}', f'{fast:,}'))} {unit} per second",
            f"Batch     up to {plan['largest_batch']:,} fits without accumulation",
        ]
        if config.augment.resized_crop < 1:
            cores = math.ceil(fast / _PHOTOS_PER_CORE)
            lines.append(
                f"Loader    up to {cores:,} cores in all, at {_PHOTOS_PER_CORE} photos each"
            )
        return [
            *lines,
            "",
            "These are estimates, and have not been checked on such a device. They assume",
            f"- {low:.0%} to {high:.0%} of a peak of {self._peak(config) / 1e12:,.0f} TFLOP/s, "
            f"{1000 * _SHORTEST_STEP:.0f} ms or more per step, and a loader that keeps up;",
            "- no time for compiling, validating or saving;",
            "- that the operands and results of the forward products are stored, with "
            f"{footprint.MARGIN - 1:.0%} on top;",
            "- that JAX takes three quarters of a GPU's memory, unless --memory says otherwise.",
        ]

    def _peak(self, config: Config) -> float:
        """Newer devices run float32 products at about half the rate, by rounding the operands."""
        is_halved = self.accelerator.has_bfloat16 and self.precision(config) == "float32"
        return self.devices * self.accelerator.teraflops * 1e12 / (2 if is_halved else 1)


def fewest_parts(examples: int, fits: Callable[[int], bool]) -> int | None:
    """One part is tried apart: it holds no sum of gradients, so it can need less than two."""
    choices = [parts for parts in range(2, examples + 1) if examples % parts == 0]
    if fits(1):
        return 1
    first = bisect.bisect_left(choices, True, key=fits)
    return choices[first] if first < len(choices) else None


def _span(ends: Iterable[str]) -> str:
    """A single value, where both ends read the same."""
    return " to ".join(dict.fromkeys(ends))
