"""A trained model with its preprocessing and class names: what `vit_jax.load` gives."""

import functools
import os
from collections.abc import Iterable

import jax
import numpy as np
from PIL import Image

from vit_jax import fast, parallel
from vit_jax.data.loader import ImageLoader
from vit_jax.data.source import Picture, Pictures, Source
from vit_jax.errors import UserError
from vit_jax.models.network import Output
from vit_jax.pretrained.sources import open_model
from vit_jax.storage.card import ModelCard
from vit_jax.storage.checkpoints import Tree
from vit_jax.training.evaluation import Forward, compile_forward, predict_all
from vit_jax.training.scores import Predictions

BATCH = 32


class Runner:
    """A model on the devices. Commands use this; `Classifier` is its public face."""

    def __init__(self, card: ModelCard, variables: Tree, dtype: str = "auto") -> None:
        self.card, self._dtype, self._mesh = card, dtype, parallel.make_mesh()
        self.variables = parallel.place(variables, parallel.replicated(self._mesh))
        self._batch = 0

    @classmethod
    def open(cls, model: str | os.PathLike[str], image_size: int | None = None) -> "Runner":
        imported = open_model(model)
        return cls(*imported.fitted(image_size), imported.dtype)

    def outputs(self, pixels: np.ndarray) -> Output:
        """For images that the preprocessing has fitted already.

        A short batch is padded to the size of the earlier ones, so it compiles nothing new.
        """
        each = -(-min(len(pixels), BATCH) // self._mesh.size)
        size = self._batch = max(self._batch, self._mesh.size << (each - 1).bit_length())
        padded = np.pad(pixels, [(0, -len(pixels) % size), (0, 0), (0, 0), (0, 0)])
        parts = (
            parallel.place(x, parallel.by_example(self._mesh))
            for x in padded.reshape(-1, size, *pixels.shape[1:])
        )
        outputs = [self._forward(self.variables, part) for part in parts]
        return jax.tree.map(lambda *x: np.concatenate(x)[: len(pixels)], *outputs)

    def probabilities(self, pixels: np.ndarray) -> np.ndarray:
        self.require_head()
        logits = self.outputs(pixels).logits
        odds = np.exp(logits - logits.max(axis=1, keepdims=True))
        return odds / odds.sum(axis=1, keepdims=True)

    def predictions(self, source: Source, batch: int) -> Predictions:
        loader = ImageLoader(source, self.card.preprocessing, self._mesh)
        return predict_all(self._forward, self.variables, loader.in_order(batch))

    def require_head(self) -> None:
        if not self.card.class_names:
            raise UserError(
                "This model has no head, so it gives features but no classes. Fine-tune it first: "
                "--config=configs/finetune.py --config.pretrained=MODEL --config.dataset=PHOTOS."
            )

    @functools.cached_property
    def _forward(self) -> Forward:
        card = self.card
        execution = fast.choose(self._mesh, card.model, card.image_size, self._dtype)
        network = card.network(execution.kernels)
        return compile_forward(network, card.preprocessing, execution, self._mesh)


class Classifier:
    """Made by `vit_jax.load`. Its methods take one image or a sequence of images.

    An image is a path, a Pillow image, or a uint8 array [height, width, channels] of any size.
    """

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    @property
    def class_names(self) -> list[str]:
        return list(self._runner.card.class_names)

    @property
    def variables(self) -> Tree:
        """The Flax variables: `params`, and `batch_stats` for a model with BatchNorm."""
        return self._runner.variables

    def predict(self, images: Picture | Iterable[Picture]) -> np.ndarray:
        """Probabilities [images, classes], in the order of `class_names`."""
        return np.concatenate([self._runner.probabilities(x) for x in self._fitted(images)])

    def features(self, images: Picture | Iterable[Picture]) -> np.ndarray:
        """What the head sees: [images, width]."""
        return np.concatenate([self._runner.outputs(x).features for x in self._fitted(images)])

    def _fitted(self, images: Picture | Iterable[Picture]) -> Iterable[np.ndarray]:
        pictures, fit = _as_pictures(images), self._runner.card.preprocessing.fit_all
        if not len(pictures):
            raise UserError("No images were given.")
        return (fit(pictures[n : n + 4 * BATCH]) for n in range(0, len(pictures), 4 * BATCH))


def load(model: str | os.PathLike[str], *, image_size: int | None = None) -> Classifier:
    """Loads a model with its class names and preprocessing. It needs no dataset or config.

    Args:
      model: a workdir, an export, `hf:OWNER/NAME`, a Hugging Face or timm folder, or a `.npz`.
      image_size: another resolution than the model's own.
    """
    return Classifier(Runner.open(model, image_size))


def _as_pictures(images: Picture | Iterable[Picture]) -> Pictures:
    if isinstance(images, np.ndarray | jax.Array):
        array = np.asarray(images)
        is_one = array.ndim < 3 or (array.ndim == 3 and array.shape[-1] in (1, 3, 4))
        return [array] if is_one else array
    return [images] if isinstance(images, str | bytes | os.PathLike | Image.Image) else list(images)
