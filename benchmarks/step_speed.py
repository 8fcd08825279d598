"""Our training loop beside PyTorch's on the CPU: speed, memory, and time to the first step.

python -m benchmarks.step_speed [--torch-python=PATH] [--out=FILE.json] [CONFIG...]
"""

import argparse
import contextlib
import dataclasses
import functools
import statistics
import sys
import tempfile
import time
from typing import Any

from benchmarks import cli_runs, workers
from benchmarks.workers import Worker
from vit_jax.config.loading import freeze, load_config

STEPS_PER_TURN = {  # a few seconds each
    "configs/vit_cifar.py:bench": 4,
    "configs/resnet_cifar.py:resnet18": 2,
    "configs/resnet_cifar.py:resnet20": 12,
}


def measure(
    config: str, options: argparse.Namespace, stack: contextlib.ExitStack
) -> dict[str, Any]:
    folder, steps = (
        stack.enter_context(tempfile.TemporaryDirectory()),
        STEPS_PER_TURN.get(config, 4),
    )
    cache, flags = f"{folder}/jax", workers.SMOKE if options.smoke else {}
    starts = {
        f"ours {name}": cli_runs.seconds_to_first_step(config, cli_runs.as_flags(flags), cache)
        for name in ("cold", "cached")[: 1 if options.smoke else 2]
    }
    fields = dataclasses.asdict(freeze(load_config(config), flags | {"progress_every": str(steps)}))
    with Worker("jax_worker", fields, JAX_COMPILATION_CACHE_DIR=cache) as helper:
        job = helper.ask("for_torch", folder)  # in a process whose memory is not counted

    def start_torch(name: str, mode: dict[str, bool]) -> Worker:
        worker = stack.enter_context(Worker("torch_worker", job | mode, options.torch_python))
        worker.ask("speed", 1)
        if not mode["compile"]:  # the others' time depends on what PyTorch has cached
            starts[name] = time.perf_counter() - worker.started
        return worker

    rivals = {n: start_torch(n, mode) for n, mode in workers.torch_modes(options.smoke).items()}
    ours = stack.enter_context(Worker("jax_worker", fields, JAX_COMPILATION_CACHE_DIR=cache))
    everyone = {"ours": ours, **rivals}
    turns = {name: functools.partial(one.ask, "speed", steps) for name, one in everyone.items()}
    workers.interleave(turns, 1)  # warms up
    peaks = {name: one.ask("peak") for name, one in everyone.items()}
    turns["bare"] = functools.partial(ours.ask, "bare_speed", steps)
    speeds = workers.interleave(turns, options.rounds)

    described, best = ours.ask("describe"), workers.fastest(speeds, rivals)
    precisions = {"ours": described["precision"], **{name: name.split()[1] for name in rivals}}
    rates = dict.fromkeys(precisions.values(), 0.0)  # the best of either library
    for name, precision in precisions.items():
        rate = everyone[name].ask("matmul_rate", 64 if options.smoke else 2048)
        rates[precision] = max(rates[precision], rate)
    return {
        **described,
        "torch": rivals[best].ask("version"),
        "images_per_second": speeds,
        "fastest_torch": best,
        "ratio": workers.ratio(speeds["ours"], speeds[best]),
        "loop_over_bare": workers.ratio(speeds["ours"], speeds["bare"]),
        "peak_megabytes": peaks,
        "first_step_seconds": starts,
        "matmul_flops": rates,
        "share_of_matmul_rate": {
            name: statistics.median(speeds[name]) * described["needed_flops"] / rates[precision]
            for name, precision in precisions.items()
        },
    }


def report(config: str, result: dict[str, Any]) -> None:
    print(f"\n{config}  (jax {result['jax']} in {result['precision']}, torch {result['torch']})")
    print(f"  {'':18}{'images/s':>10}{'of matmul rate':>16}{'peak MB':>10}")
    for name, peak in result["peak_megabytes"].items():
        speed = statistics.median(result["images_per_second"][name])
        print(f"  {name:18}{speed:10.1f}{result['share_of_matmul_rate'][name]:16.0%}{peak:10,.0f}")
    starts = ", ".join(f"{name} {s:.1f} s" for name, s in result["first_step_seconds"].items())
    rates = ", ".join(f"{name} {x / 1e9:.0f}" for name, x in result["matmul_flops"].items())
    print(f"  ours / PyTorch {result['fastest_torch']}: {workers.spread(result['ratio'])}")
    print(f"  whole loop / bare step: {workers.spread(result['loop_over_bare'])}")
    print(f"  matmul rate in GFLOP/s: {rates}")
    print(f"  first step: {starts}", flush=True)


def main(argv: list[str] | None = None) -> None:
    parser = workers.parser(__doc__)
    parser.add_argument("configs", nargs="*", default=list(STEPS_PER_TURN))
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--rounds", type=int, default=7)
    options, results = parser.parse_args(argv), {}
    print(workers.machine())
    for config in options.configs[: 1 if options.smoke else None]:
        with contextlib.ExitStack() as stack:
            results[config] = measure(config, options, stack)
        report(config, results[config])
        workers.save(options.out, results)


if __name__ == "__main__":
    main()
