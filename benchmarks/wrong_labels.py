"""Scores `vit-jax audit` on CIFAR-10 images that carry a crowd worker's labels.

python -m benchmarks.wrong_labels LABELS.txt

The file has a class's number for each of the first training images, as CIFAR-10N gives them.
"""

import argparse
import csv
import json
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from vit_jax.data.catalog import open_dataset
from vit_jax.main import main as vit_jax

TUNED_ON = 2000  # the audit's thresholds were chosen on this many of the first images


def audit(images: np.ndarray, labels: np.ndarray, flags: list[str]) -> dict[int, int]:
    """The suggestion for each image whose label is flagged."""
    with tempfile.TemporaryDirectory() as folder:
        for n, (image, label) in enumerate(zip(images, labels, strict=True)):
            Path(folder, "photos", str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray(image.squeeze()).save(Path(folder, "photos", str(label), f"{n}.png"))
        if status := vit_jax(["audit", f"{folder}/photos", f"--out={folder}", *flags]):
            raise SystemExit(status)
        rows = csv.DictReader(Path(folder, "audit.csv").read_text().splitlines())
        return {
            int(Path(r["path"]).stem): int(r["suggestion"]) for r in rows if r["issue"] == "label"
        }


def scores(suggested: np.ndarray, given: np.ndarray, true: np.ndarray) -> dict[str, float]:
    is_wrong, is_flagged = given != true, suggested != given
    found = int((is_wrong & is_flagged).sum())
    return {
        "images": len(true),
        "wrong": int(is_wrong.sum()),
        "precision": found / max(1, int(is_flagged.sum())),
        "recall": found / max(1, int(is_wrong.sum())),
        "right_suggestions": int((is_wrong & (suggested == true)).sum()) / max(1, found),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("labels", type=Path)
    parser.add_argument("--dataset", default="cifar10")
    parser.add_argument("--out", type=Path, default=Path("benchmarks/results/wrong_labels.json"))
    options, flags = parser.parse_known_args(argv)
    given = np.loadtxt(options.labels, int)
    images, true = open_dataset(options.dataset).split("train").read(np.arange(len(given)))
    suggested = given.copy()
    for n, label in audit(images, given, flags).items():
        suggested[n] = label
    parts = {"all": slice(None), "not tuned on": slice(TUNED_ON, None)}
    results = {name: scores(suggested[x], given[x], true[x]) for name, x in parts.items()}
    options.out.write_text(json.dumps({"results": results}, indent=2) + "\n")
    print(json.dumps(results))


if __name__ == "__main__":
    main()
