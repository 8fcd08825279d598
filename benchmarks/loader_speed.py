"""Our photo loader beside PyTorch's DataLoader with Pillow, and its memory as the files grow.

python -m benchmarks.loader_speed [--torch-python=PATH] [--grain] [--out=FILE.json]
"""

import contextlib
import functools
import importlib.util
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import photos, workers
from benchmarks.workers import Worker

KINDS = {  # size, files, batches per turn
    "web photos": ((500, 375), 200, 30),
    "3-megapixel photos": ((2048, 1536), 24, 6),
}


def race(folder: Path, batches: int, pythons: dict[str, str]) -> dict[str, Any]:
    with contextlib.ExitStack() as stack:
        turns = {}
        for name, python in pythons.items():
            worker = stack.enter_context(Worker("loader_worker", [name, str(folder)], python))
            worker.ask("speed", 2)
            turns[name] = functools.partial(worker.ask, "speed", batches)
        speeds = workers.interleave(turns, 5)
    ratios = {
        name: workers.ratio(speeds["ours"], speeds[name]) for name in speeds if name != "ours"
    }
    print({name: round(statistics.median(values)) for name, values in speeds.items()}, "images/s")
    print({f"ours / {name}": workers.spread(ratio) for name, ratio in ratios.items()}, flush=True)
    return {"images_per_second": speeds, "ratios": ratios}


def peak_megabytes(folder: Path, originals: list[str], files: int) -> float:
    """Of a process that checks this many files, and then reads 2,000 crops of them."""
    (folder / "class").mkdir(parents=True)
    for n in range(files):
        (folder / "class" / f"{n}.jpg").hardlink_to(originals[n % len(originals)])
    with Worker("loader_worker", ["ours", str(folder)]) as worker:
        worker.ask("speed", 57)
        return worker.ask("peak")


def main(argv: list[str] | None = None) -> None:
    parser = workers.parser(__doc__)
    parser.add_argument("--torch-python", default=sys.executable, help="it needs torchvision")
    parser.add_argument("--grain", action="store_true", help="also time grain (pip install grain)")
    options, results, paths = parser.parse_args(argv), {}, {}
    if options.grain and not importlib.util.find_spec("grain"):
        parser.error("--grain needs the grain package. Run `pip install grain`, or drop the flag.")
    pythons = {"ours": sys.executable} | (
        {} if options.smoke else {"pytorch": options.torch_python}
    )
    pythons |= {"grain": sys.executable} if options.grain else {}
    with tempfile.TemporaryDirectory() as folder:
        for kind, (size, files, batches) in (
            {"web photos": ((64, 48), 4, 1)} if options.smoke else KINDS
        ).items():
            paths[kind] = photos.write_jpegs(Path(folder, kind), files, size, 6, options.smoke)
            print(f"{kind}, {size[0]}x{size[1]}:")
            results[kind] = race(Path(folder, kind), batches, pythons)
        results["peak_megabytes"] = {
            n: peak_megabytes(Path(folder, str(n)), paths["web photos"], n)
            for n in ((4,) if options.smoke else (1000, 20_000))
        }
    print(f"Peak MB by the number of files: {results['peak_megabytes']}")
    workers.save(options.out, results)


if __name__ == "__main__":
    main()
