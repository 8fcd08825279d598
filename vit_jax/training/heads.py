"""Linear heads for fixed features: logistic regression, or a linear discriminant."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from scipy import special

PENALTIES = tuple(10 ** (-n / 2) for n in range(13))  # from 1 down to 1e-6
WITHOUT_VALIDATION = 1e-3
MOST_FOR_REGRESSION = 10**8  # examples times classes; each of its iterations visits them all
_LOGITS_AT_ONCE = 2**22


@dataclasses.dataclass(frozen=True)
class Examples:
    features: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    def parts(self, classes: int) -> Iterator["Examples"]:
        """Few enough at a time that their logits take little memory."""
        size = max(1, _LOGITS_AT_ONCE // classes)
        for first in range(0, len(self.labels), size):
            yield Examples(*(x[first : first + size] for x in vars(self).values()))


@dataclasses.dataclass(frozen=True)
class Head:
    kernel: np.ndarray
    bias: np.ndarray
    penalty: float

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias

    def scores(self, examples: Examples) -> tuple[float, float]:
        """Returns the weighted cross-entropy, and the accuracy."""
        loss, right = 0.0, 0
        for part in examples.parts(len(self.bias)):
            logs = special.log_softmax(self.logits(part.features), axis=1)
            loss -= float(logs[np.arange(len(logs)), part.labels] @ part.weights)
            right += int((logs.argmax(axis=1) == part.labels).sum())
        return loss / float(examples.weights.sum()), right / len(examples.labels)


def fit_heads(train: Examples, classes: int, penalties: tuple[float, ...]) -> Iterator[Head]:
    """Yields a head for each penalty. They are fitted to centred and scaled features."""
    mean = train.features.mean(axis=0, dtype=np.float64)
    scale = max(float((train.features - mean).std()), 1e-12)
    shares = train.weights / train.weights.sum()
    scaled = Examples((train.features - mean) / scale, train.labels, shares)
    is_large = len(train.labels) * classes > MOST_FOR_REGRESSION
    for head in (_discriminants if is_large else _regressions)(scaled, classes, penalties):
        kernel = head.kernel / scale  # the head takes the features as they come
        bias = head.bias - mean @ kernel
        yield Head(kernel.astype(np.float32), bias.astype(np.float32), head.penalty)


def _regressions(train: Examples, classes: int, penalties: tuple[float, ...]) -> Iterator[Head]:
    """Minimises the mean cross-entropy plus penalty / 2 * |W|^2, by L-BFGS.

    Each fit starts from the one before, so the strongest penalty should come first.
    """
    from scipy import optimize  # slow to import

    def unpacked(flat: np.ndarray, penalty: float) -> Head:
        return Head(flat[:-classes].reshape(-1, classes), flat[-classes:], penalty)

    def objective(flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        head = unpacked(flat, penalty)
        loss = penalty / 2 * np.square(head.kernel).sum()
        gradient = np.vstack([penalty * head.kernel, np.zeros(classes)])
        for part in train.parts(classes):
            logs = special.log_softmax(head.logits(part.features), axis=1)
            chosen, errors = (np.arange(len(logs)), part.labels), np.exp(logs)
            errors[chosen] -= 1
            errors *= part.weights[:, None]
            loss -= logs[chosen] @ part.weights
            gradient[:-1] += part.features.T @ errors
            gradient[-1] += errors.sum(axis=0)
        return loss, gradient.ravel()

    flat = np.zeros((train.features.shape[1] + 1) * classes)
    options = {"maxiter": 500, "gtol": 1e-6}
    for penalty in penalties:
        flat = optimize.minimize(
            objective, flat, (penalty,), "L-BFGS-B", jac=True, options=options
        ).x
        yield unpacked(flat, penalty)


def _discriminants(train: Examples, classes: int, penalties: tuple[float, ...]) -> Iterator[Head]:
    """Gaussian classes that share one covariance, to whose diagonal the penalty is added."""
    x, weights = train.features, train.weights[:, None]
    priors = np.bincount(train.labels, train.weights, classes).clip(1e-30)
    means = np.zeros((classes, x.shape[1]))
    np.add.at(means, train.labels, x * weights)
    means /= priors[:, None]
    covariance = x.T @ (x * weights) - means.T @ (means * priors[:, None])
    for penalty in penalties:
        kernel = np.linalg.solve(covariance + penalty * np.eye(len(covariance)), means.T)
        yield Head(kernel, np.log(priors) - (means.T * kernel).sum(axis=0) / 2, penalty)
