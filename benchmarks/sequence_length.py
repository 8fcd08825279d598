"""What a ViT's training costs as its sequence grows: the study's ViT, at patches of 16 down to 1.

It has no relative bias, whose lookup would hide attention's own cost.

python -m benchmarks.sequence_length [--out=FILE.json]
"""

import contextlib
import dataclasses
import functools
import statistics

from benchmarks import workers
from benchmarks.workers import Worker
from vit_jax.config.loading import freeze, load_config

STEPS_PER_TURN = {16: 40, 8: 20, 4: 8, 2: 2, 1: 1}  # by the side of a patch


def main(argv: list[str] | None = None) -> None:
    parser = workers.parser(__doc__)
    options, turns, results = parser.parse_args(argv), {}, {}
    with contextlib.ExitStack() as stack:
        for patch, steps in {16: 1}.items() if options.smoke else STEPS_PER_TURN.items():
            flags = {"model.patch_size": str(patch), "total_steps": "1000", "batch": "64"}
            flags |= {"eval_every": "0", "checkpoint_every": "0"}
            flags = workers.SMOKE | flags | {"image_size": "32"} if options.smoke else flags
            config = freeze(load_config("vit_vs_resnet").variants["vit-standard-init"], flags)
            worker = stack.enter_context(Worker("jax_worker", dataclasses.asdict(config)))
            results[(32 // patch) ** 2] = worker.ask("describe")
            turns[(32 // patch) ** 2] = functools.partial(worker.ask, "speed", steps)
        workers.interleave(turns, 1)  # compiles
        speeds = workers.interleave(turns, 5)
    print(f"{'tokens':>6}{'MFLOPs/image':>17}{'ms/image':>13}")
    for tokens, result in results.items():
        result["images_per_second"] = speeds[tokens]
        milliseconds = 1000 / statistics.median(speeds[tokens])
        print(f"{tokens:6}{result['flops_per_image'] / 1e6:17,.0f}{milliseconds:13.2f}")
    workers.save(options.out, results)


if __name__ == "__main__":
    main()
