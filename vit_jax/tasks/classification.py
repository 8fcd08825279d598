"""Classification: one class for each image."""

import collections
import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import optax
import scipy
from jaxtyping import Array

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.source import Source
from vit_jax.storage.arrays import Answers
from vit_jax.tasks.predictions import MISTAKES, Predictions, calibration_error, percent, thumbnails
from vit_jax.tasks.task import Baseline, ImageTask, Metric, Scores, Table
from vit_jax.tasks.uncertainty import accuracy_interval

MOST_IN_A_MATRIX = 2000  # classes; with more, the confusion matrix is given only as pairs
_MOST_COLUMNS = 20  # of a printed confusion matrix
_PAIRS = 6  # how many of the most confused pairs of classes are shown
_PAIR_PHOTOS = 4
_FEWEST_FOR_TOP_5 = 11  # classes; with fewer, five guesses at random are right half of the time


def _share_of_commonest_class(labels: np.ndarray) -> float:
    return float(np.bincount(labels).max() / len(labels))


COMMONEST_CLASS = Baseline("always guessing the commonest class", _share_of_commonest_class)
ACCURACY = Metric("accuracy", "accuracy", is_share=True, baseline=COMMONEST_CLASS)


class Classification(ImageTask):
    name = "classification"
    metric = validation_metric = ACCURACY
    probe_heads = ("logistic", "whitened", "discriminant")
    rescaling = "temperature"

    def targets(self, labels: Array) -> Array:
        return jax.nn.one_hot(labels, len(self.names))

    def smoothed(self, targets: Array, amount: float) -> Array:
        return optax.smooth_labels(targets, amount)

    def balancing_weights(self, labels: np.ndarray) -> np.ndarray:
        counts = np.bincount(labels, minlength=len(self.names))
        return (len(labels) / len(counts) / counts.clip(1)).astype(np.float32)

    def loss(self, logits: Array, targets: Array) -> Array:
        return optax.softmax_cross_entropy(logits, targets)

    def training_metrics(self, logits: Array, targets: Array) -> dict[str, Array]:
        return {"accuracy": logits.argmax(axis=1) == targets.argmax(axis=1)}

    def activate(self, logits: Any) -> Any:
        return jax.nn.softmax(logits)

    def prediction(self, outputs: np.ndarray, top: int) -> dict[str, Any]:
        return likeliest(outputs, self.names, top)

    def caption(self, outputs: np.ndarray) -> str:
        return f"{self.names[outputs.argmax()][:30]}: {outputs.max():.0%}"

    def certainty(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.max(axis=-1)

    def predictions(self, logits: np.ndarray, labels: np.ndarray) -> "ClassPredictions":
        return ClassPredictions.of(logits, labels)

    def breakdown(self, scores: Scores) -> list[str | Table]:
        return _by_class(scores)

    def doubts(self, logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, list[str]]:
        given = logits[np.arange(len(labels)), labels]
        suggestions = [self.names[n] for n in logits.argmax(axis=1)]
        return 1 - np.exp(given - logits.max(axis=1)), suggestions


def likeliest(probabilities: np.ndarray, names: tuple[str, ...], top: int) -> dict[str, Any]:
    best = [
        {"label": names[n], "index": int(n), "probability": float(probabilities[n])}
        for n in np.argsort(-probabilities, kind="stable")[:top]
    ]
    return {**best[0], "top": best}


@dataclasses.dataclass(frozen=True)
class ClassPredictions(Predictions):
    """A classifier's predictions.

    It keeps a few numbers per example, so that memory does not grow with examples times classes.
    """

    confidence: np.ndarray  # the probability of each guess
    ranks: np.ndarray  # how many classes are ahead of the true one

    @classmethod
    def of(cls, logits: np.ndarray, labels: np.ndarray) -> "ClassPredictions":
        logs, rows = scipy.special.log_softmax(logits, axis=1), np.arange(len(labels))
        true, is_earlier = logits[rows, labels, None], np.arange(logits.shape[1]) < labels[:, None]
        ranks = ((logits > true) | ((logits == true) & is_earlier)).sum(axis=1)
        guesses = logits.argmax(axis=1).astype(np.int32)
        return cls(labels, guesses, -logs[rows, labels], np.exp(logs.max(axis=1)), ranks)

    @property
    def certainty(self) -> np.ndarray:
        return self.confidence

    def scores(self, groups: np.ndarray | None = None) -> dict[str, Any]:
        interval = (
            {} if groups is None else {"interval": [*accuracy_interval(self.is_right, groups)]}
        )
        return {
            "accuracy": float(self.is_right.mean()),
            **interval,
            "baseline_accuracy": COMMONEST_CLASS.score(self.labels),
            "balanced_accuracy": balanced_accuracy(self.labels, self.guesses),
            **super().scores(groups),
        }

    def details(
        self, class_names: Sequence[str], groups: np.ndarray | None = None
    ) -> dict[str, Any]:
        """Returns the scores, with top-5 accuracy, per-class scores and the confusion matrix.

        The matrix has a row for each true class.
        """
        count, is_right = len(class_names), self.is_right
        right, true, guessed = (
            np.bincount(x, minlength=count)
            for x in (self.labels[is_right], self.labels, self.guesses)
        )
        pairs = collections.Counter(zip(self.labels.tolist(), self.guesses.tolist(), strict=True))
        fits = count <= MOST_IN_A_MATRIX
        return {
            **self.scores(groups),
            "top5_accuracy": float(np.mean(self.ranks < 5)),
            "calibration_error": calibration_error(self.confidence, is_right),
            "classes": [
                {
                    "name": name,
                    "examples": int(true[n]),
                    "precision": float(right[n] / guessed[n]) if guessed[n] else None,
                    "recall": float(right[n] / true[n]) if true[n] else None,
                }
                for n, name in enumerate(class_names)
            ],
            "confusion": [[pairs[a, b] for b in range(count)] for a in range(count)]
            if fits
            else None,
            "confusion_pairs": [[*pair, number] for pair, number in sorted(pairs.items())],
        }

    def by_name(self, names: Sequence[str]) -> dict[str, float]:
        right, true = (np.bincount(self.labels, weights) for weights in (self.is_right, None))
        return {names[n]: right[n] / true[n] for n in np.flatnonzero(true).tolist()}

    def columns(self, names: Sequence[str]) -> dict[str, list]:
        return {
            "label": [names[n] for n in self.labels],
            "predicted": [names[n] for n in self.guesses],
            "probability": self.confidence.tolist(),
            "correct": self.is_right.tolist(),
        }

    def answers(self, source: Source, preprocessing: Preprocessing) -> Answers:
        """Returns the answers, with thumbnails of confident mistakes and of confused classes."""
        surest = np.argsort(-self.confidence, kind="stable")
        wrong, confused = surest[~self.is_right[surest]], self._confused(surest)
        pictures = thumbnails(source, np.append(wrong[:MISTAKES], confused.clip(0)), preprocessing)
        first, rest = np.split(pictures, [len(wrong[:MISTAKES])])
        pairs = confused, rest.reshape(*confused.shape, *rest.shape[1:])
        return Answers(self.labels, self.guesses, self.confidence, wrong[:MISTAKES], first, *pairs)

    def _confused(self, order: np.ndarray) -> np.ndarray:
        """Returns a row of example numbers for each of the most confused pairs of classes.

        A row has examples that were mistaken for the other class, and then a correct example of
        that class. A missing example is -1.
        """
        labels, guesses = self.labels[order], self.guesses[order]
        rows = [
            [
                *_first(order[(labels == true) & (guesses == guess)], _PAIR_PHOTOS - 1),
                *_first(order[(labels == guess) & (guesses == guess)], 1),
            ]
            for true, guess, _ in most_confused(self.labels, self.guesses)
        ]
        return np.array(rows, np.int64).reshape(-1, _PAIR_PHOTOS)


def _first(numbers: np.ndarray, count: int) -> list[int]:
    return [*numbers[:count], *[-1] * count][:count]


def balanced_accuracy(labels: np.ndarray, guesses: np.ndarray) -> float:
    """Returns the mean recall of the classes that occur, so that each counts equally."""
    right, true = np.bincount(labels, labels == guesses), np.bincount(labels)
    return float(np.mean(right[true > 0] / true[true > 0]))


def most_confused(labels: np.ndarray, guesses: np.ndarray) -> list[tuple[int, int, int]]:
    """Returns the commonest mistakes, as (true class, predicted class, count)."""
    counts = collections.Counter(zip(labels.tolist(), guesses.tolist(), strict=True))
    mistakes = [(true, guess, count) for (true, guess), count in counts.items() if true != guess]
    return sorted(mistakes, key=lambda row: (-row[2], row))[:_PAIRS]


def _by_class(details: Scores) -> list[str | Table]:
    """Returns a table of the classes and the confusion matrix, without classes that never occur."""
    pairs = {(true, guess): count for true, guess, count in details["confusion_pairs"]}
    shown = sorted({number for pair in pairs for number in pair})
    classes = [details["classes"][number] for number in shown]
    rows = [
        [
            *(c["name"], f"{c['examples']:,}", f"{pairs.get((n, n), 0):,}"),
            *(percent(c["precision"]), percent(c["recall"])),
        ]
        for n, c in zip(shown, classes, strict=True)
    ]
    has_top5 = len(details["classes"]) >= _FEWEST_FOR_TOP_5
    top5 = f"Top-5 accuracy {details['top5_accuracy']:.2%}\n" if has_top5 else ""
    parts: list[str | Table] = [
        f"{top5}Expected calibration error {details['calibration_error']:.3f}",
        Table([["class", "images", "right", "precision", "recall"], *rows]),
    ]
    if len(shown) > _MOST_COLUMNS:
        names = [entry["name"] for entry in details["classes"]]
        worst = sorted((pair for pair in pairs if pair[0] != pair[1]), key=lambda p: -pairs[p])
        rows = [[names[true], names[guess], pairs[true, guess]] for true, guess in worst[:_PAIRS]]
        parts += [Table([["true", "predicted", "images"], *rows], 2)] if rows else []
        return [*parts, "The confusion matrix is too wide to print; --json has it."]
    letters = [chr(ord("a") + n) for n in range(len(shown))]  # names may be long, or numbers
    matrix = [
        [f"{letter}  {c['name']}", *(pairs.get((true, guess), 0) for guess in shown)]
        for letter, c, true in zip(letters, classes, shown, strict=True)
    ]
    return [*parts, Table([["true \\ predicted", *letters], *matrix])]
