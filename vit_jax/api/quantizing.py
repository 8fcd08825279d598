"""Makes an ONNX export smaller, and says what that costs."""

import dataclasses
import logging
from pathlib import Path
from typing import Any

import numpy as np

from vit_jax.api.evaluation import open_splits
from vit_jax.api.models import Model
from vit_jax.data.source import Dataset, Source, sample_of
from vit_jax.exporting import Servable
from vit_jax.system import terminal
from vit_jax.system.errors import UserError
from vit_jax.tasks.task import Metric, task_named

_CALIBRATION = 128  # training images
_MOST_SCORED = 2000
_POINT = 0.01  # of accuracy or average precision; for an error, this share of it

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Quantizer:
    kind: str
    dataset: Dataset | None = None
    train: Source | None = None
    val: Source | None = None

    @classmethod
    def of(cls, model: Model, kind: str, dataset: Any) -> "Quantizer":
        if dataset is None and not model.has_own_data:
            if kind == "int8":
                raise UserError(
                    f"int8 is calibrated on photos, and {model.name} does not come with any. "
                    "Name them with --dataset."
                )
            return cls(kind)
        data, splits = open_splits(model, dataset)
        if not len(val := splits.val):
            log.warning("There is no validation split, so the scores are of training images.")
        val = sample_of(val if len(val) else splits.train, _MOST_SCORED)
        model.image_task.matching(data, val)  # it refuses other classes
        return cls(kind, data, sample_of(splits.train, _CALIBRATION), val)

    def apply(self, path: Path, servable: Servable) -> None:
        """Replaces the float32 file."""
        from vit_jax.exporting import onnx
        from vit_jax.exporting.onnx import quantization

        before = self._measure(path)
        if self.kind == "int8" and self.train:
            pictures = self.train.read(np.arange(len(self.train)))[0]
            graph = quantization.int8(path, servable.card.preprocessing.fit_all(pictures))
        else:
            graph = quantization.float16(path)
        onnx.save(path, graph, servable.metadata())
        self._report(task_named(servable.card.task).metric, before, self._measure(path))

    def _measure(self, path: Path) -> dict[str, float]:
        task = Model.of_onnx(path).image_task
        found = task.runner.cost({})
        if self.dataset and self.val:
            answered = task.answer({}, self.val, task.matching(self.dataset, self.val))
            found["score"] = answered.predictions.scores()[task.metric.name]
        return found

    def _report(self, metric: Metric, before: dict[str, float], after: dict[str, float]) -> None:
        rows = [
            [name, metric.number(x["score"]) if self.val else "-", *terminal.cost_cells(x)]
            for name, x in {"float32": before, self.kind: after}.items()
        ]
        heading = ["", f"validation {metric.title}", "size", "time per photo, on one core"]
        log.info(terminal.table([heading, *rows]))
        if not self.val:
            log.info("Give --dataset to see whether any accuracy is lost.")
            return
        lost = before["score"] - after["score"]
        if (-lost / max(before["score"], 1e-9) if metric.is_error else lost) > _POINT + 1e-9:
            cure = "Try --quantize=float16" if self.kind == "int8" else "Leave out --quantize"
            log.warning(
                f"{self.kind} loses more than a point: the {metric.title} goes from "
                f"{metric.number(before['score'])} to {metric.number(after['score'])} on "
                f"{len(self.val):,} images. {cure} if that is too much."
            )
