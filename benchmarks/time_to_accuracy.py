"""How soon our default ViT reaches what a PyTorch ViT of its shape reaches in 20 minutes.

python -m benchmarks.time_to_accuracy [--torch-python=PATH] [--out=FILE.json]

PyTorch gets the usual AdamW recipe, in the fastest of its modes, and its clock starts after
compilation. Ours is the whole command, from an empty compilation cache to the test score. Budgets
rise until our validation accuracy reaches PyTorch's; the test scores play no part in the choice.
"""

import argparse
import contextlib
import dataclasses
import functools
import os
import sys
import tempfile
from typing import Any

from benchmarks import cli_runs, workers
from benchmarks.workers import Worker
from vit_jax.config.loading import freeze, load_config

USUAL_MODEL = {"augment.scales": "1", "model.relative_bias": "false", "optimizer.name": "adamw"}
USUAL_RECIPE = {
    "batch": 128,
    "base_lr": 1e-3,
    "weight_decay": 0.05,
    "label_smoothing": 0.1,
    "crop": 4,
}


def train_torch(options: argparse.Namespace, folder: str) -> dict[str, Any]:
    config = freeze(load_config(options.config), options.flags | USUAL_MODEL)
    with Worker("jax_worker", dataclasses.asdict(config)) as helper:
        job = helper.ask("for_torch", folder) | USUAL_RECIPE
        job["batch"] = config.batch if options.smoke else job["batch"]
        flops_per_image = helper.ask("describe")["flops_per_image"]
    start = functools.partial(Worker, "torch_worker", python=options.torch_python)
    with contextlib.ExitStack() as stack:
        modes = {
            name: stack.enter_context(start(job | mode))
            for name, mode in workers.torch_modes(options.smoke).items()
        }
        turns = {name: functools.partial(one.ask, "speed", 5) for name, one in modes.items()}
        speeds = workers.interleave(turns, 5)
        mode = workers.fastest(speeds, modes)
        steps = modes[mode].ask("train_for", 60 * options.minutes)
        return {
            "torch": modes[mode].ask("version"),
            "mode": mode,
            "steps": steps,
            "wall_seconds": 60 * options.minutes,
            "train_flops": steps * job["batch"] * flops_per_image,
            **{
                f"{split}_accuracy": modes[mode].ask("accuracy", split) for split in ("val", "test")
            },
        }


def main(argv: list[str] | None = None) -> None:
    parser = workers.parser(__doc__)
    parser.add_argument("--config", default="configs/vit_cifar.py")
    parser.add_argument("--minutes", type=float, default=20)
    parser.add_argument(
        "--budgets", type=float, nargs="+", default=[5e12, 1e13, 1.5e13, 2e13, 3e13, 5e13]
    )
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has PyTorch")
    options = parser.parse_args(argv)
    options.flags = workers.SMOKE if options.smoke else {}

    with tempfile.TemporaryDirectory() as folder:
        theirs, ours = train_torch(options, folder), []
        print(f"PyTorch: {theirs}", flush=True)
        for budget in options.budgets:
            os.environ["JAX_COMPILATION_CACHE_DIR"] = f"{folder}/jax-{budget}"
            flags = cli_runs.as_flags(options.flags | {"total_flops": budget})
            ours.append(cli_runs.whole_run(options.config, flags))
            workers.save(options.out, {"torch": theirs, "ours": ours})
            if options.smoke or ours[-1]["val_accuracy"] >= theirs["val_accuracy"]:
                break
        else:
            raise SystemExit("No budget reached PyTorch's accuracy. Give larger --budgets.")
    sooner, fewer = (theirs[name] / ours[-1][name] for name in ("wall_seconds", "train_flops"))
    print(
        f"Test accuracy {ours[-1]['test_accuracy']:.2%} against {theirs['test_accuracy']:.2%}, "
        f"{sooner:.1f}x sooner: {fewer:.1f}x from the recipe (fewer FLOPs), and "
        f"{sooner / fewer:.2f}x from FLOPs per second, start-up included."
    )


if __name__ == "__main__":
    main()
