"""A linear head on frozen features: logistic regression, solved to its optimum by L-BFGS."""

import dataclasses
from collections.abc import Iterator

import numpy as np
from scipy import optimize, special

PENALTIES = tuple(10 ** (-n / 2) for n in range(13))  # from 1 down to 1e-6
WITHOUT_VALIDATION = 1e-3


@dataclasses.dataclass(frozen=True)
class Examples:
    features: np.ndarray
    labels: np.ndarray
    weights: np.ndarray


@dataclasses.dataclass(frozen=True)
class Head:
    kernel: np.ndarray
    bias: np.ndarray
    penalty: float

    def logits(self, features: np.ndarray) -> np.ndarray:
        return features @ self.kernel + self.bias

    def loss(self, examples: Examples) -> float:
        logs = special.log_softmax(self.logits(examples.features), axis=1)
        chosen = logs[np.arange(len(logs)), examples.labels]
        return float(-np.average(chosen, weights=examples.weights))


def fit_heads(train: Examples, classes: int, penalties: tuple[float, ...]) -> Iterator[Head]:
    """Minimises the mean cross-entropy plus penalty / 2 * |W|^2, on centred and scaled features.

    Each fit starts from the one before, so the strongest penalty should come first.
    """
    mean = train.features.mean(axis=0, dtype=np.float64)
    scale = max(float((train.features - mean).std()), 1e-12)
    x = np.hstack([(train.features - mean) / scale, np.ones((len(train.labels), 1))])
    shares, rows = train.weights / train.weights.sum(), np.arange(len(x))

    def objective(flat: np.ndarray, penalty: float) -> tuple[float, np.ndarray]:
        w = flat.reshape(-1, classes)
        logs = special.log_softmax(x @ w, axis=1)
        errors = np.exp(logs)
        errors[rows, train.labels] -= 1
        gradient = x.T @ (errors * shares[:, None])
        gradient[:-1] += penalty * w[:-1]
        return penalty / 2 * np.square(w[:-1]).sum() - shares @ logs[
            rows, train.labels
        ], gradient.ravel()

    flat = np.zeros(x.shape[1] * classes)
    for penalty in penalties:
        options = {"maxiter": 500, "gtol": 1e-6}
        flat = optimize.minimize(
            objective, flat, (penalty,), "L-BFGS-B", jac=True, options=options
        ).x
        w = flat.reshape(-1, classes)
        kernel = w[:-1] / scale  # the head takes the features as they come
        yield Head(kernel.astype(np.float32), (w[-1] - mean @ kernel).astype(np.float32), penalty)
