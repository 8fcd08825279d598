"""Scales logits so that their probabilities come true as often as they claim.

Weak priors hold the result near the logits as they are, which matters only for a few examples.
"""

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

    The labels are smoothed by one example's worth, or no mistakes would mean boundless confidence.
    """
    from scipy import optimize  # slow to import

    logits = (logits - logits.max(axis=1, keepdims=True)).clip(-1e6)
    right, doubt = logits[np.arange(len(labels)), labels], 1 / (len(labels) + 2)
    runner_up = np.partition(logits, -2, axis=1)[:, -2]
    wanted = np.sum((1 - doubt) * right + doubt * runner_up, dtype=float)

    def loss(log_scale: float) -> float:
        scale = float(np.exp(log_scale))
        totals = np.exp((scale * logits).clip(-50)).sum(axis=1)
        return np.log(totals).sum(dtype=float) - scale * wanted + log_scale**2 / 8

    best = optimize.minimize_scalar(loss, bounds=_LOG_SCALES, options={"xatol": 1e-3})
    return UNCHANGED._replace(scale=np.exp([best.x], dtype=np.float32))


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
