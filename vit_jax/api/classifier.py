"""A trained model with its preprocessing and class names: what `vit_jax.load` gives."""

import os
from collections.abc import Iterable

import jax
import numpy as np
from PIL import Image

from vit_jax.analysis import tensors
from vit_jax.data.source import Picture, Pictures
from vit_jax.system.errors import UserError
from vit_jax.training.evaluation import BATCH, Runner
from vit_jax.training.state import Tree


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

    def inspect(self, image: Picture) -> dict[str, np.ndarray]:
        """The tensors on the way from one image to its `logits`, and the resized `pixels`.

        A ViT with n tokens gives `tokens` [layers + 1, n, width], before and after each block;
        `query`, `key` and `value` [layers, heads, n, size]; `attention` [layers, heads, n, n]; and
        `rollout` [rows, columns]. A class token comes first. A ResNet gives its last `feature_map`,
        and `grad_cam` [rows, columns] for the most likely class.
        """
        card = self._runner.card
        pixels = card.preprocessing.fit(image)
        return {"pixels": pixels, **jax.device_get(tensors.trace(card, self.variables, pixels))}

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
