"""A trained model with its preprocessing and class names: what `vit_jax.load` gives."""

import functools
import logging
import os
from collections.abc import Iterable, Iterator

import jax
import numpy as np
from PIL import Image

from vit_jax import fast, parallel
from vit_jax.data.loader import ImageLoader
from vit_jax.data.source import Picture, Pictures, Source
from vit_jax.errors import UserError
from vit_jax.models.network import Output
from vit_jax.storage.card import ModelCard
from vit_jax.storage.checkpoints import Damaged, Tree
from vit_jax.storage.run import Run
from vit_jax.training.evaluation import Forward, Predictions, compile_forward, predict_all

_BATCH = 32

log = logging.getLogger(__name__)


class Classifier:
    """Made by `vit_jax.load`. Its methods take one image or a sequence of images.

    An image is a path, a Pillow image, or a uint8 array [height, width, channels] of any size.
    """

    def __init__(self, card: ModelCard, variables: Tree, dtype: str = "auto") -> None:
        self._card, self._dtype, self._mesh = card, dtype, parallel.make_mesh()
        self._variables = parallel.place(variables, parallel.replicated(self._mesh))

    @property
    def class_names(self) -> list[str]:
        return list(self._card.class_names)

    @property
    def variables(self) -> Tree:
        """The Flax variables: `params`, and `batch_stats` for a model with BatchNorm."""
        return self._variables

    def predict(self, images: Picture | Iterable[Picture]) -> np.ndarray:
        """Probabilities [images, classes], in the order of `class_names`."""
        logits = self._run(images).logits
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def features(self, images: Picture | Iterable[Picture]) -> np.ndarray:
        """What the head sees: [images, width]."""
        return np.asarray(self._run(images).features)

    @functools.cached_property
    def _forward(self) -> Forward:
        card = self._card
        execution = fast.choose(self._mesh, card.model, card.image_size, self._dtype)
        return compile_forward(
            card.network(execution.kernels), card.preprocessing, execution, self._mesh
        )

    def _run(self, images: Picture | Iterable[Picture]) -> Output:
        outputs = list(self._outputs(_as_pictures(images)))
        if not outputs:
            raise UserError("No images were given.")
        return jax.tree.map(lambda *parts: np.concatenate(parts), *outputs)

    def _outputs(self, pictures: Pictures) -> Iterator[Output]:
        loader = ImageLoader(_Unlabelled(pictures), self._card.preprocessing, self._mesh)
        for batch in loader.in_order(_BATCH) if len(pictures) else ():
            real = parallel.to_host(batch.weights) > 0
            output = self._forward(self._variables, batch.inputs)
            yield Output(*(parallel.to_host(part)[real] for part in output))


def predictions(classifier: Classifier, source: Source, batch: int) -> Predictions:
    loader = ImageLoader(source, classifier._card.preprocessing, classifier._mesh)
    return predict_all(classifier._forward, classifier._variables, loader.in_order(batch))


def load(workdir: str | os.PathLike[str]) -> Classifier:
    """Restores the newest checkpoint of a run. It needs neither the dataset nor the config file."""
    run = Run.existing(workdir)
    config, card, steps = run.config(), ModelCard.read(run.folder), run.checkpoints.steps()
    if not steps:
        raise UserError(f"{workdir} has no checkpoint yet. Run its training command to go on.")
    if run.result() is None:
        log.warning("%s is unfinished: this is its checkpoint of step %d.", workdir, steps[-1])
    shapes = card.shapes()
    params, model_state = shapes["params"], {k: v for k, v in shapes.items() if k != "params"}
    wanted = {"ema": shapes} if config.ema else {"params": params, "model_state": model_state}
    try:
        items, _ = run.checkpoints.load(steps[-1], wanted)
    except Damaged as error:
        raise Damaged(f"{error} Run the training command again to rebuild it.") from None
    variables = items.get("ema") or {"params": items["params"], **items["model_state"]}
    return Classifier(card, variables, config.dtype)


class _Unlabelled:
    def __init__(self, pictures: Pictures) -> None:
        self._pictures = pictures

    def __len__(self) -> int:
        return len(self._pictures)

    def read(self, indices: np.ndarray) -> tuple[Pictures, np.ndarray]:
        return [self._pictures[index] for index in indices], np.zeros_like(indices)

    def fingerprint(self) -> str:
        return ""


def _as_pictures(images: Picture | Iterable[Picture]) -> Pictures:
    if isinstance(images, np.ndarray | jax.Array):
        array = np.asarray(images)
        is_one = array.ndim == 2 or (array.ndim == 3 and array.shape[-1] in (1, 3, 4))
        return [array] if is_one else array
    return [images] if isinstance(images, str | bytes | os.PathLike | Image.Image) else list(images)
