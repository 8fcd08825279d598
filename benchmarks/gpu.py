"""Checks and times the accelerator path on one GPU. It is sized for ten minutes on an H100.

python -m benchmarks.gpu [--out=FILE.json] [--only check timm cifar] [--smoke]

check  bfloat16 and cuDNN attention against plain float32: logits and gradients
timm   ViT-S/16, ViT-B/16 and ResNet-50 beside timm under torch.compile
cifar  wall time to 90% and to 94% on CIFAR-10
--smoke runs all three at a tiny size, on any device; its figures mean nothing.
"""

import dataclasses
import functools
import importlib.util
import os
import statistics
import tempfile
from typing import Any

from benchmarks import cli_runs, workers
from benchmarks.workers import Worker
from vit_jax.config.loading import default_config, freeze

TIMM_NAMES = {
    "ViT-S/16": "vit_small_patch16_224",
    "ViT-B/16": "vit_base_patch16_224",
    "ResNet-50": "resnet50",
}
PEAK_FLOPS = {"H100 PCIe": 756e12, "H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense bfloat16
CIFAR_RUNS = {  # target -> ever larger runs of configs/resnet_cifar.py:full
    0.90: [["--config.epochs=4"], ["--config.epochs=8"]],
    0.94: [["--config.epochs=16"], ["--config.epochs=32"]],
}


def check(smoke: bool) -> dict[str, Any]:
    import jax
    import numpy as np
    import optax

    from vit_jax.config.models import named_model
    from vit_jax.data.preprocessing import Preprocessing
    from vit_jax.fast.execution import Execution, choose
    from vit_jax.models.card import ImageCard
    from vit_jax.system import parallel

    def outcome(execution: Execution, network: Any, variables: Any, images: Any) -> tuple[Any, Any]:
        def forward(variables: Any, images: Any) -> Any:
            seeds = np.zeros(len(images), np.uint32)
            return execution.train(network, variables, images, seeds=seeds)[0]

        if execution.per_device:  # the CPU's path, under --smoke
            whole, split = jax.P(), jax.P(parallel.AXIS)
            forward = jax.shard_map(
                forward, mesh=mesh, in_specs=(whole, split), out_specs=split, check_vma=False
            )

        def loss(params: Any) -> tuple[Any, Any]:
            logits = forward(variables | {"params": params}, images)
            labels = np.arange(len(images)) % 10
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean(), logits

        return jax.grad(loss, has_aux=True)(variables["params"])

    def error(ours: Any, exact: Any) -> float:
        return float(optax.tree.norm(optax.tree.sub(ours, exact)) / optax.tree.norm(exact))

    results, mesh, random = {}, parallel.make_mesh(), np.random.default_rng(0)
    for name, depth, side in (("ViT-S/16", 2, 224), ("ResNet-20", 8, 32)):
        model, side = dataclasses.replace(named_model(name), depth=depth), 32 if smoke else side
        card = ImageCard(model, tuple("0123456789"), Preprocessing(side, side, (0,) * 3, (1,) * 3))
        images = random.standard_normal((16, side, side, 3), np.float32)
        variables, quick = (
            jax.jit(card.initialize)(jax.random.key(0)),
            choose(card, mesh, "bfloat16"),
        )
        head = variables["params"]["head"]
        head["kernel"] = 0.05 * random.standard_normal(head["kernel"].shape, np.float32)
        with jax.default_matmul_precision("highest"):
            exact = jax.jit(functools.partial(outcome, Execution(), card.network))(
                variables, images
            )
        ours = jax.jit(functools.partial(outcome, quick, card.network))(variables, images)
        gradients, logits = map(error, ours, exact)
        results[name] = {"cudnn": quick.cudnn, "logits": logits, "gradients": gradients}
        print(f"{name} cut to depth {depth}, relative errors: {results[name]}", flush=True)
        # bfloat16 has 8 bits, and its rounding also flips ReLUs, which moves gradients further.
        if not (logits < 0.03 and gradients < 0.3):
            raise SystemExit("The fast path is further from float32 than rounding explains.")
    return results


def beside_timm(smoke: bool) -> dict[str, Any]:
    results = {}
    for name in ["ViT-S/16"] if smoke else TIMM_NAMES:
        config, steps = default_config(name), 1 if smoke else 20
        config.update(dataset="noise", image_size=224, batch=2 if smoke else 256, val_fraction=0)
        config.update(
            total_steps=10_000, progress_every=steps, checkpoint_every=0, weight_decay=0.05
        )
        config.augment.flip = "random"
        if smoke:
            config.model.depth = 1
        with tempfile.TemporaryDirectory() as folder:
            results[name] = _race(config, TIMM_NAMES[name], folder, steps, smoke)
        print(f"{name}: {results[name]}", flush=True)
    return results


def _race(config: Any, timm_name: str, folder: str, steps: int, smoke: bool) -> dict[str, Any]:
    with Worker("jax_worker", dataclasses.asdict(freeze(config))) as ours:
        job, result = ours.ask("for_torch", folder), ours.ask("describe")
        turns = {"ours": functools.partial(ours.ask, "speed", steps)}
        if importlib.util.find_spec("timm") is None:
            print("timm is not installed, so there is no comparison: pip install timm")
            speeds = {"ours": workers.interleave(turns, 4)["ours"][1:]}
        else:
            device = "cpu" if "cpu" in result["devices"] else "cuda"
            job |= {"model": timm_name, "device": device}
            job |= {"compile": not smoke, "autocast": device == "cuda"}
            with Worker("torch_worker", job) as theirs:
                turns["timm"] = functools.partial(theirs.ask, "speed", steps)
                workers.interleave(turns, 1)  # compiles
                speeds = workers.interleave(turns, 3)
            result["ratio"] = workers.ratio(speeds["ours"], speeds["timm"])
    result["images_per_second"] = {name: statistics.median(x) for name, x in speeds.items()}
    if peaks := [peak for card, peak in PEAK_FLOPS.items() if card in result["devices"]]:
        rate = result["images_per_second"]["ours"] * result["flops_per_image"]
        result["share_of_peak"] = rate / peaks[0]
    return result


def cifar(smoke: bool) -> dict[str, Any]:
    results = {}
    light = ["--config.augment.cutout=0", "--config.augment.crop=2", "--config.eval_every=0"]
    tiny = [
        "--config.dataset=fashion_mnist_sample",
        "--config.model.widths=8,8,8",
        "--config.model.depth=8",
        "--config.batch=8",
        "--config.total_steps=2",
    ]
    for target, ladder in list(CIFAR_RUNS.items())[: 1 if smoke else None]:
        for flags in ladder[:1] if smoke else ladder:
            run = cli_runs.whole_run(
                "configs/resnet_cifar.py:full", light + (tiny if smoke else flags)
            )
            results[f"{target:.0%}"] = {
                **run,
                "flags": flags,
                "reached": run["test_accuracy"] >= target,
            }
            if run["val_accuracy"] >= target:
                break
        print(f"To {target:.0%}: {results[f'{target:.0%}']}", flush=True)
    return results


def main(argv: list[str] | None = None) -> None:
    parts = {"check": check, "timm": beside_timm, "cifar": cifar}
    parser = workers.parser(__doc__)
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    options, results = parser.parse_args(argv), {}
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the card
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "0")
    if not options.smoke:
        from vit_jax.system import parallel

        if parallel.platform(parallel.make_mesh()) != "gpu":
            raise SystemExit("JAX sees no GPU. Install the `cuda` extra, or pass --smoke.")
    for name in options.only:
        results[name] = parts[name](options.smoke)
        workers.save(options.out, results)


if __name__ == "__main__":
    main()
