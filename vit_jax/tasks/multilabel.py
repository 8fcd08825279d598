"""Multi-label classification: any number of labels for each image. Each output is a yes or a no."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax
import numpy as np
import optax
import scipy
from jaxtyping import Array

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.source import Source
from vit_jax.storage.arrays import Answers
from vit_jax.tasks.classification import ClassPredictions, likeliest
from vit_jax.tasks.predictions import MISTAKES, Predictions, calibration_error, percent, thumbnails
from vit_jax.tasks.task import Baseline, ImageTask, Metric, Scores, Table

_EVEN_ODDS = 0.5  # the threshold of a label for which validation gave none
_WRONG_TAG = 0.85  # an audit's doubt at odds of about 7 to 1 against a label
_PERMUTATIONS = 512  # of a paired test, which is therefore exact for up to nine groups


def _mean_prevalence(labels: np.ndarray) -> float:
    """Returns the mean prevalence of the labels that occur: the mAP of constant scores."""
    prevalences = labels.mean(axis=0)
    return float(prevalences[prevalences > 0].mean()) if labels.any() else 0.0


CONSTANT_SCORES = Baseline("giving every image the same scores", _mean_prevalence)


class MultiLabel(ImageTask):
    name = "multilabel"
    metric = validation_metric = Metric(
        "mean_average_precision", "mean average precision", format=".3f", baseline=CONSTANT_SCORES
    )
    probe_heads = ("logistic", "ridge")
    rescaling = "platt"
    least_doubt = _WRONG_TAG

    @property
    def thresholds(self) -> np.ndarray:
        stored = self.stored_thresholds
        return np.full(len(self.names), _EVEN_ODDS, np.float32) if stored is None else stored

    def targets(self, labels: Array) -> Array:
        return labels

    def smoothed(self, targets: Array, amount: float) -> Array:
        return targets + amount * (0.5 - targets)

    def loss(self, logits: Array, targets: Array) -> Array:
        return optax.sigmoid_binary_cross_entropy(logits, targets).mean(axis=1)

    def choose_thresholds(self, logits: np.ndarray, labels: np.ndarray) -> np.ndarray:
        found = map(best_threshold, scipy.special.expit(logits).T, labels.T)
        return np.array([_EVEN_ODDS if x is None else x for x in found], np.float32)

    def activate(self, logits: Any) -> Any:
        return jax.nn.sigmoid(logits)

    def predictions(self, logits: np.ndarray, labels: np.ndarray) -> "LabelPredictions":
        extra = logits.shape[1] - len(self.names)  # labels that only the data has
        guesses = scipy.special.expit(logits) >= np.append(self.thresholds, [_EVEN_ODDS] * extra)
        losses = (np.logaddexp(0, logits) - labels * logits).mean(axis=1)
        return LabelPredictions(labels > 0, guesses, losses, logits)

    def prediction(self, outputs: np.ndarray, top: int) -> dict[str, Any]:
        order = np.argsort(-outputs, kind="stable")
        return {
            **likeliest(outputs, self.names, top),
            "scores": dict(zip(self.names, outputs.tolist(), strict=True)),
            "labels": [self.names[n] for n in order[(outputs >= self.thresholds)[order]]],
        }

    def certainty(self, outputs: np.ndarray) -> np.ndarray:
        return _all_right(outputs, outputs >= self.thresholds)

    def caption(self, outputs: np.ndarray) -> str:
        return ", ".join(self.prediction(outputs, 1)["labels"]) or "no label"

    def details(self, predictions: Predictions, names: tuple[str, ...], groups: Any) -> Scores:
        details = super().details(predictions, names, groups)
        for label, threshold in zip(details["labels"], self.thresholds.tolist(), strict=True):
            label["threshold"] = threshold
        return details

    def breakdown(self, scores: Scores) -> list[str | Table]:
        rows = [
            [
                *(label["name"], f"{label['examples']:,}"),
                "-" if label["examples"] == 0 else f"{label['average_precision']:.3f}",
                *(f"{label['threshold']:.3f}", percent(label["precision"])),
                percent(label["recall"]),
            ]
            for label in scores["labels"]
        ]
        heading = ["label", "images", "average precision", "threshold", "precision", "recall"]
        return [
            f"Every label is right for {scores['exact_match']:.2%} of the images\n"
            f"Expected calibration error {scores['calibration_error']:.3f}",
            Table([heading, *rows]),
        ]

    def doubts(self, logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, list[str]]:
        log_odds = np.where(labels > 0, logits, -logits)  # of each given yes or no
        doubts = 1 - np.exp(log_odds.clip(None, 0))
        corrected = np.where(doubts > _WRONG_TAG, 1 - labels, labels)
        suggestions = ["|".join(self.names[n] for n in np.flatnonzero(row)) for row in corrected]
        return doubts.max(axis=1), suggestions


@dataclasses.dataclass(frozen=True)
class LabelPredictions(Predictions):
    logits: np.ndarray

    @property
    def certainty(self) -> np.ndarray:
        return _all_right(scipy.special.expit(self.logits), self.guesses)

    def scores(self, groups: np.ndarray | None = None) -> dict[str, Any]:
        """Returns the scores. Mean average precision leaves out labels that no example has."""
        found = [x for x in self._average_precisions() if x is not None]
        return {
            "mean_average_precision": float(np.mean(found or 0)),
            "baseline_mean_average_precision": CONSTANT_SCORES.score(self.labels),
            **super().scores(groups),
        }

    def p_value(self, other: Self, groups: np.ndarray) -> float:
        """Returns the p-value of a paired permutation test of the mean average precision.

        Average precision is not a mean over examples, so the test swaps the two models' scores for
        whole groups, and computes the metric again each time.
        """
        from scipy import stats  # it is slow to import

        members = np.unique(groups, return_inverse=True)[1]
        if (count := members.max() + 1) < 2:
            return 1.0
        (labels, ours), (_, theirs) = self._ranks(), other._ranks()

        def metric(takes_ours: np.ndarray) -> float:
            ranks = np.where(takes_ours[members, None], ours, theirs)
            areas = [area or 0.0 for area in map(average_precision, ranks.T, labels.T)]
            return float(np.mean(areas or 0))

        return float(
            stats.permutation_test(
                (np.ones(count, bool), np.zeros(count, bool)),
                lambda first, second: abs(metric(first) - metric(second)),
                permutation_type="samples",
                n_resamples=_PERMUTATIONS,
                alternative="greater",
                random_state=0,
            ).pvalue
        )

    def details(self, names: Sequence[str], groups: np.ndarray | None = None) -> dict[str, Any]:
        """Returns the scores, with exact match, calibration error and per-label scores.

        If each image has exactly one label, the scores of a classifier are included too.
        """
        right, true, guessed = (
            x.sum(axis=0).tolist() for x in (self.labels & self.guesses, self.labels, self.guesses)
        )
        as_classes = {}
        if (self.labels.sum(axis=1) == 1).all():
            classes = ClassPredictions.of(self.logits, self.labels.argmax(axis=1))
            as_classes = classes.details(names, groups)
        return as_classes | {
            **self.scores(groups),
            "exact_match": float(self.is_right.mean()),
            "calibration_error": calibration_error(scipy.special.expit(self.logits), self.labels),
            "labels": [
                {
                    "name": names[n],
                    "examples": true[n],
                    "average_precision": area,
                    "precision": right[n] / guessed[n] if guessed[n] else None,
                    "recall": right[n] / true[n] if true[n] else None,
                }
                for n, area in enumerate(self._average_precisions())
            ],
        }

    def by_name(self, names: Sequence[str]) -> dict[str, float]:
        pairs = zip(names, self._average_precisions(), strict=True)
        return {name: area for name, area in pairs if area is not None}

    def columns(self, names: Sequence[str]) -> dict[str, list]:
        def listed(rows: np.ndarray) -> list[str]:
            return ["|".join(names[n] for n in np.flatnonzero(row).tolist()) for row in rows]

        scores = zip(names, scipy.special.expit(self.logits).T.tolist(), strict=True)
        return {
            "labels": listed(self.labels),
            "predicted": listed(self.guesses),
            "correct": self.is_right.tolist(),
            **{f"score_{name}": column for name, column in scores},
        }

    def answers(self, source: Source, preprocessing: Preprocessing) -> Answers:
        worst = np.argsort(-self.losses, kind="stable")
        mistakes = worst[~self.is_right[worst]][:MISTAKES]
        pictures = thumbnails(source, mistakes, preprocessing)
        return Answers(
            self.labels, self.guesses, scipy.special.expit(self.logits), mistakes, pictures
        )

    def _ranks(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the columns of the labels that occur, and the ranks of the scores in each.

        The columns are sorted by their true values, so that they line up for two models whose
        outputs are in different orders. Ranks put the two models' scores on one scale.
        """
        from scipy import stats

        occurring = np.flatnonzero(self.labels.any(axis=0))
        columns = sorted(occurring, key=lambda n: self.labels[:, n].tobytes())
        return self.labels[:, columns], stats.rankdata(self.logits[:, columns], axis=0)

    def _average_precisions(self) -> list[float | None]:
        return list(map(average_precision, self.logits.T, self.labels.T))


def _all_right(probabilities: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """Returns the probability that every yes and no is right, if they are independent."""
    return np.where(guesses, probabilities, 1 - probabilities).prod(axis=-1)


def curve(scores: np.ndarray, is_yes: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the points of a precision-recall curve: one for each distinct score, highest first.

    The three arrays hold a threshold halfway to the next score, the number of examples that reach
    it, and the number of those that are positive.
    """
    order = np.argsort(-scores, kind="stable")
    ranked = scores[order].astype(float)
    last = np.flatnonzero(np.append(ranked[1:] != ranked[:-1], True))
    below = np.append(ranked[1:], 0)[last]
    return (ranked[last] + below) / 2, last + 1, np.cumsum(is_yes[order] > 0)[last]


def average_precision(scores: np.ndarray, is_yes: np.ndarray) -> float | None:
    """Returns the mean precision at the scores of the positive examples, or None without any."""
    _, taken, hits = curve(scores, is_yes)
    return float(np.diff(hits, prepend=0) @ (hits / taken) / hits[-1]) if hits[-1] else None


def best_threshold(probabilities: np.ndarray, is_yes: np.ndarray) -> float | None:
    """Returns the threshold with the best F1 score, or None unless both answers occur."""
    thresholds, taken, hits = curve(probabilities, is_yes)
    return (
        float(thresholds[np.argmax(hits / (taken + hits[-1]))])
        if 0 < hits[-1] < taken[-1]
        else None
    )
