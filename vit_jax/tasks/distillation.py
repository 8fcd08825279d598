"""A student learns a teacher's softened answers beside the labels (Hinton et al., 2015).

The teacher answers each photo once, seen as in `predict`, and that answer stands for every crop
of the photo. So a teacher that costs thirty times as much as its student slows no step down.
"""

import dataclasses
import logging
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray

from vit_jax.data import imagenet
from vit_jax.data.loader import Batch, ImageLoader
from vit_jax.data.own.names import some
from vit_jax.data.source import Dataset, Relabelled, Source, labels_of
from vit_jax.models.tracing import Tree
from vit_jax.system import runtime
from vit_jax.system.errors import UserError
from vit_jax.tasks.image_feed import ImageFeed
from vit_jax.tasks.images import ImageTask
from vit_jax.training.gradients import Metrics

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Teacher:
    name: str
    task: ImageTask
    variables: Tree

    def outputs_for(self, names: tuple[str, ...]) -> list[int]:
        """The teacher's output for each of the data's classes. It must have those and no others."""
        own = self.task.names
        names = imagenet.as_named_by(names, own)
        if sorted(names) == sorted(own):
            return list(range(len(own))) if names == own else [own.index(x) for x in names]
        sides = {"the data has": (names, set(own)), "the teacher has": (own, set(names))}
        odd = {side: [x for x in mine if x not in theirs] for side, (mine, theirs) in sides.items()}
        raise UserError(
            f"The teacher {self.name} has other classes than the data: "
            + "; ".join(f"only {side} {some(found)}" for side, found in odd.items() if found)
            + ". Train a teacher on this data, with configs/finetune.py."
        )

    def logits(self, source: Source) -> np.ndarray:
        runner = self.task.runner.for_training()
        batches = runner.batches(self.variables, source, self.task.config.batch_eval)
        return np.concatenate([output.logits for output, _ in batches])

    def scores(self, dataset: Dataset, source: Source) -> dict[str, Any]:
        answered = self.task.answer(self.variables, source, self.task.matching(dataset, source))
        return answered.predictions.scores()


@dataclasses.dataclass(frozen=True)
class Distillation:
    """The objective of a student of any image task. A row of targets holds the label's, and then
    the teacher's."""

    student: ImageTask

    @property
    def temperature(self) -> float:
        has_probabilities = self.student.output_name == "probabilities"
        return self.student.config.distill.temperature if has_probabilities else 1.0

    def targets(self, teacher: Teacher, labelled: Source, photos: Source) -> np.ndarray:
        """`photos` begins with the `labelled` ones. For the others, the teacher gives the label."""
        student = self.student
        logits, order = teacher.logits(photos), teacher.outputs_for(student.names)

        def answers(temperature: float) -> np.ndarray:
            outputs = np.array(teacher.task.activate(logits / temperature))[:, order]
            return outputs if student.output_name == "probabilities" else student.targets(outputs)  # type: ignore[arg-type,return-value]

        labels = answers(1.0)
        labels[: len(labelled)] = student.targets(labels_of(labelled))  # type: ignore[arg-type]
        return np.concatenate([labels, answers(self.temperature)], axis=1, dtype=np.float32)

    def frozen_weights(self) -> dict[str, Tree]:
        return {}

    def prepare(self, key: PRNGKeyArray, batch: Batch) -> Batch:
        batch = self.student.augmented(key, batch)
        labels, answers = jnp.split(batch.targets, 2, axis=1)
        batch = self.student.adjusted(batch._replace(targets=labels))
        return batch._replace(targets=(batch.targets, answers))

    def loss(
        self, params: Tree, frozen: Tree, model_state: Tree, batch: Batch
    ) -> tuple[Array, Tree, Metrics]:
        """The temperature's square keeps the size of the gradient independent of it."""
        student, share = self.student, self.student.config.distill.label_weight
        labels, answers = batch.targets
        batch = batch._replace(targets=labels)
        logits, model_state = student.training_logits(params, frozen, model_state, batch)
        soft = self.temperature**2 * student.example_loss(logits / self.temperature, answers)
        hard = student.label_loss(logits, batch)
        loss = share * hard + (1 - share) * jnp.sum(soft * batch.weights)
        return loss, model_state, student.training_metrics(logits, batch)


class TaughtFeed(ImageFeed):
    """It asks the teacher only when training begins, so a finished run costs nothing."""

    def __init__(
        self, objective: Distillation, teacher: Teacher, photos: Source, mesh: Mesh
    ) -> None:
        config, card = objective.student.config, objective.student.runner.card
        super().__init__(config, card, ImageLoader(photos, card.preprocessing, mesh))
        self._objective, self._teacher = objective, teacher
        runtime.require_memory(
            24 * len(photos) * len(card.class_names),
            f"Keeping the teacher's answers for {len(photos):,} photos",
            "Use fewer photos.",
        )

    def batches(self, start: int) -> Iterator[Batch]:
        photos, labelled = self._loader.source, self._objective.student.train
        assert labelled is not None
        log.info(f"The teacher answers {len(photos):,} photos.")
        taught = Relabelled(photos, self._objective.targets(self._teacher, labelled, photos))
        loader = dataclasses.replace(self._loader, source=taught)
        return self._batches_from(loader, start)

    def largest_batch(self) -> Batch:
        shape = self.config.batch, 2 * len(self.card.class_names)
        return super().largest_batch()._replace(targets=jax.ShapeDtypeStruct(shape, np.float32))
