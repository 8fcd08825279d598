"""Finds wrong labels by asking heads that were fitted without the photo in question.

The idea is that of confident learning (Northcutt, Jiang and Chuang, 2021). The heads are fitted a
second time without the first round's suspects, which would otherwise teach them wrongly.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from vit_jax.data.source import strata
from vit_jax.tasks.images import ImageTask
from vit_jax.training import folds
from vit_jax.training.selection import FOLDS, Candidate, Selection

_FOLDS = 5
_ROWS_AT_ONCE = 1024
_SUSPECT = 0.5  # a first round's score
_WRONG_TAG = 0.85  # a score, of odds of about 7 to 1
_TYPICAL_ERRORS = 8  # times the median error, from which a number is suspect


class Doubts(NamedTuple):
    scores: np.ndarray  # from 0 to 1
    suggestions: np.ndarray  # in the form of the labels


def wrong_labels(
    task: ImageTask,
    features: np.ndarray,
    labels: np.ndarray,
    groups: np.ndarray,
    widths: Mapping[str, int],
) -> Iterator[tuple[int, float, str]]:
    """Yields each suspect's number, its score and a better label. Copies must share a group."""
    classes, selection = strata(labels, task.name), Selection(task, features, labels, widths)
    candidates = selection.candidates(folds.assign(groups, classes, FOLDS))
    if len(candidates) < 2:
        return
    chosen, fold_of = selection.best(candidates), folds.assign(groups, classes, _FOLDS)
    first = _doubts(task, selection, chosen, fold_of, np.ones(len(labels), bool))
    is_trusted = first.scores <= _SUSPECT
    scores, suggestions = _doubts(task, selection, chosen, fold_of, is_trusted)
    # The commoner wrong labels are, the less evidence it takes to suspect one.
    least = max(0.4, 0.75 - 2 * float(np.mean(~is_trusted)))
    least = {"multilabel": _WRONG_TAG, "regression": _SUSPECT}.get(task.name, least)
    for n in np.flatnonzero(scores > least).tolist():
        yield n, float(scores[n]), _as_text(task, suggestions[n])


def _doubts(
    task: ImageTask, selection: Selection, chosen: Candidate, fold_of: np.ndarray, use: np.ndarray
) -> Doubts:
    """`use` marks the examples to fit to. The heads are calibrated on the others too."""
    labels, features, fitted = selection.labels, selection.features, []
    for fold in np.unique(fold_of):
        rows, train = np.flatnonzero(fold_of == fold), (fold_of != fold) & use
        if labels.ndim == 1:  # a class that the head has not seen would always look wrong
            rows = rows[np.isin(labels[rows], labels[train])]
        if len(rows) and train.any():
            count = -(-len(rows) // _ROWS_AT_ONCE)
            fitted.append((selection.fit(chosen, train), [rows[n::count] for n in range(count)]))
    doubts = Doubts(np.zeros(len(labels)), labels.copy())
    if not fitted:
        return doubts
    sample = [(head.logits(features[parts[0]]), labels[parts[0]]) for head, parts in fitted]
    rescaling = task.rescaling(*map(np.concatenate, zip(*sample, strict=True)))
    for head, parts in fitted:
        for part in parts:
            logits = rescaling(head.logits(features[part]))
            doubts.scores[part], doubts.suggestions[part] = _judged(task, logits, labels[part])
    if task.name == "regression":
        limit = max(_TYPICAL_ERRORS * np.median(doubts.scores), 1e-6)
        return doubts._replace(scores=doubts.scores / (doubts.scores + limit))
    return doubts


def _judged(task: ImageTask, logits: np.ndarray, labels: np.ndarray) -> Doubts:
    if task.name == "regression":
        return Doubts(task.judge(logits, labels).losses, task.activate(logits))
    if task.name == "multilabel":
        odds = np.where(labels > 0, logits, -logits)  # of each given answer, as logarithms
        corrected = np.where(1 - np.exp(odds.clip(None, 0)) > _WRONG_TAG, 1 - labels, labels)
        return Doubts(1 - np.exp(odds.min(axis=1).clip(None, 0)), corrected)
    given = logits[np.arange(len(labels)), labels]
    return Doubts(1 - np.exp(given - logits.max(axis=1)), logits.argmax(axis=1))


def _as_text(task: ImageTask, label: np.ndarray) -> str:
    if scales := task.runner.card.value_scales:
        return "|".join(f"{value:.10g}" for value in scales.rounded(label, 2))
    numbers = np.flatnonzero(label) if task.name == "multilabel" else [label]
    return "|".join(task.names[n] for n in numbers)
