"""Real pretrained models beside their source libraries: agreement, and DINOv2's speed.

python -m benchmarks.pretrained [--torch-python=PATH] [--only agreement speed] [--out=FILE.json]

The other Python needs torch, torchvision, transformers and timm.
"""

from vit_jax.system import allocator

if __name__ == "__main__":
    allocator.restart_with_huge_pages()  # as `vit-jax` does, before JAX is imported

import argparse
import functools
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import softmax

import vit_jax
from benchmarks import photos, workers
from benchmarks.workers import Worker
from vit_jax.pretrained import hub
from vit_jax.training.evaluation import Runner

MODELS = (
    "facebook/dinov2-small",
    "google/vit-base-patch16-224",
    "google/vit-base-patch16-224-in21k",
    "microsoft/resnet-50",
    "timm/resnet18.a1_in1k",
    "timm/resnet50.a1_in1k",
)
SIZES = ((500, 375), (333, 517), (97, 64), (2048, 1536))


def agreement(folder: Path, python: str) -> dict[str, Any]:
    paths = [
        path
        for n, size in enumerate(SIZES)
        for path in photos.write_jpegs(folder / str(n), n + 1, size, 1)[-1:]
    ]
    results = {}
    for name in MODELS:
        runner = Runner.open(f"hf:{name}")
        pixels = runner.card.preprocessing.fit_all(paths)
        np.save(folder / "pixels.npy", pixels)
        with Worker("source_worker", str(hub.download(name)), python) as source:
            from_pixels = source.ask("from_pixels", str(folder / "pixels.npy"))
            from_files = source.ask("from_files", paths)
        logits, features = runner.outputs(pixels)
        if runner.card.class_names:
            odds = softmax(logits, axis=1) - softmax(from_files, axis=1)
            gaps = {"logits": logits - from_pixels, "probabilities from files": odds}
        else:
            gaps = {"features": features - from_pixels}
        results[name] = {kind: float(np.abs(gap).max()) for kind, gap in gaps.items()}
        print(f"{name}, largest differences: {results[name]}", flush=True)
    return results


def speed(folder: Path, python: str) -> dict[str, Any]:
    """From files to features. PyTorch gets the better of two batch sizes."""
    model, paths = vit_jax.load(f"hf:{MODELS[0]}"), photos.write_jpegs(folder, 32, SIZES[0], 1)

    def ours() -> float:
        start = time.perf_counter()
        model.features(paths)
        return len(paths) / (time.perf_counter() - start)

    with Worker("source_worker", str(hub.download(MODELS[0])), python) as source:
        rivals = {f"batch {n}": functools.partial(source.ask, "speed", paths, n) for n in (4, 32)}
        workers.interleave({"ours": ours, "torch": rivals["batch 4"]}, 1)
        speeds = workers.interleave({"ours": ours, **rivals}, 5)
    best = max(rivals, key=lambda name: statistics.median(speeds[name]))
    ratio = workers.ratio(speeds["ours"], speeds[best])
    medians = {name: round(statistics.median(values), 1) for name, values in speeds.items()}
    print(f"Images a second: {medians}. Ours / PyTorch: {workers.spread(ratio)}")
    return {"images_per_second": speeds, "ratio": ratio}


def main() -> None:
    parts = {"agreement": agreement, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--torch-python", default=sys.executable)
    parser.add_argument("--out", help="a JSON file for the results")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        results = {name: parts[name](Path(folder), options.torch_python) for name in options.only}
    workers.save(options.out, results)


if __name__ == "__main__":
    main()
