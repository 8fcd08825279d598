"""Anomaly detection: a model learns good photos only, and scores how far a new one is from them.

The thresholds and the scores here also serve a classifier that has one good class.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from vit_jax.tasks.predictions import percent
from vit_jax.tasks.task import Metric, Scores, Table, Task
from vit_jax.tasks.uncertainty import accuracy_interval, count_groups

THRESHOLD = 1.0  # the score at which training sets the threshold
_WORST = 0.005  # the share of a photo's patches whose mean distance is its score
_BINS = 2**14  # in which the pixels' scores are counted


class Anomaly(Task):
    name = "anomaly"
    unit = "images"
    metric = validation_metric = Metric(
        "false_alarms", "false alarms", is_share=True, is_error=True, among="good"
    )

    @classmethod
    def highlights(cls, scores: Scores) -> list[str]:
        if scores.get("auroc") is None:
            return []
        pixels = scores.get("pixel_auroc")
        return [
            f"It catches {scores['recall']:.1%} of {scores['defects']:,} defects. The AUROC is "
            f"{scores['auroc']:.3f} for photos"
            + (f" and {pixels:.3f} for pixels." if pixels else ".")
        ]

    def breakdown(self, scores: Scores) -> list[str | Table]:
        return by_kind(scores)


def by_kind(scores: Scores) -> list[str | Table]:
    rows = [[x["name"], f"{x['examples']:,}", percent(x["caught"])] for x in scores["kinds"]]
    return [Table([["defect", "photos", "caught"], *rows])] if rows else []


def defect_scores(probabilities: Any, good: int) -> Any:
    """Returns a classifier's scores: the probability of any class but the good one."""
    return probabilities @ (np.arange(probabilities.shape[1]) != good).astype(np.float32)


def worst_count(patches: int) -> int:
    return math.ceil(_WORST * patches)


def score_of(distances: np.ndarray) -> float:
    """Returns a photo's score: the mean of the largest distances in its map."""
    return float(np.sort(distances, axis=None)[-worst_count(distances.size) :].mean())


def worst_region(distances: np.ndarray, size: tuple[int, int]) -> list[int]:
    """Returns the left, top, right and bottom, in a photo of this size, of the map's worst region.

    The region is what is connected to the peak, and lies over halfway from the median to the peak.
    """
    level = (np.median(distances) + distances.max()) / 2
    regions, _ = scipy.ndimage.label(distances >= level, np.ones((3, 3)))
    rows, columns = np.nonzero(regions == regions.flat[distances.argmax()])
    down, across = np.divide(size, distances.shape)
    starts = math.floor(columns.min() * across), math.floor(rows.min() * down)
    return [*starts, round((columns.max() + 1) * across), round((rows.max() + 1) * down)]


def threshold_for_alarms(good: np.ndarray, groups: np.ndarray, share: float) -> tuple[float, bool]:
    """Returns the score that at most `share` of new good photos are expected to exceed.

    It is a conformal quantile in which the groups count as the independent draws. The second value
    says whether there are enough of them. If not, the threshold is the highest score.
    """
    level = (1 - share) * (1 + 1 / count_groups(groups))
    return float(np.quantile(good, min(level, 1), method="higher")), level <= 1 + 1e-9


def extrapolated_threshold(good: np.ndarray, groups: np.ndarray, share: float) -> float:
    """Returns a threshold for `share` of false alarms, where the groups are too few for a quantile.

    It is Student's prediction bound for log-normal scores, or the highest score if that is more.
    Only the variance between the groups counts as uncertain, and that within them as known.
    """
    logs, (_, numbers) = np.log(good.clip(1e-6)), np.unique(groups, return_inverse=True)
    means = np.bincount(numbers, logs) / np.bincount(numbers)
    count, within = len(means), np.mean(np.square(logs - means[numbers]))
    if count < 2:
        return float(good.max())
    between = scipy.special.stdtrit(count - 1, 1 - share) ** 2 * (1 + 1 / count) * means.var(ddof=1)
    bound = means.mean() + math.sqrt(between + scipy.special.ndtri(1 - share) ** 2 * within)
    return float(np.exp(min(max(bound, logs.max()), 20)))


def threshold_for_recall(bad: np.ndarray, groups: np.ndarray, recall: float) -> tuple[float, bool]:
    """Returns the score that at least `recall` of new defects are expected to exceed, as above."""
    least, is_enough = threshold_for_alarms(-bad, groups, 1 - recall)
    return -least - 1e-4 * abs(least), is_enough  # so that rounding cannot lose that very defect


@dataclasses.dataclass(frozen=True)
class Inspected:
    """Each photo's score, with what it really is."""

    scores: np.ndarray
    kinds: np.ndarray  # the name of each photo's class
    is_good: np.ndarray
    groups: np.ndarray

    def at(self, threshold: float) -> Scores:
        """Returns how many good photos and defects score above a threshold."""
        is_flagged, good, bad = self.scores > threshold, self.is_good, ~self.is_good
        kinds = [(str(x), self.kinds == x) for x in np.unique(self.kinds[bad])]
        found: dict[str, Any] = {
            "threshold": threshold,
            "false_alarms": float(is_flagged[good].mean()) if good.any() else None,
            "good_examples": int(good.sum()),
            "good_groups": count_groups(self.groups[good]),
            "recall": float(is_flagged[bad].mean()) if bad.any() else None,
            "defects": int(bad.sum()),
            "kinds": [
                {
                    "name": name,
                    "examples": int(rows.sum()),
                    "caught": float(is_flagged[rows].mean()),
                }
                for name, rows in kinds
            ],
        }
        if good.any():
            found["interval"] = accuracy_interval(is_flagged[good], self.groups[good])
        return found

    def auroc(self) -> float | None:
        ranks = np.unique(self.scores, return_inverse=True)[1]
        sides = (ranks[side] for side in (self.is_good, ~self.is_good))
        return auroc([np.bincount(side, minlength=len(ranks)) for side in sides])


def histograms(scores: np.ndarray, is_defect: np.ndarray) -> np.ndarray:
    """Counts the good and the faulty pixels by score, so that their AUROC needs bounded memory."""
    bins = ((_BINS - 1) * (0.5 + np.arctan(scores) / np.pi)).astype(np.int32)
    return np.stack([np.bincount(bins[side], minlength=_BINS) for side in (~is_defect, is_defect)])


def auroc(counts: Sequence[np.ndarray] | np.ndarray) -> float | None:
    """Returns the chance that a defect scores above a good example, from counts by rising score."""
    good, bad = (np.asarray(x, float) for x in counts)
    if not good.any() or not bad.any():
        return None
    return float(bad @ (np.cumsum(good) - good / 2) / good.sum() / bad.sum())
