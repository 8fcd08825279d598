"""The other way that `vit-jax train` can go: a linear head on a frozen, pretrained model."""

import contextlib
import logging
import time
from typing import Any

import numpy as np

from vit_jax.cli import summary
from vit_jax.config.schema import Config
from vit_jax.data.source import Source
from vit_jax.storage.features import FeatureCache
from vit_jax.storage.metrics import MetricsWriter
from vit_jax.storage.run import Run
from vit_jax.system import hosts, parallel, terminal
from vit_jax.system.errors import UserError
from vit_jax.training import probe
from vit_jax.training.answers import answers_of
from vit_jax.training.evaluation import BATCH, Runner
from vit_jax.training.flops import image_flops
from vit_jax.training.images import ImageProblem, class_weights
from vit_jax.training.scores import Predictions

log = logging.getLogger(__name__)


def run_probe(config: Config, run: Run, began: float) -> dict[str, Any]:
    if hosts.are_several():
        raise UserError("config.finetune.probe runs on one host. Start a single process.")
    problem = ImageProblem.open(config, parallel.make_mesh())
    summary.introduce(problem, run, "a linear head on frozen features")
    with run.claimed(config, problem.card, problem.splits.fingerprints()):
        is_saved = run.checkpoints.load_newest_whole({"params": problem.pretrained["params"]})
        if is_saved and (result := run.result()):
            log.info("This run has already finished.")
        else:
            run.reopen(problem.card)
            result = _fit(problem, run)
            result = run.finish(result | {"total_seconds": round(time.monotonic() - began, 2)})
        summary.leave_report(run, problem.splits.test)
    return result


def _fit(problem: ImageProblem, run: Run) -> dict[str, Any]:
    """Chooses the head, saves the whole model, and scores it."""
    config, card, splits = problem.config, problem.card, problem.splits
    variables, classes = dict(problem.pretrained), len(card.class_names)
    runner = Runner(card, variables, config.dtype)
    weights = class_weights(config, splits.train, classes)
    with contextlib.closing(FeatureCache(card, variables, config.dtype)) as cache:
        train, val, test = (
            _examples(runner, cache, source, name, weights) for name, source in vars(splits).items()
        )
    head, row = _choose_head(train, val, classes, MetricsWriter(run.folder, 0))

    params = {**variables.pop("params"), "head": {"kernel": head.kernel, "bias": head.bias}}
    if not run.checkpoints.steps():
        run.checkpoints.prune(1, also=())
        run.checkpoints.save(1, {"params": params, "model_state": variables}, notes={})
        run.checkpoints.wait()
    predictions = Predictions(head.logits(test.features), test.labels)
    answers_of(predictions, splits.test, card.preprocessing).write(run.folder)
    return summary.result(card, problem.mesh, predictions.scores()) | {
        "val_accuracy": row.get("val_accuracy"),
        "penalty": head.penalty,
        "steps": 1,
        "train_examples": len(splits.train),
        "train_flops": len(splits.train) * image_flops(card, card.image_size),
    }


def _examples(
    runner: Runner, cache: FeatureCache, source: Source, name: str, weights: np.ndarray | None
) -> probe.Examples:
    features, labels = list[np.ndarray](), np.zeros(len(source), np.int32)
    with terminal.counter(f"Features, {name}", len(source), " images") as bar:
        for first in range(0, len(source), 2 * BATCH):
            indices = np.arange(first, min(first + 2 * BATCH, len(source)))
            pictures, labels[indices] = source.read(indices)
            pixels = runner.card.preprocessing.fit_all(pictures)
            features.extend(cache.features(pixels, lambda new: runner.outputs(new).features))
            bar.update(len(indices))
    return probe.Examples(
        np.array(features), labels, np.ones(len(labels)) if weights is None else weights[labels]
    )


def _choose_head(
    train: probe.Examples, val: probe.Examples, classes: int, writer: MetricsWriter
) -> tuple[probe.Head, dict[str, Any]]:
    """By the loss on the validation split, which is steadier than its accuracy. Logs each try."""
    has_val, tried = len(val.labels) > 0, []
    penalties = probe.PENALTIES if has_val else (probe.WITHOUT_VALIDATION,)
    for step, head in enumerate(probe.fit_heads(train, classes, penalties), start=1):
        row = {"step": step, "penalty": head.penalty, "train_loss": head.loss(train)}
        if has_val:
            scores = Predictions(head.logits(val.features), val.labels).scores()
            row |= {"val_loss": head.loss(val), "val_accuracy": scores["accuracy"]}
        writer.write(row)
        tried.append((head, row))
    head, row = min(tried, key=lambda pair: pair[1].get("val_loss", 0))
    if has_val:
        log.info(
            f"Chose the penalty {head.penalty:.0e}: validation accuracy {row['val_accuracy']:.2%}"
        )
    return head, row
