"""Our photo loader beside PyTorch's DataLoader, on files and shards; and its memory as they grow.

python -m benchmarks.loader_speed [--torch-python=PATH] [--out=FILE.json]
"""

import contextlib
import functools
import io
import os
import statistics
import sys
import tarfile
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import photos, workers
from benchmarks.workers import Worker

KINDS = {  # size, files, batches per turn
    "web photos": ((500, 375), 200, 30),
    "3-megapixel photos": ((2048, 1536), 24, 6),
}
IN_PROCESSES = "ours in processes"


def race(folder: Path, batches: int, pythons: dict[str, str]) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        turns = {}
        for name, python in pythons.items():
            env = {"VIT_JAX_DECODER_PROCESSES": str(os.cpu_count() * (name == IN_PROCESSES))}
            worker = Worker("loader_worker", [name, str(folder)], python, **env)
            stack.enter_context(worker).ask("speed", 2)
            turns[name] = functools.partial(worker.ask, "speed", batches)
        speeds = workers.interleave(turns, 5)
    ours = [name for name in speeds if name.startswith("ours")]
    ratios = {
        f"{name} / {peer}": workers.ratio(speeds[name], speeds[peer])
        for name in ours
        for peer in speeds.keys() - ours
    }
    print({name: round(statistics.median(values)) for name, values in speeds.items()}, "images/s")
    print({name: workers.spread(ratio) for name, ratio in ratios.items()}, flush=True)
    return {"images_per_second": speeds, "ratios": ratios}


def write_files(folder: Path, originals: list[str], count: int) -> Path:
    (folder / "class").mkdir(parents=True)
    for n in range(count):
        (folder / "class" / f"{n}.jpg").hardlink_to(originals[n % len(originals)])
    return folder


def write_shards(folder: Path, originals: list[str], count: int) -> Path:
    """Each holds all the photos."""
    folder.mkdir()
    with tarfile.open(first := folder / "photos-train-0000.tar", "w") as tar:
        for n, path in enumerate(originals):
            tar.add(path, f"{n}.jpg")
            label = tarfile.TarInfo(f"{n}.cls")
            label.size = 1
            tar.addfile(label, io.BytesIO(b"%d" % (n % 10)))
    for n in range(1, count):
        (folder / f"photos-train-{n:04}.tar").hardlink_to(first)
    return folder


def peak_megabytes(folder: Path) -> float:
    """Of a process that checks the data, and then reads 2,000 crops of it."""
    with Worker("loader_worker", ["ours", str(folder)]) as worker:
        worker.ask("speed", 57)
        return worker.ask("peak")


def main(argv: list[str] | None = None) -> None:
    parser = workers.parser(__doc__)
    parser.add_argument(
        "--torch-python", default=sys.executable, help="with torchvision and webdataset"
    )
    options, results, paths = parser.parse_args(argv), {}, {}
    smoke, ours = options.smoke, {"ours": sys.executable}
    on_files = {} if smoke else {"pytorch": options.torch_python}
    on_shards = {} if smoke else {IN_PROCESSES: sys.executable, "webdataset": options.torch_python}
    kinds = {"web photos": ((64, 48), 4, 1)} if smoke else KINDS
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        for kind, (size, files, batches) in kinds.items():
            paths[kind] = photos.write_jpegs(folder / kind, files, size, 6, smoke)
            print(f"{kind}, {size[0]}x{size[1]}:")
            results[kind] = race(folder / kind, batches, ours | on_files)
        web, os.environ["VIT_JAX_DATA_DIR"] = paths["web photos"], name  # for the shards' notes
        print("web photos in tar shards:")
        shards = write_shards(folder / "shards", web, 8)
        results["shards"] = race(shards, kinds["web photos"][2], ours | on_shards)
        sizes = {"files": (write_files, (1000, 20_000)), "shards": (write_shards, (10, 100))}
        results["peak_megabytes"] = {
            f"{n} {unit}": peak_megabytes(write(folder / f"{unit}{n}", web, n))
            for unit, (write, counts) in (
                {"files": (write_files, (4,))} if smoke else sizes
            ).items()
            for n in counts
        }
    print(f"Peak MB: {results['peak_megabytes']}")
    workers.save(options.out, results)


if __name__ == "__main__":
    main()
