"""`vit-jax plan`."""

import bisect
import dataclasses
import functools
import json
import logging
import math
from collections.abc import Callable, Mapping

import jax
import numpy as np

from vit_jax.cli import summary
from vit_jax.cli.train import open_problem
from vit_jax.config.loading import freeze, load_config
from vit_jax.config.schema import Config
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.source import ArraySource, Splits
from vit_jax.storage.card import ModelCard
from vit_jax.system import parallel, terminal
from vit_jax.system.errors import DataUnavailable, UserError
from vit_jax.training.images import ImageProblem
from vit_jax.training.problem import Problem
from vit_jax.training.trainer import Trainer

_ASSUMED_CLASSES = 1000

log = logging.getLogger(__name__)


def command(config: str, overrides: Mapping[str, str], memory: int | None, as_json: bool) -> None:
    frozen = freeze(load_config(config), overrides)
    if frozen.finetune.probe:
        raise UserError("A probe takes no training steps to plan. Try configs/finetune.py:full.")
    problem, has_data = _open(frozen)
    memory = memory or (problem.mesh.devices.flat[0].memory_stats() or {}).get("bytes_limit")

    @functools.cache
    def needs(accum_steps: int) -> dict[str, int]:
        log.info(f"Compiling the step for accum_steps={accum_steps}.")
        return bytes_a_device(problem, accum_steps)

    plan = {
        "parameters": problem.card.parameters,
        "devices": problem.mesh.size,
        "train_flops": problem.flops(problem.total_steps) if has_data else None,
        "step_flops": problem.flops(problem.total_steps) // problem.total_steps,
        "bytes_per_device": needs(frozen.accum_steps),
    }
    if memory:
        share = frozen.batch // problem.mesh.size
        plan["accum_steps"] = _fewest_parts(share, lambda parts: needs(parts)["total"] <= memory)
    if as_json:
        print(json.dumps(plan))
        return
    lines = [summary.device_line(problem), summary.model_line(problem)]
    lines += [f"Training  {summary.steps(problem)}"] if has_data else []
    lines += [f"A step    {plan['step_flops']:.2e} FLOPs, for {frozen.batch} {problem.unit}", ""]
    rows = [[name, _size(count)] for name, count in plan["bytes_per_device"].items()]
    lines.append(terminal.table([["memory", "on each device"], *rows]))
    print("\n".join([*lines, "", _advice(memory, plan.get("accum_steps"))]))


def bytes_a_device(problem: Problem, accum_steps: int) -> dict[str, int]:
    """Read from the compiled step. The state is updated in place, so it counts once."""
    trainer = Trainer(problem, accum_steps)
    compiled = trainer.trace().lower().compile()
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


def _open(config: Config) -> tuple[Problem, bool]:
    """A plan needs only the images' size, so it can do without a dataset that is not here yet."""
    try:
        return open_problem(config), True
    except DataUnavailable as error:
        if not config.image_size or config.pretrained:
            raise
        log.warning(f"{error}\nThis plan assumes colour images in {_ASSUMED_CLASSES:,} classes.")
    neutral, names = (0.5,) * 3, tuple(map(str, range(_ASSUMED_CLASSES)))
    preprocessing = Preprocessing(config.image_size, config.image_size, neutral, neutral)
    card = ModelCard(config.image_model, names, preprocessing)
    blank = ArraySource(np.zeros((1, *preprocessing.shape), np.uint8), np.zeros(1, np.int32))
    config = dataclasses.replace(config, total_steps=len(config.augment.scales))
    mesh = parallel.make_mesh(config.batch // config.accum_steps)
    return ImageProblem(config, mesh, card, Splits(blank, blank, blank)), False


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
        return f"--config.accum_steps={accum_steps} fits in {_size(memory)}."
    return (
        f"No accum_steps fits in {_size(memory)}. Try --config.remat=true, "
        "--config.sharding=fsdp on more devices, or a smaller model."
    )


def _size(count: int) -> str:
    return f"{count / 1e9:,.2f} GB" if count >= 1e9 else f"{count / 1e6:,.1f} MB"
