"""`vit-jax evaluate`, and `vit_jax.evaluate`."""

import dataclasses
import json
import logging
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from vit_jax.config.schema import Config
from vit_jax.data import catalog
from vit_jax.data.source import Dataset, Source, labels_of
from vit_jax.data.text.pairs import all_pairs, open_pairs
from vit_jax.storage.run import Run
from vit_jax.system import runtime, terminal
from vit_jax.system.errors import UserError, listed
from vit_jax.text.interpreter import Interpreter
from vit_jax.training.evaluation import Runner

Opener = Callable[[str], Dataset]

_MOST_COLUMNS = 20  # of a printed confusion matrix

log = logging.getLogger(__name__)


def evaluate(
    model: str | os.PathLike[str], dataset: str | None = None, split: str | None = None
) -> dict[str, Any]:
    """Scores a model, and returns the object that `vit-jax evaluate --json` prints.

    Args:
      model: anything that `vit_jax.load` takes, or a translation run.
      dataset: a name, a folder or a table. By default, the run's own.
      split: by default, the test split.
    """
    runtime.log_to_stderr()
    model, run = os.fspath(model), Run.of_model(model)
    if run.holds_text():
        interpreter, variables = Interpreter.open(model)
        languages = interpreter.card.model.source, interpreter.card.model.target
        _, source = _data(model, dataset, split, lambda name: open_pairs(name, languages))
        return interpreter.scores(variables, *all_pairs(source))

    runner = Runner.open(model)
    runner.require_head()
    data, source = _data(model, dataset, split, catalog.open_dataset)
    names = list(runner.card.class_names)
    numbers = _numbers(data, source, names)
    predictions = runner.predictions(
        source, (run.config() if run.exists() else Config()).batch_eval
    )
    return dataclasses.replace(predictions, labels=numbers[predictions.labels]).details(names)


def command(model: str, dataset: str | None, split: str | None, as_json: bool) -> None:
    report = evaluate(model, dataset, split)
    if as_json:
        print(json.dumps(report))
    elif "bleu" in report:
        print(
            f"BLEU {report['bleu']:.2f} on {report['examples']:,} sentences (sacreBLEU's defaults)"
        )
        print(f"Perplexity {report['perplexity']:.2f} a subword")
    else:
        print(_described(report))


def _data(
    model: str, name: str | None, split: str | None, opener: Opener
) -> tuple[Dataset, Source]:
    run = Run.of_model(model)
    if run.exists() and (name is None or catalog.located(name) == run.config().dataset):
        data, source = _own_data(run, split, opener)
    elif name:
        data = opener(name)
        source = data.split(split or _split_to_score(data, name))
    else:
        raise UserError(f"{model} is not a run, so it has no test set. Name one with --dataset.")
    if not len(source):
        raise UserError(f"The split {split} holds no examples. Choose another --split.")
    return data, source


def _own_data(run: Run, split: str | None, opener: Opener) -> tuple[Dataset, Source]:
    """The run's own splits, held-out ones included."""
    config = run.config()
    try:
        data = opener(config.dataset)
    except UserError as error:
        raise UserError(f"{error}\nOr name other data to evaluate on, with --dataset.") from None
    splits, name = catalog.divide(data, config), "val" if split == "validation" else split or "test"
    if name not in vars(splits):
        return data, data.split(name)
    if changes := run.changes_in({name: splits.fingerprints()[name]}):
        log.warning(f"The dataset has changed since training: {changes}.")
    return data, getattr(splits, name)


def _split_to_score(data: Dataset, name: str) -> str:
    split = next((s for s in ("test", "validation") if s in data.split_names), data.split_names[0])
    log.info(f"Scoring {'all' if len(data.split_names) == 1 else f'the {split} split'} of {name}.")
    return split


def _numbers(data: Dataset, source: Source, names: list[str]) -> np.ndarray:
    """The model's number for each of the data's classes, matched by name."""
    if list(data.class_names) == names:
        return np.arange(len(names))
    known = {name: number for number, name in enumerate(names)}
    present = [data.class_names[label] for label in np.unique(labels_of(source))]
    if unknown := [name for name in present if name not in known]:
        raise UserError(
            "The data has classes that the model lacks. Rename or remove them:"
            + listed(unknown, 10)
        )
    return np.array([known.get(name, -1) for name in data.class_names])


def _described(report: dict[str, Any]) -> str:
    def percent(value: float | None) -> str:
        return "-" if value is None else f"{value:.1%}"

    (low, high), confusion = report["interval"], np.array(report["confusion"])
    shown = np.flatnonzero(confusion.sum(axis=0) + confusion.sum(axis=1))
    classes = [report["classes"][number] for number in shown]
    rows = [
        [c["name"], f"{c['examples']:,}", percent(c["precision"]), percent(c["recall"])]
        for c in classes
    ]
    parts = [
        f"Accuracy {report['accuracy']:.2%} on {report['examples']:,} images "
        f"(95% confidence interval {low:.2%} to {high:.2%})\n"
        f"Top-5 accuracy {report['top5_accuracy']:.2%}",
        terminal.table([["class", "images", "precision", "recall"], *rows]),
    ]
    if len(shown) > _MOST_COLUMNS:
        return "\n\n".join([*parts, "The confusion matrix is too wide to print; --json has it."])
    letters = [chr(ord("a") + n) for n in range(len(shown))]  # names may be long, or numbers
    matrix = [
        [f"{letter}  {c['name']}", *confusion[number, shown]]
        for letter, c, number in zip(letters, classes, shown, strict=True)
    ]
    return "\n\n".join([*parts, terminal.table([["true \\ predicted", *letters], *matrix])])
