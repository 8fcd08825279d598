"""What every export format takes: a model's inference function, with its metadata.

ONNX and StableHLO run without this package. They take resized images, and normalise them
themselves: uint8 for photos, and float32 for measurements.
"""

import base64
import contextlib
import dataclasses
import functools
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from vit_jax.fast.execution import Execution
from vit_jax.models.card import ImageCard, forward
from vit_jax.models.tracing import Tree
from vit_jax.storage.arrays import Calibration
from vit_jax.system import files
from vit_jax.tasks import anomaly

FORMAT_VERSION = 2  # of the metadata
_OPERATING_POINT = ("defect_threshold", "good_class")


@dataclasses.dataclass(frozen=True)
class Servable:
    card: ImageCard
    variables: Tree
    activate: Callable[[Any], Any] = lambda logits: logits  # to probabilities, or to values
    output_name: str = "probabilities"
    calibration: Calibration = dataclasses.field(default_factory=Calibration)

    @property
    def outputs(self) -> tuple[str, ...]:
        decides = self.calibration.good_class is not None
        return self.output_name, "logits", "features", *("anomalous",) * decides

    @property
    def checked(self) -> slice:
        """The place among `outputs` of those that are compared with the model's."""
        return slice(1, 3)

    def expected(self, runner: Any, images: np.ndarray) -> Sequence[np.ndarray]:
        """Returns the `checked` outputs, as the package's own `ImageRunner` computes them."""
        return runner.outputs(self.variables, images)

    def images(self, batch: Any) -> jax.ShapeDtypeStruct:
        """Returns the shape and the type of the input. `batch` may be a symbolic dimension."""
        preprocessing = self.card.preprocessing
        return jax.ShapeDtypeStruct((batch, *preprocessing.shape), preprocessing.dtype)

    def function(self) -> Callable[[jax.Array], tuple]:
        """Returns the function that maps resized images to the values named in `outputs`."""
        card, variables = self.card, jax.device_put(self.variables)
        apply = functools.partial(Execution(card.layout).apply, card.network)

        def serve(images: jax.Array) -> tuple:
            logits, features = forward(apply, card, variables, images)
            found = self.activate(logits), logits, features
            if (good := self.calibration.good_class) is None:
                return found
            threshold = np.asarray(self.calibration.defect_threshold).item()
            return *found, anomaly.defect_scores(found[0], good.item()) > threshold

        return serve

    def metadata(self) -> dict[str, Any]:
        thresholds, references = self.calibration.thresholds, self.calibration.references
        optional: dict[str, Any] = {} if thresholds is None else {"thresholds": thresholds.tolist()}
        if references is not None:
            optional["unknown"] = {
                "references": base64.b64encode(references.tobytes()).decode(),
                "least_similarity": np.asarray(self.calibration.least_similarity).item(),
            }
        if (digests := self.calibration.trained_on) is not None:
            optional["trained_on"] = base64.b64encode(digests.tobytes()).decode()
        for name in _OPERATING_POINT:
            if (value := getattr(self.calibration, name)) is not None:
                optional[name] = value.item()
        if self.card.value_scales:
            optional["value_scales"] = dataclasses.asdict(self.card.value_scales)
        return {
            "format_version": FORMAT_VERSION,
            "labels": self.card.class_names,
            "preprocessing": dataclasses.asdict(self.card.preprocessing),
            "task": self.card.task,
            **optional,
        }


class DenseServable(Servable):
    """A segmenter or a defect detector. Its one output is the head's map of each window."""

    outputs, checked = ("logits",), slice(1)

    def expected(self, runner: Any, images: np.ndarray) -> Sequence[np.ndarray]:
        return [runner.maps(self.variables, images)]

    def function(self) -> Callable[[jax.Array], tuple]:
        card, variables = self.card, jax.device_put(self.variables)
        apply = functools.partial(Execution(card.layout).apply, card.network, variables)
        return lambda images: (apply(card.preprocessing.normalize(images)),)

    def metadata(self) -> dict[str, Any]:
        return super().metadata() | {"zoom": self.card.zoom}


def write_metadata(model: Path, servable: Servable) -> None:
    """Writes the metadata into `MODEL.json`, beside the model's file."""
    files.write_json(files.resolve(_beside(model)), servable.metadata())


def existing_metadata(model: Path) -> dict[Path, bool]:
    """Maps the JSON file beside a model's file, if it exists, to whether vit_jax wrote it."""
    if not (path := _beside(model)).exists():
        return {}
    with contextlib.suppress(OSError, ValueError, TypeError):
        keys = set(json.loads(path.read_bytes()))
        return {path: keys >= {"format_version", "labels", "preprocessing"}}
    return {path: False}


def _beside(model: Path) -> Path:
    return Path(f"{model}.json")


def calibration_from(metadata: Mapping[str, Any], width: int) -> Calibration:
    """Returns the calibration that `Servable.metadata` stored. `width` is the feature size."""
    thresholds = metadata.get("thresholds")
    calibration = Calibration(None if thresholds is None else np.array(thresholds, np.float32))
    point = {name: np.array([metadata[name]]) for name in _OPERATING_POINT if name in metadata}
    calibration = dataclasses.replace(calibration, **point)
    if digests := metadata.get("trained_on"):
        trained_on = np.frombuffer(base64.b64decode(digests), "<u8")
        calibration = dataclasses.replace(calibration, trained_on=trained_on)
    if not (unknown := metadata.get("unknown")):
        return calibration
    references = np.frombuffer(base64.b64decode(unknown["references"]), np.int8)
    return dataclasses.replace(
        calibration,
        references=references.reshape(-1, width),
        least_similarity=np.array([unknown["least_similarity"]], np.float32),
    )
