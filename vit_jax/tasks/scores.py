"""What a classifier's answers say about it."""

import collections
import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from scipy.special import log_softmax

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.source import Source
from vit_jax.storage.arrays import Answers
from vit_jax.system import terminal

MOST_IN_A_MATRIX = 2000  # classes; with more, the confusion matrix is given only as pairs
_MOST_COLUMNS = 20  # of a printed confusion matrix
_MISTAKES = 12
_THUMBNAIL = 96


@dataclasses.dataclass(frozen=True)
class Predictions:
    """A few numbers per example, so that memory does not grow with examples times classes."""

    labels: np.ndarray
    guesses: np.ndarray
    confidence: np.ndarray  # the probability of each guess
    losses: np.ndarray
    ranks: np.ndarray  # how many classes are ahead of the true one

    @classmethod
    def of(cls, batches: Iterable[tuple[np.ndarray, np.ndarray]]) -> "Predictions":
        """Takes batches of logits and labels."""

        def reduced(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, ...]:
            logs, rows = log_softmax(logits, axis=1), np.arange(len(labels))
            true, is_earlier = (
                logits[rows, labels, None],
                np.arange(logits.shape[1]) < labels[:, None],
            )
            ranks = ((logits > true) | ((logits == true) & is_earlier)).sum(axis=1)
            guesses = logits.argmax(axis=1).astype(np.int32)
            return labels, guesses, np.exp(logs.max(axis=1)), -logs[rows, labels], ranks

        return cls(*map(np.concatenate, zip(*(reduced(*batch) for batch in batches), strict=True)))

    def scores(self) -> dict[str, float]:
        return {
            "accuracy": float(np.mean(self.guesses == self.labels)),
            "loss": float(self.losses.mean(dtype=np.float64)),
            "examples": len(self.labels),
        }

    def details(self, class_names: Sequence[str]) -> dict[str, Any]:
        """The scores, their interval, top-5, each class, and the confusion matrix (true by row)."""
        count, is_right = len(class_names), self.guesses == self.labels
        right, true, guessed = (
            np.bincount(x, minlength=count)
            for x in (self.labels[is_right], self.labels, self.guesses)
        )
        pairs = collections.Counter(zip(self.labels.tolist(), self.guesses.tolist(), strict=True))
        fits = count <= MOST_IN_A_MATRIX
        return {
            **self.scores(),
            "interval": wilson_interval(int(right.sum()), len(self.labels)),
            "top5_accuracy": float(np.mean(self.ranks < 5)),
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

    def answers(self, source: Source, preprocessing: Preprocessing) -> Answers:
        """What reports show, with thumbnails of the most confident mistakes."""
        surest = np.argsort(-self.confidence, kind="stable")
        mistakes = surest[(self.guesses != self.labels)[surest]][:_MISTAKES]
        if max(preprocessing.height, preprocessing.width) > _THUMBNAIL:
            preprocessing = preprocessing.resized(_THUMBNAIL)
        pictures = np.zeros((0, *preprocessing.shape), np.uint8)
        if len(mistakes):
            pictures = preprocessing.fit_all(source.read(mistakes)[0])
        return Answers(self.labels, self.guesses, self.confidence, mistakes, pictures)


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The 95% confidence interval of an accuracy. It holds up near 100% and for few examples."""
    z = 1.959964
    centre = (right + z**2 / 2) / (total + z**2)
    half = z * math.sqrt(right * (total - right) / total + z**2 / 4) / (total + z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


def described(details: dict[str, Any]) -> str:
    """`Predictions.details`, for a terminal. Classes never seen or guessed are left out."""

    def percent(value: float | None) -> str:
        return "-" if value is None else f"{value:.1%}"

    pairs = {(true, guess): count for true, guess, count in details["confusion_pairs"]}
    shown, (low, high) = sorted({number for pair in pairs for number in pair}), details["interval"]
    classes = [details["classes"][number] for number in shown]
    rows = [
        [c["name"], f"{c['examples']:,}", percent(c["precision"]), percent(c["recall"])]
        for c in classes
    ]
    parts = [
        f"Accuracy {details['accuracy']:.2%} on {details['examples']:,} images "
        f"(95% confidence interval {low:.2%} to {high:.2%})\n"
        f"Top-5 accuracy {details['top5_accuracy']:.2%}",
        terminal.table([["class", "images", "precision", "recall"], *rows]),
    ]
    if len(shown) > _MOST_COLUMNS:
        return "\n\n".join([*parts, "The confusion matrix is too wide to print; --json has it."])
    letters = [chr(ord("a") + n) for n in range(len(shown))]  # names may be long, or numbers
    matrix = [
        [f"{letter}  {c['name']}", *(pairs.get((true, guess), 0) for guess in shown)]
        for letter, c, true in zip(letters, classes, shown, strict=True)
    ]
    return "\n\n".join([*parts, terminal.table([["true \\ predicted", *letters], *matrix])])
