"""Calibrates a trained model on its validation split.

Rescaling the logits makes probabilities come true as often as they claim. Weak priors hold the
result near the logits as they are, which matters only for a few examples. The rest of the
calibration is what the model needs in order to decide: thresholds, reference features for
out-of-distribution detection, and the validation answers that a promised precision rests on.
"""

import dataclasses
import math
from typing import NamedTuple

import numpy as np
import scipy

from vit_jax.data.photos.collection import groups_of
from vit_jax.data.source import Source, Splits, sample_of
from vit_jax.models.tracing import Tree
from vit_jax.predict import out_of_distribution
from vit_jax.predict.runner import ImageRunner
from vit_jax.storage.arrays import Calibration
from vit_jax.tasks.predictions import Predictions
from vit_jax.tasks.task import ImageTask, image_task

_LOG_SCALES = (-12.0, 6.0)
_MOST_VALIDATION = 10_000  # images that calibrate a model
_MOST_LOGITS = 2**24  # the limit on those images times the model's outputs
_FOLDS = 5  # for scoring thresholds on validation examples that did not choose them


class Head(NamedTuple):
    """The weights of a linear head, as NumPy arrays."""

    kernel: np.ndarray
    bias: np.ndarray

    def logits(self, features: np.ndarray) -> np.ndarray:
        """Returns the logits. Features beyond the head's input width are ignored."""
        return features[:, : len(self.kernel)] @ self.kernel + self.bias

    def put_in(self, variables: Tree) -> Tree:
        """Returns a network's variables, with this head in place of their own."""
        return {**variables, "params": {**variables["params"], "head": self._asdict()}}


class Rescaling(NamedTuple):
    scale: np.ndarray  # these broadcast to [outputs]
    shift: np.ndarray

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return logits * self.scale + self.shift

    def of(self, head: Head) -> Head:
        return Head(head.kernel * self.scale, self(head.bias))


UNCHANGED = Rescaling(np.ones(1, np.float32), np.zeros(1, np.float32))


def temperature(logits: np.ndarray, labels: np.ndarray) -> Rescaling:
    """Returns a temperature scaling (Guo et al., 2017): one factor, which changes no prediction.

    Minimising the cross-entropy finds it roughly, and the Brier score refines it, because a few
    wrong labels sway the cross-entropy until every answer seems unsure. The labels are smoothed by
    one example's worth, or a split without mistakes would give unbounded confidence.
    """
    logits = (logits - logits.max(axis=1, keepdims=True)).clip(-1e6)
    right, doubt = logits[np.arange(len(labels)), labels], 1 / (len(labels) + 2)
    runner_up = np.partition(logits, -2, axis=1)[:, -2]
    wanted = np.array([1 - doubt, doubt]) @ np.array([right, runner_up])

    def exponentials(x: np.ndarray, log_scale: float) -> np.ndarray:
        return np.exp((math.exp(log_scale) * x).clip(-30))

    def cross_entropy(log_scale: float) -> float:
        totals = exponentials(logits, log_scale).sum(axis=1)
        return np.sum(np.log(totals) - math.exp(log_scale) * wanted) + log_scale**2 / 8

    def brier(log_scale: float) -> float:
        each, first, second = (exponentials(x, log_scale) for x in (logits, right, runner_up))
        totals, hits = each.sum(axis=1, dtype=float), (1 - doubt) * first + doubt * second
        return np.sum(np.square(each).sum(axis=1) / totals**2 - 2 * hits / totals)

    options = {"xatol": 5e-3}
    rough = scipy.optimize.minimize_scalar(cross_entropy, bounds=_LOG_SCALES, options=options).x
    best = scipy.optimize.minimize_scalar(
        brier, bounds=(rough - 0.7, rough + 0.7), options=options
    ).x
    return UNCHANGED._replace(scale=np.exp([best], dtype=np.float32))


def platt(logits: np.ndarray, labels: np.ndarray) -> Rescaling:
    """Returns a Platt scaling (Platt, 1999): a factor and a shift for each label.

    It is fitted to Platt's smoothed targets.
    """
    positives, count = labels.sum(axis=0), len(labels)
    targets = np.where(labels > 0, (positives + 1) / (positives + 2), 1 / (count - positives + 2))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        log_scale, shift = flat.reshape(2, -1)
        scaled = logits * np.exp(log_scale)
        loss = np.sum(np.logaddexp(0, scaled + shift) - targets * (scaled + shift))
        errors = scipy.special.expit(scaled + shift) - targets
        gradient = np.concatenate([(errors * scaled).sum(axis=0), errors.sum(axis=0)])
        return loss + flat @ (priors * flat) / 2, gradient + priors * flat

    outputs = logits.shape[1]
    priors, bounds = np.repeat([1 / 4, 1 / 25], outputs), [_LOG_SCALES, (None, None)]
    start, bounds = np.zeros(2 * outputs), [pair for pair in bounds for _ in range(outputs)]
    best = scipy.optimize.minimize(objective, start, method="L-BFGS-B", jac=True, bounds=bounds)
    log_scale, shift = np.where((positives > 0) & (positives < count), best.x.reshape(2, -1), 0)
    return Rescaling(np.exp(log_scale).astype(np.float32), shift.astype(np.float32))


RESCALINGS = {"temperature": temperature, "platt": platt}


def rescaling_for(task: ImageTask, logits: np.ndarray, labels: np.ndarray) -> Rescaling:
    return RESCALINGS[task.rescaling](logits, labels) if task.rescaling else UNCHANGED


def validation_outputs(
    runner: ImageRunner, variables: Tree, val: Source, batch: int
) -> list[np.ndarray]:
    """Returns the logits, the features and the labels of a bounded number of examples."""
    batches = runner.batches(variables, _sample(runner, val), batch, len(val))
    return [*map(np.concatenate, zip(*((*output, y) for output, y in batches), strict=True))]


def calibrate(runner: ImageRunner, variables: Tree, splits: Splits, batch: int) -> Calibration:
    """Returns a model's thresholds, out-of-distribution references and validation answers."""
    task, thresholds, features = image_task(runner.card), None, None
    if len(splits.val):
        logits, features, labels = validation_outputs(runner, variables, splits.val, batch)
        thresholds = task.choose_thresholds(logits, labels)
    sample = sample_of(splits.train, out_of_distribution.MOST_CANDIDATES)
    batches = runner.for_training().batches(variables, sample, batch, len(splits.val))
    known = np.concatenate([output.features for output, _ in batches])
    calibration = out_of_distribution.with_references(Calibration(thresholds), known, features)
    if features is None:
        return calibration
    groups = groups_of(_sample(runner, splits.val))
    is_unknown = out_of_distribution.is_unknown(calibration, features)
    # Out-of-distribution images go to review.
    rows = slice(None) if is_unknown is None else ~is_unknown
    outcomes = _outcomes(task, logits[rows], labels[rows], groups[rows])
    return dataclasses.replace(calibration, **outcomes).of_split(splits.val)


def _sample(runner: ImageRunner, val: Source) -> Source:
    return sample_of(val, min(_MOST_VALIDATION, _MOST_LOGITS // len(runner.card.class_names)))


def _outcomes(
    task: ImageTask, logits: np.ndarray, labels: np.ndarray, groups: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns the validation answers that a promised precision rests on, if the task has any.

    Thresholds for labels look too good on the photos that chose them. So each fold of groups is
    answered with thresholds that the other folds chose.
    """
    folds, parts = np.unique(groups, return_inverse=True)[1] % _FOLDS, []
    for fold in np.unique(folds):
        held, rest = folds == fold, folds != fold
        thresholds = task.choose_thresholds(logits[rest], labels[rest]) if rest.any() else None
        parts.append(image_task(task.card, thresholds).predictions(logits[held], labels[held]))
    if not parts or (answers := Predictions.joined(parts)).certainty is None:
        return {}
    return {
        "confidence": answers.certainty,
        "is_right": answers.is_right,
        "groups": groups[np.argsort(folds, kind="stable")].astype(np.int32),
    }
