"""What a classifier's answers say about it."""

import dataclasses
import math
from typing import Any

import jax
import numpy as np
import optax
from clu import metrics


@dataclasses.dataclass(frozen=True)
class Predictions:
    logits: np.ndarray
    labels: np.ndarray

    def scores(self) -> dict[str, float]:
        accuracy, loss = _metrics(self.logits, self.labels)
        return {  # divided here, because clu's float32 quotient would turn 0.8 into 0.80000001
            "accuracy": int(accuracy.total) / int(accuracy.count),
            "loss": float(loss.total) / int(loss.count),
            "examples": int(accuracy.count),
        }

    def details(self, class_names: list[str]) -> dict[str, Any]:
        """The scores, their interval, top-5, each class, and the confusion matrix (true by row)."""
        confusion = np.zeros((len(class_names),) * 2, int)
        np.add.at(confusion, (self.labels, self.logits.argmax(axis=1)), 1)
        right, true, guessed = confusion.diagonal(), confusion.sum(axis=1), confusion.sum(axis=0)
        top5 = np.argsort(-self.logits, axis=1, kind="stable")[:, :5]
        return {
            **self.scores(),
            "interval": wilson_interval(int(right.sum()), len(self.labels)),
            "top5_accuracy": float((top5 == self.labels[:, None]).any(axis=1).mean()),
            "classes": [
                {
                    "name": name,
                    "examples": int(true[n]),
                    "precision": float(right[n] / guessed[n]) if guessed[n] else None,
                    "recall": float(right[n] / true[n]) if true[n] else None,
                }
                for n, name in enumerate(class_names)
            ],
            "confusion": confusion.tolist(),
        }


def wilson_interval(right: int, total: int) -> tuple[float, float]:
    """The 95% confidence interval of an accuracy. It holds up near 100% and for few examples."""
    z = 1.959964
    centre = (right + z**2 / 2) / (total + z**2)
    half = z * math.sqrt(right * (total - right) / total + z**2 / 4) / (total + z**2)
    return max(0.0, centre - half), min(1.0, centre + half)


@jax.jit
def _metrics(logits: jax.Array, labels: jax.Array) -> tuple[metrics.Average, metrics.Average]:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
    return (
        metrics.Accuracy.from_model_output(logits=logits, labels=labels),
        metrics.Average.from_model_output(losses),
    )
