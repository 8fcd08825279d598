"""Times whole commands of this checkout and of an earlier commit, in turn.

    python -m benchmarks.wall_time help refusal predict steps --against=f8101ca
    python -m benchmarks.wall_time finetune --flags="--config.dataset=grocery --config.leaf_classes"

The earlier commit is installed with its own lock file, under the cache folder. Each ratio is this
checkout's time over that commit's, so lower is better. Run it on a quiet machine.

help, refusal    `vit-jax --help`, and the refusal of a wrong --config flag
predict          one photo, with a quick-start run and warm caches, in CPU seconds
steps            a training step of the three benchmark models, and the wait for the first one
finetune         configs/finetune.py from cold caches
vit, resnet, conv, record    the CIFAR-10 recipes, which take from minutes to an hour each

A machine's speed drifts during a long training. So the trainings of one row start together and
take turns of a few seconds, in which the others are suspended. This checkout trains once for each
round, with that seed, and the earlier commit trains once.
"""

import contextlib
import dataclasses
import functools
import json
import os
import resource
import shlex
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Generator, Iterator, Sequence
from pathlib import Path

from huggingface_hub.constants import HF_HOME
from PIL import Image

from benchmarks import workers
from vit_jax.data.builtin import data_dir
from vit_jax.system import runtime

RECIPES = {
    "finetune": "configs/finetune.py",
    "vit": "configs/vit_cifar.py",
    "resnet": "configs/resnet_cifar.py",
    "conv": "configs/vit_cifar.py:conv",
    "record": "configs/resnet_cifar.py:record",
}
STEPS = {  # that are timed, after as many that are not
    "configs/vit_cifar.py:bench": 6,
    "configs/resnet_cifar.py:resnet18": 4,
    "configs/resnet_cifar.py:resnet20": 20,
}
RESULTS = "val_accuracy", "test_accuracy", "train_flops", "parameters"  # of a whole training
TURN_SECONDS = 5

Figures = dict[str, float]


@dataclasses.dataclass
class Version:
    root: Path
    python: Path
    scratch: Path
    flags: Sequence[str]

    def run(self, *words: object, cache: Path | None = None, status: int = 0) -> Figures:
        """Runs one command, and returns its wall time and its CPU time."""
        before, start = _cpu_seconds(), time.perf_counter()
        with self._started(words, cache or self.scratch / "warm") as process:
            log = process.communicate()[1]
        if process.returncode != status:
            raise SystemExit(log)
        return {"seconds": time.perf_counter() - start, "CPU seconds": _cpu_seconds() - before}

    def help(self) -> Figures:
        return {"seconds": self.run("--help")["seconds"]}

    def refusal(self) -> Figures:
        words = "--config=configs/vit_cifar.py", "--config.no_such_field=1"
        return {"seconds": self.run(*words, status=1)["seconds"]}

    def predict(self) -> Figures:
        run, photo = self.scratch / "quickstart", self.scratch / "photo.png"
        if not run.exists():
            Image.radial_gradient("L").save(photo)
            brief = "--config.total_steps=2", "--config.report=false"
            self.run("--config=configs/vit_quickstart.py", *brief, f"--workdir={run}")
            self.run("predict", run, photo)
        return self.run("predict", run, photo)

    def training(self, config: str, seed: int) -> Generator[None, None, Figures]:
        """Trains from cold caches for one turn at a time, and stays suspended in between."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            words = f"--config={config}", f"--config.seed={seed}", *self.flags
            seconds, log = 0.0, None
            with self._started([*words, f"--workdir={folder}/run"], Path(folder)) as process:
                try:
                    while log is None:
                        process.send_signal(signal.SIGSTOP)
                        yield
                        start = time.perf_counter()
                        process.send_signal(signal.SIGCONT)
                        with contextlib.suppress(subprocess.TimeoutExpired):
                            log = process.communicate(timeout=TURN_SECONDS)[1]
                        seconds += time.perf_counter() - start
                finally:
                    process.kill()
            if process.returncode:
                raise SystemExit(log)
            result = json.loads(Path(folder, "run", "result.json").read_text())
        return {"seconds": seconds} | {name: result[name] for name in RESULTS}

    def steps(self, config: str) -> Figures:
        """Starts a training from cold caches, and stops it once enough steps are logged."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            words = f"--config={config}", "--config.progress_every=1", *self.flags
            start, log = time.perf_counter(), Path(folder, "run", "metrics.jsonl")
            with self._started([*words, f"--workdir={folder}/run"], Path(folder)) as process:
                _wait_for_rows(process, log, 1)
                first = time.perf_counter() - start
                rows = _wait_for_rows(process, log, 2 * STEPS[config])[STEPS[config] :]
                process.kill()
        speed = statistics.median(row["examples_per_second"] for row in rows)
        return {"seconds to the first step": first, "milliseconds per image": 1000 / speed}

    def _started(self, words: Sequence[object], cache: Path) -> subprocess.Popen:
        command = [self.python, "-m", "vit_jax.main", *map(str, words)]
        env = os.environ | {"XDG_CACHE_HOME": str(cache), "HF_HOME": HF_HOME}
        env |= {"VIT_JAX_DATA_DIR": str(data_dir())}
        streams = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        return subprocess.Popen(command, cwd=self.root, env=env, text=True, **streams)


def _cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def _wait_for_rows(process: subprocess.Popen, log: Path, count: int) -> list[dict]:
    while True:
        has_ended = process.poll() is not None
        if len(lines := log.read_text().split("\n")[:-1] if log.exists() else []) >= count:
            return list(map(json.loads, lines))
        if has_ended:
            raise SystemExit(process.communicate()[1])
        time.sleep(0.05)


def installed(commit: str) -> tuple[Path, Path]:
    """Returns the folder of a commit's files, and the Python that has its dependencies."""
    git = functools.partial(subprocess.check_output, cwd=workers.ROOT)
    name = git(["git", "rev-parse", "--verify", f"{commit}^{{commit}}"], text=True).strip()
    root = runtime.cache_dir() / "commits" / name
    root.mkdir(parents=True, exist_ok=True)
    subprocess.run(["tar", "-x"], input=git(["git", "archive", name]), cwd=root, check=True)
    env = os.environ | {"VIT_JAX_VENV": str(root / ".venv")}
    install = ["bash", "-ec", "source launch/environment.sh; prepare ''"]
    subprocess.run(install, cwd=root, env=env, check=True)
    return root, root / ".venv" / "bin" / "python"


def in_turns(jobs: Sequence[Generator[None, None, Figures]]) -> list[Figures]:
    """Advances each job in turn until all have ended, and returns their results."""
    results: dict[int, Figures] = {}
    while waiting := [n for n in range(len(jobs)) if n not in results]:
        for number in waiting:
            try:
                next(jobs[number])
            except StopIteration as end:
                results[number] = end.value
    return [results[n] for n in range(len(jobs))]


def measurements(
    row: str, now: Version, then: Version, rounds: int
) -> Iterator[tuple[str, list[Figures], list[Figures]]]:
    """Yields the name of each measurement in a row, with both versions' figures in each round."""

    def interleaved(*inputs: str) -> tuple[list[Figures], list[Figures]]:
        sides = {"now": now, "then": then}
        calls = {side: functools.partial(getattr(x, row), *inputs) for side, x in sides.items()}
        turns = workers.interleave(calls, rounds)
        return turns["now"], turns["then"]

    if config := RECIPES.get(row):
        runs = [then.training(config, 0), *(now.training(config, seed) for seed in range(rounds))]
        theirs, *ours = in_turns(runs)
        yield config, ours, [theirs] * rounds
    elif row == "steps":
        yield from ((config, *interleaved(config)) for config in STEPS)
    else:
        yield row, *interleaved()


def compared(now: list[Figures], then: list[Figures]) -> dict[str, dict]:
    series = {name: [[x[name] for x in side] for side in (now, then)] for name in now[0]}
    return {
        name: {"now": ours, "then": theirs, "ratio": workers.ratio(ours, theirs)}
        for name, (ours, theirs) in series.items()
    }


def main(argv: list[str] | None = None) -> None:
    parser = workers.parser(__doc__)
    parser.add_argument(
        "rows", nargs="+", choices=["help", "refusal", "predict", "steps", *RECIPES]
    )
    parser.add_argument("--against", default="f8101ca", help="a commit (default: release 0.4.0)")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--flags", type=shlex.split, default=[], help="more for each training")
    options, results = parser.parse_args(argv), {}
    here = workers.ROOT, Path(sys.executable)
    places = {"now": here, "then": here if options.smoke else installed(options.against)}
    print(workers.machine())
    with tempfile.TemporaryDirectory() as folder:
        now, then = (Version(*x, Path(folder, name), options.flags) for name, x in places.items())
        for version in (now, then):
            version.scratch.mkdir()
        for row in options.rows:
            for name, ours, theirs in measurements(row, now, then, options.rounds):
                results[name] = compared(ours, theirs)
                for what, x in results[name].items():
                    medians = (f"{statistics.median(x[side]):.4g}" for side in ("now", "then"))
                    ratio = workers.spread(x["ratio"])
                    print(f"{name}, {what}: {' against '.join(medians)}, {ratio}", flush=True)
                workers.save(options.out, results)


if __name__ == "__main__":
    main()
