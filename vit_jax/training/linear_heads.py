"""Fits linear heads to fixed features. Each solver yields one head for each penalty."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import scipy

from vit_jax.predict.calibration import Head

_LOGITS_AT_ONCE = 2**22
_MOST_FOR_ITERATING = 10**7  # examples times outputs; each iteration visits them all
_SHRINKAGE = 0.03  # added to the variances that are whitened


@dataclasses.dataclass(frozen=True)
class Examples:
    features: np.ndarray
    labels: np.ndarray  # class indices, or a row of targets for each example
    weights: np.ndarray

    def __getitem__(self, rows: slice | np.ndarray) -> "Examples":
        return Examples(self.features[rows], self.labels[rows], self.weights[rows])

    def __len__(self) -> int:
        return len(self.labels)

    def parts(self, outputs: int) -> Iterator["Examples"]:
        """Yields the examples in chunks that are small enough for their logits to fit in memory."""
        size = max(1, _LOGITS_AT_ONCE // outputs)
        return (self[first : first + size] for first in range(0, len(self), size))


@dataclasses.dataclass(frozen=True)
class Kind:
    name: str
    solve: Callable[[Examples, int, Sequence[float]], Iterator[Head]]
    penalties: tuple[float, ...]  # the regularisation strengths to try, the strongest first
    most_logits: float = np.inf  # examples times outputs, beyond which fitting takes too long

    def fit(self, train: Examples, outputs: int, penalties: Sequence[float]) -> Iterator[Head]:
        """Yields a fitted head for each penalty.

        The features are centred and scaled to unit variance for fitting, and the penalties are on
        that scale. The heads that are yielded take the original features.
        """
        mean = train.features.mean(axis=0, dtype=np.float64).astype(train.features.dtype)
        scale = max(float((train.features - mean).std()), 1e-12)
        shares = (train.weights / train.weights.sum()).astype(train.features.dtype)
        scaled = Examples((train.features - mean) / scale, train.labels, shares)
        for kernel, bias in self.solve(scaled, outputs, penalties):
            raw = kernel / scale
            yield Head(raw.astype(np.float32), (bias - mean @ raw).astype(np.float32))


def _logistic(train: Examples, outputs: int, penalties: Sequence[float]) -> Iterator[Head]:
    """Yields logistic regressions, which minimise the mean cross-entropy + penalty / 2 * |W|^2.

    Each fit starts from the solution for the penalty before it.
    """

    def unpacked(flat: np.ndarray) -> Head:
        flat = flat.astype(train.features.dtype)
        return Head(flat[:-outputs].reshape(-1, outputs), flat[-outputs:])

    def objective(flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        head = unpacked(flat)
        loss = penalty / 2 * np.square(flat[:-outputs]).sum()
        gradient = np.vstack([penalty * head.kernel, np.zeros(outputs)])
        for part in train.parts(outputs):
            losses, errors = _cross_entropy(head.logits(part.features), part.labels)
            errors *= part.weights[:, None]
            loss += losses.astype(float) @ part.weights
            gradient[:-1] += part.features.T @ errors
            gradient[-1] += errors.sum(axis=0)
        return loss, gradient.ravel()

    flat = np.zeros((train.features.shape[1] + 1) * outputs)
    options = {"maxiter": 200, "maxcor": 5, "gtol": 1e-5, "ftol": 1e-6}
    for penalty in penalties:
        flat = scipy.optimize.minimize(
            objective, flat, (penalty,), "L-BFGS-B", jac=True, options=options
        ).x
        yield unpacked(flat)


def _cross_entropy(logits: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each example's cross-entropy, and its gradient with respect to the logits.

    Class indices get a softmax, and rows of labels get a sigmoid for each output.
    """
    if labels.ndim > 1:
        losses = np.logaddexp(0, logits) - labels * logits
        return losses.sum(axis=1), scipy.special.expit(logits) - labels
    logs, chosen = scipy.special.log_softmax(logits, axis=1), (np.arange(len(labels)), labels)
    errors = np.exp(logs.clip(-50))  # smaller numbers make products slow
    errors[chosen] -= 1
    return -logs[chosen], errors


def _whitened_logistic(train: Examples, outputs: int, penalties: Sequence[float]) -> Iterator[Head]:
    """Yields logistic regressions on features that are whitened by the within-class covariance.

    That shrinks the directions in which one class's photos differ, such as pose and light.
    """
    variances, directions = np.linalg.eigh(_gaussians(train, outputs)[2])
    whitening = (directions / np.sqrt(variances.clip(0) + _SHRINKAGE)).astype(train.features.dtype)
    white = dataclasses.replace(train, features=train.features @ whitening)
    return (Head(whitening @ k, bias) for k, bias in LOGISTIC.fit(white, outputs, penalties))


def _gaussians(train: Examples, outputs: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns each class's prior and mean, and the within-class covariance."""
    x, weights = train.features, train.weights[:, None]
    priors = np.bincount(train.labels, train.weights, outputs)
    means = np.zeros((outputs, x.shape[1]))
    np.add.at(means, train.labels, x * weights)
    means /= priors.clip(1e-30)[:, None]
    return priors, means, x.T @ (x * weights) - means.T @ (means * priors[:, None])


def _discriminant(train: Examples, outputs: int, penalties: Sequence[float]) -> Iterator[Head]:
    """Yields heads by linear discriminant analysis: Gaussian classes that share one covariance.

    The penalty is added to that covariance's diagonal.
    """
    priors, means, covariance = _gaussians(train, outputs)
    for kernel in _solutions(covariance, means.T, penalties):
        bias = np.log(priors.clip(1e-30)) - (means.T * kernel).sum(axis=0) / 2
        yield Head(kernel, np.where(priors > 0, bias, bias.min() - 100))


def _ridge(train: Examples, outputs: int, penalties: Sequence[float]) -> Iterator[Head]:
    """Yields ridge regressions, which minimise (mean squared error + penalty * |W|^2) / 2."""
    centre, mean = train.weights @ train.features, train.weights @ train.labels
    x = train.features - centre
    weighted = (x * train.weights[:, None]).T
    for kernel in _solutions(weighted @ x, weighted @ (train.labels - mean), penalties):
        yield Head(kernel, mean - centre @ kernel)


def _solutions(
    covariance: np.ndarray, right: np.ndarray, penalties: Sequence[float]
) -> Iterator[np.ndarray]:
    variances, directions = np.linalg.eigh(covariance.astype(np.float64))
    turned = directions.T @ right
    return (directions @ (turned / (variances.clip(0)[:, None] + p)) for p in penalties)


LOGISTIC = Kind("logistic regression", _logistic, (1.0, 0.1, 0.01, 1e-3), _MOST_FOR_ITERATING)
WHITENED = Kind(
    "whitened logistic regression", _whitened_logistic, (0.1, 0.01, 1e-3), _MOST_FOR_ITERATING
)
DISCRIMINANT = Kind("linear discriminant", _discriminant, (10.0, 1.0, 0.3, 0.1, 0.03, 0.01, 3e-3))
RIDGE = Kind("ridge regression", _ridge, (30.0, 10.0, 3.0, 1.0, 0.3, 0.1, 0.03, 0.01, 1e-3))


KINDS = {"logistic": LOGISTIC, "whitened": WHITENED, "discriminant": DISCRIMINANT, "ridge": RIDGE}
