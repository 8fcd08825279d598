"""`vit-jax plan`."""

import dataclasses
import functools
import json
import logging
import math
from collections.abc import Mapping

import jax
from humanfriendly import format_size
from jax.sharding import Mesh

from vit_jax.api.distilling import with_teachers_data
from vit_jax.api.training import located, set_up
from vit_jax.cli.forecast import Target, fewest_parts
from vit_jax.config.loading import freeze, load_config
from vit_jax.config.schema import Config
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.models.card import Card, ImageCard
from vit_jax.models.family import ImageFamily
from vit_jax.run import summary
from vit_jax.system import hardware, parallel, runtime, terminal
from vit_jax.system.errors import DataUnavailable, UserError
from vit_jax.tasks.image_feed import ImageSchedule
from vit_jax.tasks.task import Task, task_named
from vit_jax.training.descent import Schedule, Trainer, describe, with_optimizer

_ASSUMED_CLASSES = 1000

log = logging.getLogger(__name__)


def command(
    config: str,
    overrides: Mapping[str, str],
    accelerator: str | None,
    devices: int | None,
    memory: int | None,
    as_json: bool,
) -> None:
    if devices and not accelerator:
        raise UserError("--devices counts accelerators. Name one, as in --accelerator=H100.")
    target = Target(hardware.accelerator_named(accelerator), devices or 1) if accelerator else None
    frozen = with_teachers_data(located(freeze(load_config(config), overrides)))
    if frozen.finetune.probe:
        raise UserError("A probe takes no training steps to plan. Try configs/finetune.py:full.")
    runtime.configure()
    mesh = (
        parallel.one_device() if target else parallel.make_mesh(frozen.batch // frozen.accum_steps)
    )
    card, schedule = _sizes(frozen, mesh)
    schedule, task_type = with_optimizer(schedule, frozen, card), task_named(card.task)
    task = task_type(task_type.runner_type(card, mesh, frozen.dtype, frozen.remat), frozen)
    flops = schedule.flops(schedule.total_steps)
    plan: dict = {
        "parameters": card.parameters,
        "devices": target.devices if target else mesh.size,
        "train_flops": flops if schedule.examples else None,
        "step_flops": flops // schedule.total_steps,
    }
    plan |= target.plan(task, schedule, memory) if target else _here(task, schedule, memory)
    if as_json:
        print(json.dumps(plan))
        return
    device = target.line(frozen) if target else summary.device_line(frozen, task.runner)
    lines = [device, summary.model_line(frozen, task.runner)]
    lines += [f"Training  {describe(schedule, frozen.batch)}"] if schedule.examples else []
    lines += [f"A step    {plan['step_flops']:.2e} FLOPs, for {frozen.batch} {task.unit}", ""]
    rows = [[name, format_size(count)] for name, count in plan["bytes_per_device"].items()]
    lines.append(terminal.table([["memory", "on each device"], *rows]))
    lines += ["", _advice(plan, frozen.batch)]
    if target:
        lines += ["", *target.explain(plan, frozen, task.unit)]
    elif parallel.platform(mesh) == "cpu":
        lines.append(
            "This is for a CPU, which takes a batch in small parts. A GPU or a TPU needs far more: "
            "name it, as in --accelerator=H100."
        )
    print("\n".join(lines))


def _here(task: Task, schedule: Schedule, memory: int | None) -> dict:
    """The plan for this machine's devices."""

    @functools.cache
    def needs(accum_steps: int) -> dict[str, int]:
        log.info(f"Compiling the step for accum_steps={accum_steps}.")
        return bytes_per_device(task, schedule, accum_steps)

    config, mesh = task.config, task.runner.mesh
    plan: dict = {"bytes_per_device": needs(config.accum_steps)}
    if memory := memory or (mesh.devices.flat[0].memory_stats() or {}).get("bytes_limit"):
        parts = fewest_parts(config.batch // mesh.size, lambda n: needs(n)["total"] <= memory)
        plan |= {"memory": memory, "accum_steps": parts}
    return plan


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


def _advice(plan: dict, batch: int) -> str:
    if "memory" not in plan:
        return "Give --memory, as in --memory=16GB, for the accum_steps that would fit."
    memory = format_size(plan["memory"])
    if not plan["accum_steps"]:
        return (
            f"No accum_steps fits in {memory}. Try --config.remat=true, "
            "--config.sharding=fsdp on more devices, or a smaller model."
        )
    other = f"--config.batch={plan['batch']} " if plan.get("batch", batch) != batch else ""
    return f"{other}--config.accum_steps={plan['accum_steps']} fits in {memory}."
