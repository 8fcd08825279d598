"""One class for each image."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PRNGKeyArray

from vit_jax.data.loader import Batch
from vit_jax.data.source import Dataset, Source, labels_of
from vit_jax.models.tracing import Tree
from vit_jax.storage.arrays import Answers
from vit_jax.system.errors import UserError, listed
from vit_jax.tasks.images import ImageTask
from vit_jax.tasks.scores import Predictions, described
from vit_jax.tasks.task import Scores
from vit_jax.training.gradients import Metrics
from vit_jax.training.layerwise import merge


class Classification(ImageTask):
    name = "classification"

    @property
    def class_names(self) -> tuple[str, ...]:
        return self.runner.card.class_names

    @functools.cached_property
    def class_weights(self) -> np.ndarray | None:
        """They give each class the same share of the loss, if the config asks for that."""
        if self.train is None or self.config.class_weights == "none":
            return None
        counts = np.bincount(labels_of(self.train), minlength=len(self.class_names))
        return (len(self.train) / len(counts) / counts.clip(1)).astype(np.float32)

    def targets(self, labels: Array) -> Array:
        return jax.nn.one_hot(labels, len(self.class_names))

    def prepare(self, key: PRNGKeyArray, batch: Batch) -> Batch:
        batch = super().prepare(key, batch)
        if self.class_weights is not None:
            batch = batch._replace(weights=batch.weights * (batch.targets @ self.class_weights))
        smoothed = optax.smooth_labels(batch.targets, self.config.label_smoothing)
        return batch._replace(targets=smoothed)

    def loss(
        self, params: Tree, frozen: Tree, model_state: Tree, batch: Batch
    ) -> tuple[Array, Tree, Metrics]:
        variables = {"params": merge(params, frozen["params"]), **model_state}
        logits, model_state = self.runner.train(variables, batch.inputs, seeds=batch.seeds)
        example_loss = self.own_loss or optax.softmax_cross_entropy
        losses = example_loss(logits.astype(jnp.float32), batch.targets)
        is_right = logits.argmax(axis=1) == batch.targets.argmax(axis=1)
        accuracy = jnp.sum(is_right * batch.weights)
        return jnp.sum(losses * batch.weights), model_state, {"train_accuracy": accuracy}

    @staticmethod
    def activate(logits: Any) -> Any:
        return jax.nn.softmax(logits)

    def prediction(self, outputs: np.ndarray, top: int) -> dict[str, Any]:
        best = [
            {"label": self.class_names[n], "index": int(n), "probability": float(outputs[n])}
            for n in np.argsort(-outputs, kind="stable")[:top]
        ]
        return {**best[0], "top": best}

    def validate(self, variables: Tree, source: Source) -> Scores:
        return self._predictions(variables, source).scores()

    def test(self, variables: Tree, source: Source) -> tuple[Scores, Answers]:
        predictions = self._predictions(variables, source)
        return predictions.scores(), predictions.answers(source, self.runner.card.preprocessing)

    def evaluate(self, variables: Tree, dataset: Dataset, source: Source) -> Scores:
        self.require_head()
        if dataset.class_names == self.class_names:
            return self._predictions(variables, source).details(self.class_names)
        matching = _Matching.by_name(dataset, source, self.class_names)
        batches = self.runner.logits(variables, source, self.config.batch_eval)
        return Predictions.of(map(matching.apply, batches)).details(self.class_names)

    def describe(self, scores: Scores) -> str:
        return described(scores)

    def _predictions(self, variables: Tree, source: Source) -> Predictions:
        return Predictions.of(self.runner.logits(variables, source, self.config.batch_eval))


@dataclasses.dataclass(frozen=True)
class _Matching:
    """Other data's classes as the model's. Of two that share a name, either counts as the first."""

    numbers: np.ndarray  # the model's number for each of the data's classes
    repeats: dict[int, int]  # from a class of the model to the first one of its name

    @classmethod
    def by_name(cls, dataset: Dataset, source: Source, names: tuple[str, ...]) -> "_Matching":
        first = {name: number for number, name in reversed(list(enumerate(names)))}
        present = [dataset.class_names[label] for label in np.unique(labels_of(source))]
        if unknown := [name for name in present if name not in first]:
            raise UserError(
                "The data has classes that the model lacks. Rename or remove them:"
                + listed(unknown, 10)
            )
        repeats = {n: first[name] for n, name in enumerate(names) if first[name] != n}
        return cls(np.array([first.get(name, -1) for name in dataset.class_names]), repeats)

    def apply(self, batch: tuple[np.ndarray, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        logits = batch[0].copy()
        for repeat, first in self.repeats.items():
            logits[:, first] = np.maximum(logits[:, first], logits[:, repeat])
            logits[:, repeat] = -np.inf
        return logits, self.numbers[batch[1]]
