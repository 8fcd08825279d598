"""Exports a loaded model, after checking that the file computes the same and is worth shipping."""

import dataclasses
import importlib
import logging
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal

import humanfriendly
import jax
import numpy as np

from vit_jax.config.parsing import NonNegative, parse_value
from vit_jax.data.source import Dataset, Source, sample_of
from vit_jax.exporting.libraries import LIBRARIES
from vit_jax.exporting.servable import DenseServable, Servable
from vit_jax.models.card import for_images
from vit_jax.predict import describing
from vit_jax.predict.model import Model
from vit_jax.predict.runner import ImageRunner
from vit_jax.predict.scoring import open_splits
from vit_jax.storage import export as export_format
from vit_jax.storage.arrays import Answers
from vit_jax.storage.run import Run
from vit_jax.system import files, outputs, terminal
from vit_jax.system.errors import UserError, suggestion
from vit_jax.tasks.predictions import gives_one_answer
from vit_jax.tasks.task import Metric, task_named

_CALIBRATION = 128  # training images

_MOST_SCORED = 2000

_TOLERANCE = 1e-3  # the largest error of an export, relative to the largest output
_LIBRARY_TOLERANCE = 1e-4  # the same for transformers and timm, whose check runs our own layers
_SUFFIXES = {"safetensors": "", "onnx": ".onnx", "stablehlo": ".stablehlo"}
_SUFFIXES |= dict.fromkeys(LIBRARIES, "")

log = logging.getLogger(__name__)


def export(
    open_model: Callable[[], Model],
    out: str | os.PathLike[str] | None,
    format: str | None,
    force: bool,
    any_size: bool,
    quantize: str | None,
    dataset: Any,
    max_loss: float,
) -> None:
    """Implements `vit_jax.export`. The model is opened only after the arguments are checked."""
    format = _format(format, out, is_onnx_only=any_size or quantize is not None)
    parse_value(Literal["int8", "float16"] | None, quantize, "quantize")
    max_loss = parse_value(NonNegative, max_loss, "max_loss")
    if dataset is not None and not quantize:
        raise UserError(
            "An export needs a dataset only to quantize. Add --quantize, or leave it out."
        )
    writer: Any = LIBRARIES.get(format) or importlib.import_module(f"vit_jax.exporting.{format}")
    target = Path(out or f"model{_SUFFIXES[format]}").expanduser().resolve()
    _require_free(writer.existing(target), format, force)
    opened = open_model()
    servable = _servable(opened, format)
    _require_photos(servable, format, any_size, quantize)
    quantizer = Quantizer.of(opened, quantize, dataset, max_loss) if quantize else None

    target.parent.mkdir(parents=True, exist_ok=True)
    with files.staging_folder(target) as staging:
        writer.write(staging / target.name, servable)
        error = _require_agreement(writer, staging / target.name, servable, format)
        if quantizer:
            quantizer.apply(staging / target.name, servable)
        if any_size or (opened.is_dense and format == "onnx"):
            writer.add_resizing(staging / target.name, servable)
        _require_free(writer.existing(target), format, force)  # a file may have appeared since
        size = humanfriendly.format_size(_move_files(staging, target.parent))
    subject = "Before quantizing, it matched" if quantizer else "It matches"
    log.info(f"Wrote {target} ({size}). {subject} the model within {error:.0e}.")
    if opened.run and servable.card.class_names:
        _warn_of_weaknesses(opened.run, opened.evaluator.metric)


def _format(format: str | None, out: str | os.PathLike[str] | None, is_onnx_only: bool) -> str:
    if format and format not in _SUFFIXES:
        raise UserError(f"There is no format {format!r}. {suggestion(format, _SUFFIXES)}")
    by_suffix = {suffix: name for name, suffix in _SUFFIXES.items() if suffix}
    usual = "onnx" if is_onnx_only and not out else "safetensors"
    format = format or by_suffix.get(Path(out or "").suffix.lower(), usual)
    if is_onnx_only and format != "onnx":
        raise UserError("--any-size and --quantize are for ONNX. Give --out=model.onnx.")
    return format


def _servable(model: Model, format: str) -> Servable:
    evaluator, card = model.evaluator, for_images(model.card, model.name)
    card.network  # noqa: B018 (an ONNX file has none, and says so)
    if model.is_dense and format in LIBRARIES:
        raise UserError(f"{format} has no such {card.task} model. Use --format=onnx.")
    if format != "safetensors" and not card.class_names:
        raise UserError(f"{model.name} has no head. Fine-tune it, or use --format=safetensors.")
    variables = jax.device_get(model.variables)
    if not card.class_names:
        return Servable(card, variables)
    if model.is_dense:
        return DenseServable(card, variables, calibration=evaluator.calibration)
    task = model.image_evaluator.task
    return Servable(card, variables, task.activate, task.output_name, evaluator.calibration)


def _require_photos(servable: Servable, format: str, any_size: bool, quantize: str | None) -> None:
    """Refuses the exports that are only right for 8-bit photos, if the model takes measurements."""
    if (bands := servable.card.preprocessing.bands) is None:
        return
    if format in LIBRARIES:
        why, cure = f"the preprocessing of {format} reads only 8-bit photos", "Use --format=onnx"
    elif any_size:
        why, cure = "--any-size resizes only 8-bit photos", "Leave it out"
    elif quantize == "int8":
        why, cure = "int8 would round their values to 8 bits", "Use --quantize=float16"
    else:
        return
    raise UserError(f"This model takes {bands}, and {why}. {cure}.")


def _require_agreement(writer: Any, path: Path, servable: Servable, format: str) -> float:
    """Returns the export's difference from the model, and refuses one that is too large."""
    error = _difference(writer, path, servable)
    if not error <= (_LIBRARY_TOLERANCE if format in LIBRARIES else _TOLERANCE):
        raise UserError(
            f"The {format} export differs from the model by {error:.1e} of its largest output, "
            "so it was not kept. Try another --format."
        )
    return error


def _move_files(staging: Path, folder: Path) -> int:
    """Moves the staged files into the folder, and returns their total size in bytes."""
    written = [path for path in staging.rglob("*") if path.is_file()]
    size = sum(path.stat().st_size for path in written)
    for path in written:
        final = folder / path.relative_to(staging)
        final.parent.mkdir(exist_ok=True)
        path.replace(final)
        outputs.record(files.resolve(final))
    return size


def _difference(writer: Any, path: Path, servable: Servable) -> float:
    """Returns the largest relative difference between the model's outputs and the file's."""
    card = servable.card
    images = card.preprocessing.random_pixels(3)
    images[0], images[1] = np.sort(images[0], axis=0), np.sort(images[1], axis=1)  # some structure
    with jax.default_matmul_precision("highest"):
        ours = servable.expected(ImageRunner(card, dtype="float32"), images)
        theirs = writer.run(path, images, servable)
    pairs = [(a, b) for a, b in zip(ours[: len(theirs)], theirs, strict=True) if a.size]
    return float(np.max([np.abs(a - b).max() / max(np.abs(a).max(), 1e-6) for a, b in pairs]))


def _require_free(existing: dict[Path, bool], format: str, force: bool) -> None:
    """Refuses to replace files without `force`, or files that are not unedited exports.

    `existing` tells, for each path that would be replaced, whether vit_jax exported it.
    """
    for path, is_ours in existing.items():
        if not is_ours:
            raise UserError(f"{path} exists, and is not a {format} export. Choose another --out.")
    if existing and not force:
        path = next(iter(existing))
        raise UserError(f"{path} exists. Choose another --out, or pass --force to replace it.")
    for path in map(files.resolve, existing):
        for file in export_format.intact_files(path) if path.is_dir() else [path]:
            outputs.require_unedited(file)


@dataclasses.dataclass(frozen=True)
class Quantizer:
    kind: str
    max_loss: float  # in points of accuracy or average precision; for an error, in percent of it
    dataset: Dataset | None = None
    train: Source | None = None
    held_out: Source | None = None
    held_out_name: str = "validation"

    @classmethod
    def of(cls, model: Model, kind: str, dataset: Any, max_loss: float) -> "Quantizer":
        """Returns a quantizer that scores on the validation split, or else on the test split."""
        model.image_evaluator  # noqa: B018 (it refuses a segmenter or a defect detector)
        if dataset is None and not model.has_own_data:
            if kind == "int8":
                raise UserError(
                    f"int8 is calibrated on photos, and {model.name} does not come with any. "
                    "Name them with --dataset."
                )
            return cls(kind, max_loss)
        data, splits = open_splits(model, dataset)
        name, source = ("validation", splits.val) if len(splits.val) else ("test", splits.test)
        held_out = sample_of(source, _MOST_SCORED)
        model.image_evaluator.task.matching(data, held_out)  # it refuses other classes
        return cls(kind, max_loss, data, sample_of(splits.train, _CALIBRATION), held_out, name)

    def apply(self, path: Path, servable: Servable) -> None:
        """Replaces the float32 file with a quantized one, and refuses too great a loss of score."""
        from vit_jax.exporting import onnx, quantization

        before = self._measure(path)
        if self.kind == "int8" and self.train:
            pictures = self.train.read(np.arange(len(self.train)))[0]
            graph = quantization.int8(path, servable.card.preprocessing.fit_all(pictures))
        else:
            graph = quantization.float16(path)
        onnx.save(path, graph, servable.metadata())
        metric, after = task_named(servable.card.task).metric, self._measure(path)
        self._report(metric, before, after)
        if self.held_out:
            self._require_small_loss(metric, before["score"], after["score"], len(self.held_out))
        else:
            log.info("Give --dataset to see whether any accuracy is lost.")

    def _measure(self, path: Path) -> dict[str, float]:
        evaluator = Model.of_onnx(path).image_evaluator
        found, task = evaluator.runner.cost({}), evaluator.task
        if self.dataset and self.held_out:
            answered = evaluator.answer(
                {}, self.held_out, task.matching(self.dataset, self.held_out)
            )
            found["score"] = answered.predictions.scores()[task.metric.name]
        return found

    def _report(self, metric: Metric, before: dict[str, float], after: dict[str, float]) -> None:
        rows = [
            [name, metric.number(x["score"]) if self.held_out else "-", *terminal.cost_cells(x)]
            for name, x in {"float32": before, self.kind: after}.items()
        ]
        heading = [
            "",
            f"{self.held_out_name} {metric.title}",
            "size",
            "time per photo, on one core",
        ]
        log.info(terminal.table([heading, *rows]))

    def _require_small_loss(self, metric: Metric, before: float, after: float, images: int) -> None:
        lost = 100 * ((after - before) / max(before, 1e-9) if metric.is_error else before - after)
        if not lost <= self.max_loss + 1e-6:
            amount = f"{lost:.1f}%" if metric.is_error else f"{lost:.1f} points"
            cure = "Use --quantize=float16" if self.kind == "int8" else "Leave out --quantize"
            raise UserError(
                f"{self.kind} loses {amount}, so the export was not kept: the {metric.title} goes "
                f"from {metric.number(before)} to {metric.number(after)} on {images:,} images. "
                f"{cure}, or accept the loss with --max-loss={np.ceil(lost):g}."
            )


def _warn_of_weaknesses(run: Run, metric: Metric) -> None:
    """Warns of each sign, in the run's test, that its model has learnt nothing of use."""
    scores = describing.with_prefix(run.result() or {}, "test_")
    if metric.name not in scores:
        return
    if answers := Answers.read(run.folder):  # an older result.json lacks these two
        scores.setdefault("gives_one_answer", gives_one_answer(answers.labels, answers.guesses))
        if metric.baseline:
            scores.setdefault(metric.baseline_name, metric.baseline.score(answers.labels))
    if signs := describing.weaknesses(metric, scores):
        log.warning(f"By its run's test, this model may not be fit for use. {' '.join(signs)}")
