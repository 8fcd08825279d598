"""Each contender lives in a process of its own, which waits until it is asked to work.

So turns can be interleaved, peak memory is each one's own, and PyTorch may use another Python.
A request and its reply are one JSON line each. This file imports neither JAX nor PyTorch.
"""

import argparse
import contextlib
import json
import os
import platform
import resource
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
SMOKE = {  # turns a ViT's config into one that trains in a second, on data that needs no download
    **{"dataset": "fashion_mnist_sample", "train_split": "train[:100]", "val_split": "None"},
    **{"test_split": "test[:37]", "image_size": "28", "batch": "16", "augment.scales": "1"},
    **{"model.patch_size": "7", "model.width": "16", "model.depth": "1", "model.heads": "2"},
    **{"model.mlp_dim": "16", "optimizer.name": "adamw", "augment.crop": "2"},
    "model.relative_bias": "false",
}


class Worker(contextlib.AbstractContextManager):
    def __init__(self, module: str, spec: Any, python: str = sys.executable, **env: str) -> None:
        self.started = time.perf_counter()
        self._process = subprocess.Popen(
            [python, "-m", f"benchmarks.{module}", json.dumps(spec)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env={**os.environ, **env},
        )

    def ask(self, method: str, *args: Any) -> Any:
        with contextlib.suppress(BrokenPipeError):
            print(json.dumps([method, *args]), file=self._process.stdin, flush=True)
        if not (reply := self._process.stdout.readline()):
            raise SystemExit(f"{self._process.args[2]} failed; its error is above.")
        return json.loads(reply)

    def __exit__(self, kind: object, *error: object) -> None:
        if kind:  # it may be in the middle of a long compilation
            self._process.kill()
        with contextlib.suppress(BrokenPipeError):
            self._process.stdin.close()
        self._process.wait()


def parser(description: str) -> argparse.ArgumentParser:
    """With the flags that every benchmark has."""
    result = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawTextHelpFormatter
    )
    result.add_argument("--out", help="a JSON file for the results")
    result.add_argument("--smoke", action="store_true", help="a tiny run; its figures mean nothing")
    return result


def torch_modes(smoke: bool) -> dict[str, dict[str, bool]]:
    """The ways to run PyTorch, by name, as fields of a worker's spec. The fastest is our peer.

    A CPU without bfloat16 instructions emulates them slowly, so autocast is left out there. A smoke
    run has one mode, because torch.compile takes minutes.
    """
    precisions = ["float32"] + ["bfloat16"] * ("_bf16" in _cpu_info().get("flags", ""))
    modes = {
        f"{way} {precision}": {"compile": way == "compiled", "autocast": precision == "bfloat16"}
        for way in ("eager", "compiled")
        for precision in precisions
    }
    return {"eager float32": modes["eager float32"]} if smoke else modes


def fastest(speeds: Mapping[str, list[float]], names: Iterable[str]) -> str:
    return max(names, key=lambda name: statistics.median(speeds[name]))


def serve(make: Callable[[Any], Any]) -> None:
    """A worker's main function: builds the contender, then calls its methods on request."""
    replies, sys.stdout = sys.stdout, sys.stderr
    contender = make(json.loads(sys.argv[1]))
    for line in sys.stdin:
        method, *args = json.loads(line)
        reply = _peak_megabytes() if method == "peak" else getattr(contender, method)(*args)
        print(json.dumps(reply), file=replies, flush=True)


def interleave(turns: Mapping[str, Callable[[], float]], rounds: int) -> dict[str, list[float]]:
    """Gives each its turn, `rounds` times, in an order that reverses each round."""
    results: dict[str, list[float]] = {name: [] for name in turns}
    for number in range(rounds):
        for name in list(turns)[:: -1 if number % 2 else 1]:
            results[name].append(turns[name]())
    return results


def ratio(ours: list[float], theirs: list[float]) -> dict[str, float]:
    """The median, lowest and highest of the ratios within each round."""
    ratios = [a / b for a, b in zip(ours, theirs, strict=True)]
    return {"median": statistics.median(ratios), "low": min(ratios), "high": max(ratios)}


def spread(of: Mapping[str, float]) -> str:
    return f"{of['median']:.2f}x ({of['low']:.2f} to {of['high']:.2f})"


def best_rate(work: Callable[[], Any], amount: float) -> float:
    def once() -> float:
        start = time.perf_counter()
        work()
        return amount / (time.perf_counter() - start)

    return max(once() for _ in range(8))


def save(path: str | None, results: Any) -> None:
    if path:
        rounded = json.loads(json.dumps(results), parse_float=lambda x: float(f"{float(x):.5g}"))
        Path(path).write_text(
            json.dumps({"machine": machine(), "results": rounded}, indent=1) + "\n"
        )


def machine() -> str:
    info = _cpu_info()
    facts = [f"{name} {info[name]}" for name in ("cpu family", "model") if name in info]
    facts += [x for x in ("avx512f", "avx512_bf16", "amx_bf16") if x in info.get("flags", "")]
    name = info.get("model name", platform.processor())
    return ", ".join([f"{os.cpu_count()} cores of {name}", *facts])


def _cpu_info() -> dict[str, str]:
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    return {name.strip(): value.strip() for name, _, value in (x.partition(":") for x in lines)}


def _peak_megabytes() -> float:
    status = Path("/proc/self/status")
    if not status.exists():  # macOS, which counts bytes
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # Linux's ru_maxrss would include the parent's peak.
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
