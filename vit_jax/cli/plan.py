"""`vit-jax plan`."""

import bisect
import dataclasses
import functools
import json
import logging
import math
from collections.abc import Callable, Mapping

import jax
from humanfriendly import format_size
from jax.sharding import Mesh

from vit_jax.api.distilling import with_teachers_data
from vit_jax.api.training import located, set_up
from vit_jax.config.loading import freeze, load_config
from vit_jax.config.schema import Config
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.models.card import Card, ImageCard
from vit_jax.models.family import ImageFamily
from vit_jax.run import summary
from vit_jax.system import parallel, runtime, terminal
from vit_jax.system.errors import DataUnavailable, UserError
from vit_jax.tasks.image_feed import ImageSchedule
from vit_jax.tasks.task import Task, task_named
from vit_jax.training.descent import Schedule, Trainer, describe, with_optimizer

_ASSUMED_CLASSES = 1000

log = logging.getLogger(__name__)


def command(config: str, overrides: Mapping[str, str], memory: int | None, as_json: bool) -> None:
    frozen = with_teachers_data(located(freeze(load_config(config), overrides)))
    if frozen.finetune.probe:
        raise UserError("A probe takes no training steps to plan. Try configs/finetune.py:full.")
    runtime.configure()
    mesh = parallel.make_mesh(frozen.batch // frozen.accum_steps)
    card, schedule = _sizes(frozen, mesh)
    schedule, task_type = with_optimizer(schedule, frozen, card), task_named(card.task)
    task = task_type(task_type.runner_type(card, mesh, frozen.dtype, frozen.remat), frozen)
    memory = memory or (mesh.devices.flat[0].memory_stats() or {}).get("bytes_limit")

    @functools.cache
    def needs(accum_steps: int) -> dict[str, int]:
        log.info(f"Compiling the step for accum_steps={accum_steps}.")
        return bytes_per_device(task, schedule, accum_steps)

    flops = schedule.flops(schedule.total_steps)
    plan: dict = {
        "parameters": card.parameters,
        "devices": mesh.size,
        "train_flops": flops if schedule.examples else None,
        "step_flops": flops // schedule.total_steps,
        "bytes_per_device": needs(frozen.accum_steps),
    }
    if memory:
        share = frozen.batch // mesh.size
        plan["accum_steps"] = _fewest_parts(share, lambda parts: needs(parts)["total"] <= memory)
    if as_json:
        print(json.dumps(plan))
        return
    lines = [summary.device_line(frozen, task.runner), summary.model_line(frozen, task.runner)]
    lines += [f"Training  {describe(schedule, frozen.batch)}"] if schedule.examples else []
    lines += [f"A step    {plan['step_flops']:.2e} FLOPs, for {frozen.batch} {task.unit}", ""]
    rows = [[name, format_size(count)] for name, count in plan["bytes_per_device"].items()]
    lines.append(terminal.table([["memory", "on each device"], *rows]))
    print("\n".join([*lines, "", _advice(memory, plan.get("accum_steps"))]))


def bytes_per_device(task: Task, schedule: Schedule, accum_steps: int) -> dict[str, int]:
    """Read from the compiled step. The state is updated in place, so it counts once."""
    config = dataclasses.replace(task.config, accum_steps=accum_steps)
    trainer = Trainer(config, task.runner, task, schedule.total_steps)
    compiled = trainer.trace(schedule.largest_batch()).lower().compile()
    usage, layout = compiled.memory_analysis(), compiled.input_shardings[0][0]
    assert usage is not None
    sizes = jax.tree.map(
        lambda x, sharding: math.prod(sharding.shard_shape(x.shape)) * x.dtype.itemsize,
        trainer.shapes,
        layout,
    )
    state, weights = (sum(jax.tree.leaves(tree)) for tree in (sizes, sizes.variables))
    return {
        "weights": weights,
        "optimizer": state - weights,
        "batch": max(0, usage.argument_size_in_bytes - state),
        "working": usage.temp_size_in_bytes,
        "total": usage.argument_size_in_bytes + usage.temp_size_in_bytes,
    }


def _sizes(config: Config, mesh: Mesh) -> tuple[Card, Schedule]:
    """A plan needs only the images' size, so it can do without a dataset that is not here yet."""
    try:
        setup = set_up(config, mesh)
        return setup.card, setup.feed
    except DataUnavailable as error:
        if not config.image_size or config.pretrained or not isinstance(config.model, ImageFamily):
            raise
        log.warning(f"{error}\nThis plan assumes colour images in {_ASSUMED_CLASSES:,} classes.")
    neutral, names = (0.5,) * 3, tuple(map(str, range(_ASSUMED_CLASSES)))
    preprocessing = Preprocessing(config.image_size, config.image_size, neutral, neutral)
    card = ImageCard(config.model, names, preprocessing)
    one_step_each = dataclasses.replace(config, total_steps=len(config.augment.scales))
    return card, ImageSchedule(one_step_each, card, examples=0)


def _fewest_parts(examples: int, fits: Callable[[int], bool]) -> int | None:
    """One part is tried apart: it holds no sum of gradients, so it can need less than two."""
    choices = [parts for parts in range(2, examples + 1) if examples % parts == 0]
    if fits(1):
        return 1
    first = bisect.bisect_left(choices, True, key=fits)
    return choices[first] if first < len(choices) else None


def _advice(memory: int | None, accum_steps: int | None) -> str:
    if not memory:
        return "Give --memory, as in --memory=16GB, for the accum_steps that would fit."
    if accum_steps:
        return f"--config.accum_steps={accum_steps} fits in {format_size(memory)}."
    return (
        f"No accum_steps fits in {format_size(memory)}. Try --config.remat=true, "
        "--config.sharding=fsdp on more devices, or a smaller model."
    )
