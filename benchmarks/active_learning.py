"""Simulates the labelling loop, and draws accuracy against labels for chosen and random photos.

    python -m benchmarks.active_learning pool/ pool-answers.csv test/ --figure=labels.png

Each round runs the commands that a user would: `label --json`, whose photos get their labels from
the table of answers, then `train` with finetune.py. Its model is scored on the test folder. A seed
draws the four fifths of the pool that both ways of choosing then get.
"""

import argparse
import contextlib
import csv
import io
import json
import tempfile
from pathlib import Path

import numpy as np

from vit_jax.data import catalog
from vit_jax.main import main as vit_jax
from vit_jax.predict.model import Model
from vit_jax.report import drawing
from vit_jax.system import files, terminal

WAYS = ("chosen", "random")


def command(*words: object) -> list[dict]:
    """Runs a command in this process, which keeps its compiled programs. Returns its JSON lines."""
    with contextlib.redirect_stdout(io.StringIO()) as out, terminal.quiet():
        if vit_jax([str(word) for word in words]):
            raise SystemExit(f"{words[0]} failed.")
    return [json.loads(line) for line in out.getvalue().splitlines()]


def simulate(way: str, seed: int, options: argparse.Namespace, folder: Path) -> list[float]:
    """Returns the test accuracy after each round."""
    with options.answers.open() as file:
        answers = {Path(row["path"]).name: row["label"] for row in csv.DictReader(file)}
    names = np.random.default_rng(seed).permutation(sorted(answers))[: 4 * len(answers) // 5]
    (pool := folder / "pool").mkdir()
    for name in names:
        (pool / name).symlink_to((options.pool / name).resolve())

    table, model, labelled, accuracies = folder / "labels.csv", options.model, list[str](), []
    for total in options.labels:
        if way == "chosen":
            flags = f"--model={model}", f"--out={table}", f"--count={total - len(labelled)}"
            labelled += [Path(x["path"]).name for x in command("label", pool, *flags, "--json")]
        else:
            labelled = list(names[:total])
        table.write_text("path,label\n" + "".join(f"pool/{x},{answers[x]}\n" for x in labelled))
        model = folder / f"run{total}"
        flags = f"--config.dataset={table}", f"--config.pretrained={options.model}"
        command("train", "--config=finetune", *flags, "--config.report=false", f"--workdir={model}")
        accuracies.append(accuracy(model, options.test))
    return accuracies


def accuracy(model: Path, test: Path) -> float:
    """Returns the accuracy on a folder of classes. A class without a label yet counts as wrong."""
    with terminal.quiet():
        opened, data = Model.open(model), catalog.open_dataset(str(test))
        evaluator, source = opened.image_evaluator, data.split("train")
        matching = evaluator.task.matching(data, source, lenient=True)
        return evaluator.answer(opened.variables, source, matching).scores()["accuracy"]


def draw(labels: list[int], results: dict[str, np.ndarray], path: Path) -> None:
    with drawing.styled():
        figure, axes = drawing.canvas()
        for number, (way, found) in enumerate(results.items()):
            colour = drawing.colour(number)
            axes.plot(labels, 100 * found.mean(axis=0), "o-", color=colour, label=f"{way} photos")
            ends = 100 * found.min(axis=0), 100 * found.max(axis=0)
            axes.fill_between(labels, *ends, color=colour, alpha=0.15, linewidth=0)
        axes.set(xlabel="labels", ylabel="test accuracy, %", xticks=labels)
        axes.set_title(f"The mean and the range of {len(found)} seeds")
        axes.legend(loc="lower right")
        drawing.save_png(figure, files.resolve(path))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pool", type=Path, help="a flat folder of photos")
    parser.add_argument("answers", type=Path, help="a CSV file with their path and label")
    parser.add_argument("test", type=Path, help="other photos, in a folder for each class")
    parser.add_argument("--labels", type=int, nargs="+", default=[40, 70, 100], help="in all")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--model", default="hf:facebook/dinov2-small")
    parser.add_argument("--figure", type=Path, help="a PNG file")
    options, results = parser.parse_args(argv), {way: [] for way in WAYS}
    for seed in range(options.seeds):
        for way in WAYS:
            with tempfile.TemporaryDirectory() as folder:
                results[way].append(simulate(way, seed, options, Path(folder)))
            print(json.dumps({"way": way, "seed": seed, "accuracy": results[way][-1]}), flush=True)
    means = {way: np.mean(found, axis=0).round(4).tolist() for way, found in results.items()}
    print(json.dumps({"labels": options.labels, "mean": means}))
    if options.figure:
        draw(options.labels, {way: np.array(x) for way, x in results.items()}, options.figure)


if __name__ == "__main__":
    main()
