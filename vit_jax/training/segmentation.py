"""Training a segmenter. It offers the builder the same functions as images.py does.

While the backbone is frozen, it runs once for each window, and the decoder trains on random crops
of the cached tokens. Otherwise each step cuts random crops from the photos, and runs the whole
network on them.
"""

import dataclasses
import functools
import itertools
import logging
import math
import shutil
import tempfile
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray
from PIL import Image

from vit_jax.config.schema import AugmentConfig, Config, SegmentConfig
from vit_jax.data import augment, windows
from vit_jax.data.loader import Batch, Order, prefetched
from vit_jax.data.preprocessing import RandomCrop
from vit_jax.data.source import Dataset, Mask, Source, Splits
from vit_jax.data.windows import Windows
from vit_jax.models.card import Card, ImageCard
from vit_jax.models.family import Size
from vit_jax.models.tracing import Tree, count_flops
from vit_jax.predict.dense import SegmentationEvaluator, entries_of, selected, windows_at_once
from vit_jax.predict.runner import ImageRunner
from vit_jax.system import parallel, runtime, terminal
from vit_jax.system.errors import UserError
from vit_jax.tasks import segmentation
from vit_jax.training import dense
from vit_jax.training.dense import runner
from vit_jax.training.feeds import ImageSchedule, Setup
from vit_jax.training.objectives import Metrics, Recipe
from vit_jax.training.optimizer import merge
from vit_jax.training.user_code import NO_USER_CODE, UserCode

_FEWEST, _MOST = 224**2, 420**2  # pixels in a window
_CROP = 16  # tokens on each side of a crop of the cache
_CROP_PIXELS = 336  # on each side of a crop that the backbone trains on
_DEPTHS = (0.25, 0.5, 0.75, 1.0)  # of the blocks that the decoder reads

log = logging.getLogger(__name__)


def set_up(config: Config, dataset: Dataset, splits: Splits, stored: Card | None) -> Setup:
    imported, masks = dense.pretrained(config), _masks(splits.train)
    if np.count_nonzero(np.sum([mask.counts for mask in masks], axis=0)) < 2:
        raise UserError("The training masks have only one class, so there is nothing to learn.")
    usual = np.quantile([mask.size for mask in masks], 0.9, axis=0)
    is_segmenter = (imported.card.task, imported.card.class_names) == (
        config.task,
        dataset.class_names,
    )
    known = stored if isinstance(stored, ImageCard) else imported.card if is_segmenter else None
    size = known.image_size if known else _window(usual, config.segment, imported.card)
    card, variables = dense.backbone_at(imported, config, dataset, size)
    fitting = round(math.sqrt(math.prod(card.image_size) / usual.prod()), 6)
    zoom = known.zoom if known else fitting
    card = dataclasses.replace(
        card,
        class_names=dataset.class_names,
        task=config.task,
        head="decoder",
        earlier_blocks=dense.blocks_at(card, _DEPTHS),
        zoom=zoom if config.segment.zoom is None else config.segment.zoom,
    )
    head = imported.variables["params"]["head"] if is_segmenter else None
    return dense.with_head(card, variables, splits, head, config.seed)


def _window(photo: np.ndarray, config: SegmentConfig, backbone: ImageCard) -> Size:
    """Returns a window's size: that of the usual photo, within limits on its area and shape."""
    zoom = config.zoom
    ratio = 1.0 if zoom else float(np.clip(photo[1] / photo[0], 0.5, 2))
    area, unit = np.clip(photo.prod() * (zoom or 1) ** 2, _FEWEST, _MOST), dense.side_unit(backbone)
    height, width = (config.window_scale * math.sqrt(x) for x in (area / ratio, area * ratio))
    return unit * round(height / unit), unit * round(width / unit)


def _masks(source: Source) -> list[Mask]:
    return [entry.mask for entry in entries_of(source) if entry.mask]


def recipe(
    config: Config, runner: ImageRunner, train: Source | None, user: UserCode = NO_USER_CODE
) -> Recipe:
    classes = len(runner.card.class_names)
    pixels = np.sum([x.counts for x in _masks(train)], axis=0) if train else np.ones(classes)
    weights = segmentation.class_weights(pixels, config.class_weights == "balanced")

    def objective(
        params: Tree, frozen: Tree, state: Tree, batch: Batch, key: PRNGKeyArray
    ) -> tuple[Array, Tree, Metrics]:
        variables, images = {"params": merge(params, frozen), **state}, batch["images"]
        if "tokens" in batch:
            inputs, method = (batch["tokens"].astype(jnp.float32), images), "from_selected"
        else:
            inputs, method = (images,), "__call__"  # type: ignore[assignment]
        logits, state = runner.train(variables, *inputs, seeds=batch["seeds"], method=method)
        losses = segmentation.loss(logits.astype(jnp.float32), batch["masks"], weights)
        return jnp.sum(losses * batch["weights"]), state, {}

    changes = AugmentConfig() if config.finetune.layers == 0 else config.augment  # see `TokenFeed`
    return Recipe(augment.transforms(changes, runner.card.preprocessing), objective)


def evaluator(config: Config, runner: ImageRunner, user: UserCode) -> SegmentationEvaluator:
    return SegmentationEvaluator(runner, config.batch_eval)


def feed(config: Config, setup: Setup, mesh: Mesh) -> "WindowFeed":
    return (TokenFeed if config.finetune.layers == 0 else WindowFeed)(config, setup, mesh)


class WindowFeed(ImageSchedule):
    """Gives random crops of the windows, with their masks.

    Attention costs less for each pixel in a crop than in a whole window.
    """

    card: ImageCard

    def __init__(self, config: Config, setup: Setup, mesh: Mesh) -> None:
        card = setup.card
        assert isinstance(card, ImageCard)
        self._setup, self._mesh, self._entries = setup, mesh, entries_of(setup.splits.train)
        sizes = [mask.size for mask in _masks(setup.splits.train)]
        self._grids = [Windows.of(size, card.preprocessing, card.zoom) for size in sizes]
        self._windows = [(n, k) for n, grid in enumerate(self._grids) for k in range(len(grid))]
        super().__init__(config, card, len(self._windows))
        self.unit = "windows" if len(self._windows) > len(sizes) else "images"
        most = _CROP_PIXELS // dense.side_unit(card) * dense.side_unit(card)
        self._size = min(most, card.image_size[0]), min(most, card.image_size[1])  # of a crop
        self._costs = [3 * config.batch * card.flops(*card.example(self._size))] * len(self._costs)

    def largest_batch(self) -> Batch:
        shapes, size = super().largest_batch(), (self.config.batch, *self._size)
        return {name: shapes[name] for name in ("weights", "parity")} | {
            "images": jax.ShapeDtypeStruct((*size, self.card.preprocessing.shape[-1]), np.uint8),
            "masks": jax.ShapeDtypeStruct(size, np.uint8),
        }

    def batches(self, start: int) -> Iterator[Batch]:
        return prefetched(self._batch, itertools.count(start))

    def _batch(self, step: int) -> Batch:
        indices, epochs = Order(self.examples, self.config.batch, self.config.seed).at(step)
        draws = np.random.RandomState([self.config.seed, step, 1]).rand(self.config.batch, 4)
        rows = parallel.own_rows(np.arange(self.config.batch))
        examples = [self._example(indices[row], draws[row]) for row in rows]
        batch = {name: np.stack([x[name] for x in examples]) for name in examples[0]}
        batch |= {"weights": np.ones(len(rows), np.float32), "parity": (indices + epochs)[rows] % 2}
        return parallel.from_own_rows(self._mesh, batch)

    def _example(self, index: int, draws: np.ndarray) -> dict[str, np.ndarray]:
        photo, number = self._windows[index]
        left, top, right, bottom = self._grids[photo].box(number)
        room = np.array([bottom - top, right - left])
        area = RandomCrop(self.config.augment.resized_crop, draws[2:]).area
        height, width = sides = room * self._size / self.card.image_size * math.sqrt(area)
        y, x = np.array([top, left]) + _corner(draws[:2], room, sides)
        box = x, y, min(x + width, right), min(y + height, bottom)
        return self._cut(photo, *self._opened(photo), box, self._size)

    def _opened(self, photo: int) -> tuple[Image.Image, Image.Image]:
        entry = self._entries[photo]
        assert entry.mask
        return windows.opened(entry.path, self.card.preprocessing), Image.fromarray(
            entry.mask.read()
        )

    def _cut(
        self, photo: int, image: Image.Image, mask: Image.Image, box: Any, size: Size
    ) -> dict[str, np.ndarray]:
        """Returns a box of the photo and of its mask, whose classes are never blended."""
        classes = mask.resize(size[::-1], Image.Resampling.NEAREST, box)
        return {"images": self._grids[photo].cut(image, box, size), "masks": np.asarray(classes)}


class TokenFeed(WindowFeed):
    """Gives random crops of each window, with the frozen backbone's tokens for them.

    The tokens are kept in a temporary file, which the system deletes however the run ends.
    """

    def __init__(self, config: Config, setup: Setup, mesh: Mesh) -> None:
        super().__init__(config, setup, mesh)
        card = self.card
        select = functools.partial(card.network.apply, method="selected")
        self._grid = jax.eval_shape(select, card.shapes, *card.example())[0].shape[1:]
        self._stride = card.image_size[0] // self._grid[0]
        self._crop = [min(_CROP, side) for side in self._grid[:2]]
        self._size = self._stride * self._crop[0], self._stride * self._crop[1]
        shapes = self.largest_batch()
        inputs = [jax.ShapeDtypeStruct(shapes[x].shape, np.float32) for x in ("tokens", "images")]
        decode = functools.partial(card.network.apply, method="from_selected")
        self._costs = [3 * count_flops(decode, card.shapes, *inputs)] * len(self._costs)
        self._cache: Any = None

    def largest_batch(self) -> Batch:
        tokens = self.config.batch, *self._crop, self._grid[2]
        return super().largest_batch() | {"tokens": jax.ShapeDtypeStruct(tokens, np.float16)}

    def batches(self, start: int) -> Iterator[Batch]:
        self._cache = self._filled_cache()
        yield from super().batches(start)

    def _example(self, index: int, draws: np.ndarray) -> dict[str, np.ndarray]:
        corner = _corner(draws[:2], np.array(self._grid[:2]), np.array(self._crop)).astype(int)

        def cropped(name: str, scale: int) -> np.ndarray:
            rows, columns = (
                slice(scale * a, scale * (a + n)) for a, n in zip(corner, self._crop, strict=True)
            )
            return self._cache[name][index, rows, columns]

        scales = {"images": self._stride, "masks": self._stride, "tokens": 1}
        return {name: cropped(name, scale) for name, scale in scales.items()}

    def _filled_cache(self) -> np.ndarray:
        how = self.card.preprocessing
        shapes = {
            "tokens": ("f2", self._grid),
            "images": ("u1", how.shape),
            "masks": ("u1", how.shape[:2]),
        }
        cache = _temporary_array(self.examples, np.dtype([(k, *x) for k, x in shapes.items()]))
        backbone = runner(self.config, self.card, self._mesh, self.config.dtype, NO_USER_CODE)
        backbone = backbone.in_training_precision()
        variables = self._setup.initialize(parallel.replicated(self._mesh))
        opened, count = functools.lru_cache(1)(self._opened), windows_at_once(backbone)
        with terminal.progress_bar("Features", self.examples, f" {self.unit}") as bar:
            for first in range(0, self.examples, count):
                for index, (photo, number) in enumerate(
                    self._windows[first : first + count], first
                ):
                    box = self._grids[photo].box(number)
                    for name, values in self._cut(
                        photo, *opened(photo), box, how.shape[:2]
                    ).items():
                        cache[name][index] = values
                part = cache[first : first + count]
                (part["tokens"],) = backbone.run(selected, variables, np.array(part["images"]))
                bar.update(len(part))
        return cache


def _corner(draws: np.ndarray, room: np.ndarray, crop: np.ndarray) -> np.ndarray:
    """Returns a crop's top and left, from two uniform numbers.

    A draw may lie beyond the edge, so that the edges are trained on about as often as the middle.
    """
    return np.clip(draws * (room + crop / 2) - 3 * crop / 4, 0, (room - crop).clip(0))


def _temporary_array(length: int, dtype: np.dtype) -> np.ndarray:
    folder, size = runtime.cache_dir(), length * dtype.itemsize
    folder.mkdir(parents=True, exist_ok=True)
    if size > 0.9 * shutil.disk_usage(folder).free:
        raise UserError(
            f"The tokens of {length:,} windows take {size / 1e9:.1f} GB, which {folder} has no "
            "room for. Make room there, or lower config.image_size."
        )
    with tempfile.TemporaryFile(dir=folder) as file:
        return np.memmap(file, dtype, "w+", shape=(length,))
