"""The translation model's training loop beside PyTorch's, on the same batches.

python -m benchmarks.translation_speed DATASET [--torch-python=PATH] [--out=FILE.json]

Both use AdamW here, as PyTorch's usual optimizer.
"""

import contextlib
import dataclasses
import functools
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks import workers
from benchmarks.workers import Worker
from vit_jax.config.loading import freeze, load_config

STEPS_PER_TURN = 6
SMOKE = {"model.width": "8", "model.depth": "1", "model.mlp_dim": "8", "batch": "4"}


def main(argv: list[str] | None = None) -> None:
    parser = workers.parser(__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--config", default="configs/transformer_translate.py")
    parser.add_argument("--torch-python", default=sys.executable, help="a Python that has PyTorch")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args(argv)
    flags = {"dataset": str(Path(options.dataset).resolve()), "optimizer.name": "adamw"}
    flags |= {"progress_every": str(STEPS_PER_TURN), "eval_every": "0", "checkpoint_every": "0"}
    config = freeze(load_config(options.config), flags | (SMOKE if options.smoke else {}))

    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        everyone = {"ours": stack.enter_context(Worker("jax_worker", dataclasses.asdict(config)))}
        job = everyone["ours"].ask("text_for_torch", folder, STEPS_PER_TURN * options.rounds)
        for name, mode in workers.torch_modes(options.smoke).items():
            everyone[name] = stack.enter_context(
                Worker("torch_translator", job | mode, options.torch_python)
            )
            everyone[name].ask("warm_up")
        turns = {
            n: functools.partial(one.ask, "speed", STEPS_PER_TURN) for n, one in everyone.items()
        }
        speeds = workers.interleave(turns, options.rounds)
    medians = {name: round(statistics.median(values), 1) for name, values in speeds.items()}
    best = workers.fastest(speeds, workers.torch_modes(options.smoke))
    ratio = workers.ratio(speeds["ours"], speeds[best])
    print(f"Sentences per second: {medians}. Ours / PyTorch {best}: {workers.spread(ratio)}")
    workers.save(
        options.out, {"sentences_per_second": speeds, "fastest_torch": best, "ratio": ratio}
    )


if __name__ == "__main__":
    main()
