"""Selective prediction: a person gets the least certain answers, so the rest reach a precision.

A threshold that just reaches the precision on the validation photos misses it on new ones more
often than not. So each threshold must pass a one-sided binomial test, as in selective
classification with guaranteed risk (Geifman and El-Yaniv, 2017), at the effective sample size of
the groups that it keeps. The test's level allows for trying every threshold.
"""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import scipy

from vit_jax.storage.arrays import Calibration
from vit_jax.tasks.multilabel import curve
from vit_jax.tasks.predictions import Predictions
from vit_jax.tasks.uncertainty import accuracy_interval, count_groups, effective_sizes

RISK = 0.1  # the greatest chance of finding a threshold that misses its precision on new photos

# Effective sample sizes are estimates, and tend to be too large just where mistakes are few by
# luck. So the level is divided by the mean size of a group, up to this limit found by simulation.
_MOST_CAUTION = 2
_LARGEST_FORECAST = 10_000  # examples; the level falls so slowly beyond that it is not recomputed

USUAL_PRECISIONS = (0.9, 0.95, 0.98, 0.99)


@dataclasses.dataclass(frozen=True)
class Candidates:
    """Every threshold, from the highest down, with the evidence of the answers that reach it."""

    thresholds: np.ndarray
    sizes: np.ndarray  # the effective sample size of those answers
    precisions: np.ndarray  # the share of them that is right
    group_size: float  # the mean number of answers in a group

    @classmethod
    def of(cls, certainty: np.ndarray, is_right: np.ndarray, groups: np.ndarray) -> "Candidates":
        thresholds, kept, right = curve(certainty, is_right)
        order = np.argsort(-certainty, kind="stable")
        sizes = effective_sizes(is_right[order], groups[order])[kept - 1]
        return cls(thresholds, sizes, right / kept, len(groups) / count_groups(groups))

    def threshold_for(self, precision: float) -> float | None:
        """Returns the lowest threshold that can be promised to reach the precision, if any can."""
        if not 0 < precision < 1:
            return None if precision else 0.0
        level = self._level(precision, round(self.sizes.max()))
        passed = np.flatnonzero(self._p_values(precision) <= level)
        return float(self.thresholds[passed[-1]]) if len(passed) else None

    def growth_needed(self, precision: float) -> float | None:
        """Estimates how many times as many answers like these would give a threshold.

        Returns None if no number would, because no threshold's answers exceed the precision.
        """
        if self.precisions.max() <= precision:
            return None
        growth, level = 1.0, RISK
        for _ in range(2):  # the second pass has the level of the larger sample
            while self._p_values(precision, growth).min() > level:
                growth *= 1.02
            size = min(round(growth * self.sizes.max()), _LARGEST_FORECAST)
            level = self._level(precision, size)
        return growth

    def _level(self, precision: float, size: int) -> float:
        return search_level(precision, size) / min(self.group_size, _MOST_CAUTION)

    def _p_values(self, precision: float, growth: float = 1.0) -> np.ndarray:
        """Returns the chance of so few mistakes, if the true precision were only the wanted one."""
        sizes = growth * self.sizes
        right = sizes * self.precisions
        return np.where(right > 0, scipy.special.betainc(right, sizes - right + 1, precision), 1)


@functools.cache
def search_level(precision: float, size: int) -> float:
    """Returns the highest level of the single tests at which the whole search keeps to `RISK`.

    Neighbouring thresholds share most of their answers, so this is far higher than Bonferroni's.
    """
    low, high = RISK / size, RISK
    if _chance_of_a_false_promise(precision, size, high) <= RISK:
        return high
    while high > 1.01 * low:
        middle = math.sqrt(low * high)
        is_safe = _chance_of_a_false_promise(precision, size, middle) <= RISK
        low, high = (middle, high) if is_safe else (low, middle)
    return low


def _chance_of_a_false_promise(precision: float, size: int, level: float) -> float:
    """Returns the chance that some threshold passes its test although none reaches the precision.

    The model is assumed to just miss the precision at every threshold, because its confidence says
    nothing about its mistakes.

    It follows the distribution of the number of mistakes from answer to answer, and takes out each
    case as soon as it passes a test.
    """
    chances = np.zeros(size + 1)  # of each number of mistakes so far, with no test passed yet
    chances[0], fewest, passed = 1.0, 0, 0.0  # cases with fewer mistakes have all passed
    most = math.ceil(size * (1 - precision)) + 1  # cases with this many never will
    for seen in range(1, size + 1):
        open_cases = chances[fewest:most]
        mistaken = (1 - precision) * open_cases[:-1]
        open_cases *= precision
        open_cases[1:] += mistaken
        if scipy.special.bdtr(fewest, seen, 1 - precision) <= level:
            passed += chances[fewest]
            fewest += 1
    return passed


@dataclasses.dataclass(frozen=True)
class Evidence:
    """The answers that thresholds are chosen from."""

    certainty: np.ndarray
    is_right: np.ndarray
    groups: np.ndarray

    @classmethod
    def stored_in(cls, calibration: Calibration) -> "Evidence | None":
        """Returns the validation answers, unless there are none that can support a promise."""
        confidence, is_right = calibration.confidence, calibration.is_right
        if confidence is None or is_right is None or calibration.groups is None:
            return None
        return cls(confidence, is_right, calibration.groups)

    @functools.cached_property
    def candidates(self) -> Candidates:
        return Candidates.of(self.certainty, self.is_right, self.groups)

    def choose(self, precision: float) -> dict[str, Any]:
        """Returns the threshold; or, without one, about how many images it would take."""
        threshold = self.candidates.threshold_for(precision)
        growth = self.candidates.growth_needed(precision) if threshold is None else None
        needed = None if growth is None else _rounded_up(growth * len(self.groups))
        return {"precision": precision, "threshold": threshold, "examples_needed": needed}

    def size(self) -> dict[str, int]:
        return {"examples": len(self.groups), "groups": count_groups(self.groups)}


def thresholds_for(
    precisions: Sequence[float],
    calibration: Calibration,
    predictions: Predictions,
    is_unknown: np.ndarray | None,
    groups: np.ndarray,
    is_validation: bool,
) -> dict[str, Any]:
    """Chooses each threshold on the validation answers, and tries it on `predictions`.

    A model without validation answers gets thresholds from `predictions`. Such thresholds are no
    promise, and neither are those that are tried on the validation split itself.
    """
    certainty, is_right = predictions.certainty, predictions.is_right
    assert certainty is not None
    validation = Evidence.stored_in(calibration)
    evidence = validation or Evidence(certainty, is_right, groups)
    is_independent = validation is not None and not is_validation
    rows = []
    for row in map(evidence.choose, precisions):
        threshold = np.inf if row["threshold"] is None else row["threshold"]
        kept = ~needs_review(certainty, threshold, is_unknown)
        row |= {"left_to_person": float(1 - kept.mean()), "reached": None, "interval": None}
        if kept.any():
            row["reached"] = float(is_right[kept].mean())
            row["interval"] = [*accuracy_interval(is_right[kept], groups[kept])]
        rows.append(row | {"is_promised": is_independent and row["threshold"] is not None})
    return {
        "thresholds": rows,
        "thresholds_from": "val" if is_independent else "these images",
        "thresholds_rest_on": evidence.size(),
    }


def needs_review(
    certainty: np.ndarray, threshold: float, is_unknown: np.ndarray | None
) -> np.ndarray:
    return (certainty.astype(float) < threshold) | (False if is_unknown is None else is_unknown)


def _rounded_up(count: float) -> int:
    """Rounds up to two significant digits."""
    step = 10 ** max(0, len(str(int(count))) - 2)
    return step * math.ceil(count / step)
