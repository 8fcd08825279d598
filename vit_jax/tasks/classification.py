"""One class for each image."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from vit_jax.data.loader import Batch
from vit_jax.data.source import labels_of
from vit_jax.tasks.images import ImageTask
from vit_jax.tasks.scores import ClassPredictions, described
from vit_jax.tasks.task import Scores
from vit_jax.training import heads, rescaling
from vit_jax.training.gradients import Metrics


class Classification(ImageTask):
    name = "classification"
    head_kinds = (heads.LOGISTIC, heads.WHITENED, heads.DISCRIMINANT)

    @functools.cached_property
    def class_weights(self) -> np.ndarray | None:
        """They give each class the same share of the loss, if the config asks for that."""
        if self.train is None or self.config.class_weights == "none":
            return None
        counts = np.bincount(labels_of(self.train), minlength=len(self.names))
        return (len(self.train) / len(counts) / counts.clip(1)).astype(np.float32)

    def targets(self, labels: Array) -> Array:
        return jax.nn.one_hot(labels, len(self.names))

    def adjusted(self, batch: Batch) -> Batch:
        if self.class_weights is not None:
            batch = batch._replace(weights=batch.weights * (batch.targets @ self.class_weights))
        smoothed = optax.smooth_labels(batch.targets, self.config.label_smoothing)
        return batch._replace(targets=smoothed)

    def example_loss(self, logits: Array, targets: Array) -> Array:
        return optax.softmax_cross_entropy(logits, targets)

    def training_metrics(self, logits: Array, batch: Batch) -> Metrics:
        is_right = logits.argmax(axis=1) == batch.targets.argmax(axis=1)
        return {"train_accuracy": jnp.sum(is_right * batch.weights)}

    def head_examples(self, features: np.ndarray, labels: np.ndarray) -> heads.Examples:
        if self.class_weights is None:
            return super().head_examples(features, labels)
        return heads.Examples(features, labels, self.class_weights[labels])

    def rescaling(self, logits: np.ndarray, labels: np.ndarray) -> rescaling.Rescaling:
        return rescaling.temperature(logits, labels)

    def activate(self, logits: Any) -> Any:
        return jax.nn.softmax(logits)

    def judge(self, logits: np.ndarray, labels: np.ndarray) -> ClassPredictions:
        return ClassPredictions.of(logits, labels)

    def prediction(self, outputs: np.ndarray, top: int) -> dict[str, Any]:
        return likeliest(outputs, self.names, top)

    def certainty(self, outputs: np.ndarray) -> np.ndarray:
        return outputs.max(axis=-1)

    def caption(self, outputs: np.ndarray) -> str:
        return f"{self.names[outputs.argmax()][:30]}: {outputs.max():.0%}"

    def describe_answers(self, scores: Scores) -> str:
        return described(scores)


def likeliest(probabilities: np.ndarray, names: tuple[str, ...], top: int) -> dict[str, Any]:
    best = [
        {"label": names[n], "index": int(n), "probability": float(probabilities[n])}
        for n in np.argsort(-probabilities, kind="stable")[:top]
    ]
    return {**best[0], "top": best}
