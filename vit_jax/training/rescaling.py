"""Scales logits so that their probabilities come true as often as they claim.

Weak priors hold the result near the logits as they are, which matters only for a few examples.
"""

import math
from typing import NamedTuple

import numpy as np
from scipy import special

from vit_jax.training.heads import Head

_LOG_SCALES = (-12.0, 6.0)


class Rescaling(NamedTuple):
    scale: np.ndarray  # these broadcast to [outputs]
    shift: np.ndarray

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        return logits * self.scale + self.shift

    def of(self, head: Head) -> Head:
        return Head(head.kernel * self.scale, self(head.bias))


UNCHANGED = Rescaling(np.ones(1, np.float32), np.zeros(1, np.float32))


def temperature(logits: np.ndarray, labels: np.ndarray) -> Rescaling:
    """One factor for all classes (Guo et al., 2017), so no answer changes.

    Cross-entropy finds it roughly, and the Brier score settles it, because a few wrong labels sway
    cross-entropy until every answer seems unsure. The labels are smoothed by one example's worth,
    or no mistakes would mean boundless confidence.
    """
    from scipy import optimize  # slow to import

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
    rough = optimize.minimize_scalar(cross_entropy, bounds=_LOG_SCALES, options=options).x
    best = optimize.minimize_scalar(brier, bounds=(rough - 0.7, rough + 0.7), options=options).x
    return UNCHANGED._replace(scale=np.exp([best], dtype=np.float32))


def platt(logits: np.ndarray, labels: np.ndarray) -> Rescaling:
    """A factor and a shift for each label (Platt, 1999), with his smoothed targets."""
    from scipy import optimize

    positives, count = labels.sum(axis=0), len(labels)
    targets = np.where(labels > 0, (positives + 1) / (positives + 2), 1 / (count - positives + 2))

    def objective(flat: np.ndarray) -> tuple[float, np.ndarray]:
        log_scale, shift = flat.reshape(2, -1)
        scaled = logits * np.exp(log_scale)
        loss = np.sum(np.logaddexp(0, scaled + shift) - targets * (scaled + shift))
        errors = special.expit(scaled + shift) - targets
        gradient = np.concatenate([(errors * scaled).sum(axis=0), errors.sum(axis=0)])
        return loss + flat @ (priors * flat) / 2, gradient + priors * flat

    outputs = logits.shape[1]
    priors, bounds = np.repeat([1 / 4, 1 / 25], outputs), [_LOG_SCALES, (None, None)]
    start, bounds = np.zeros(2 * outputs), [pair for pair in bounds for _ in range(outputs)]
    best = optimize.minimize(objective, start, method="L-BFGS-B", jac=True, bounds=bounds)
    log_scale, shift = np.where((positives > 0) & (positives < count), best.x.reshape(2, -1), 0)
    return Rescaling(np.exp(log_scale).astype(np.float32), shift.astype(np.float32))
