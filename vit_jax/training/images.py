"""Training on images: the model's card and first weights, and what a step does with a batch."""

import contextlib
import dataclasses
import functools
import logging
import math
from collections.abc import Callable

import jax
import numpy as np
from flax import traverse_util
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray

from vit_jax.config.parsing import as_pair
from vit_jax.config.schema import Config
from vit_jax.data import augment, imagenet
from vit_jax.data.decoding import decode
from vit_jax.data.loader import Batch
from vit_jax.data.photos.collection import PhotoSource
from vit_jax.data.preprocessing import (
    Preprocessing,
    choose_preprocessing,
    sample_pixels,
    with_statistics,
)
from vit_jax.data.source import Dataset, Source, Splits, extras_of, labels_of, sample_of
from vit_jax.fast.execution import jit_for_one_call
from vit_jax.models import held
from vit_jax.models.card import Card, ImageCard
from vit_jax.models.custom import CustomConfig
from vit_jax.models.family import ImageFamily, Size
from vit_jax.models.tracing import Tree
from vit_jax.predict.evaluator import Evaluator, ImageEvaluator
from vit_jax.predict.runner import ImageRunner, Runner, with_zero_head
from vit_jax.pretrained import stem
from vit_jax.pretrained.sources import open_model
from vit_jax.system import parallel, runtime
from vit_jax.system.errors import UserError
from vit_jax.tasks.task import ImageTask, image_task, task_named
from vit_jax.training import objectives
from vit_jax.training.feeds import ImageFeed, Setup, require_scales
from vit_jax.training.objectives import Recipe
from vit_jax.training.user_code import NO_USER_CODE, UserCode

_REGULARISATION = ("dropout", "stochastic_depth")  # all that a fine-tune takes from `config.model`
_LONG = 1.45  # the aspect ratio from which a central crop loses too much of a photo
_MOST_LONG = 0.1  # the share of photos that may be long, or unusual in shape
_SHAPES = 32  # photos that are opened to learn their usual shape
_ALIKE = 1.25  # the factor within which two aspect ratios count as one
_LONGEST = 4  # the largest aspect ratio of a model's input
# The input side at which a model reads photos of at most half that side, to save time.
_SIDES_FOR_SMALL_PHOTOS = {"hf:facebook/dinov2-small": 154}
_CUTS_LONG_PHOTOS = "a central crop would cut much off the long ones"

# The card, `Setup.initialize`, and whether a pretrained model's head is new.
Start = tuple[ImageCard, Callable[[Tree], Tree], bool]

log = logging.getLogger(__name__)


def set_up(
    config: Config, dataset: Dataset, splits: Splits, stored: Card | None, may_shrink: bool = True
) -> Setup:
    """Describes the model for this data.

    Args:
      stored: the card of the run that is being resumed.
      may_shrink: whether a pretrained model may read small photos at less than its own size.
    """
    _require_aligned_extras(config, dataset, splits.train)
    start: Callable[..., Start] = from_scratch
    if config.pretrained:
        start = functools.partial(pretrained, may_shrink=may_shrink)
    name = dataset.label_format.task
    stored = stored if isinstance(stored, ImageCard) else None
    if stored:  # a run goes on reading its pictures as it began to
        dataset = dataclasses.replace(dataset, bands=stored.preprocessing.bands)
    for source in vars(splits).values():
        if dataset.bands and isinstance(source, PhotoSource):
            source.require_bands(dataset.bands)
    card, initialize, has_new_head = start(config, dataset, splits.train, name, stored)
    if not issubclass(task := task_named(name), ImageTask):
        return Setup(card, splits, initialize)
    return Setup(task.card_for(card, splits.train), splits, initialize, has_new_head)


def runner(config: Config, card: ImageCard, mesh: Mesh, dtype: str, user: UserCode) -> Runner:
    whole_batch = user.objective is not None
    return ImageRunner(card, mesh, dtype, remat=config.remat, whole_batch=whole_batch)


def feed(config: Config, setup: Setup, mesh: Mesh) -> ImageFeed:
    assert isinstance(setup.card, ImageCard)
    return ImageFeed(config, setup.card, setup.splits.train, mesh)


def recipe(
    config: Config, runner: ImageRunner, train: Source | None, user: UserCode = NO_USER_CODE
) -> Recipe:
    """Returns the augmentations and the objective. A plan has no `train` split, and needs none."""
    augmentations = augment.transforms(config.augment, runner.card.preprocessing) + _own_steps(user)
    if not runner.card.class_names:
        return Recipe(augmentations, objectives.from_user(runner, user.required_objective()))
    task = image_task(runner.card)
    weights = None if train is None else class_weights(config, task, train)

    def weigh_and_smooth(key: PRNGKeyArray, batch: Batch) -> Batch:
        if weights is not None:
            batch = batch | {"weights": batch["weights"] * (batch["targets"] @ weights)}
        return batch | {"targets": task.smoothed(batch["targets"], config.label_smoothing)}

    transforms = [_adding_targets(task), *augmentations, weigh_and_smooth]
    if user.objective:
        return Recipe(transforms, objectives.from_user(runner, user.objective))
    return Recipe(transforms, objectives.supervised(runner, task, user.loss_for(runner, config)))


def evaluator(config: Config, runner: ImageRunner, user: UserCode) -> Evaluator:
    found: Evaluator
    steps = _own_steps(user)
    if runner.card.class_names:  # then the user's transform is an augmentation, for training alone
        found, steps = (
            ImageEvaluator(runner, config.batch_eval),
            [_adding_targets(image_task(runner.card))],
        )
    else:
        scores = objectives.BatchScores(runner, config.batch, user.required_objective(), steps)
        found = objectives.ObjectiveEvaluator(runner, config.batch, scores)
    if user.metric:
        function = objectives.as_objective(user.metric)
        own = objectives.BatchScores(runner, config.batch_eval, function, steps)
        found.choose_by(lambda variables, source: own(variables, source)["loss"])
    return found


def _own_steps(user: UserCode) -> list[augment.Transform]:
    return [objectives.own_transform(user.transform)] if user.transform else []


def _adding_targets(task: ImageTask) -> augment.Transform:
    def add(key: PRNGKeyArray, batch: Batch) -> Batch:
        return batch if "targets" in batch else batch | {"targets": task.targets(batch["labels"])}

    return add


def class_weights(config: Config, task: ImageTask, train: Source) -> np.ndarray | None:
    return None if config.class_weights == "none" else task.balancing_weights(labels_of(train))


def from_scratch(
    config: Config, dataset: Dataset, train: Source, task: str, stored: ImageCard | None
) -> Start:
    assert isinstance(config.model, ImageFamily)
    loaded = _loaded_preprocessing(config, dataset)
    preprocessing = loaded or choose_preprocessing(dataset, config.image_size)
    preprocessing = _with_resize(preprocessing, config, dataset, train, stored)
    preprocessing = _with_bands(preprocessing, config, dataset, train, stored)
    _require_sensible_sizes(config, preprocessing)
    pixels = sample_pixels(train, preprocessing)
    if stored:
        preprocessing = stored.preprocessing
    elif not loaded and not dataset.bands:
        preprocessing = with_statistics(preprocessing, pixels)
    card = ImageCard(config.model, dataset.class_names, preprocessing, task)
    if stored:
        card = dataclasses.replace(card, module_fingerprint=stored.module_fingerprint)
    elif isinstance(config.model, CustomConfig):
        require_scales(card, config.augment.scales)
        card = card.with_fingerprint()
    return card, functools.partial(_initial_variables, card, pixels, config.seed), False


def pretrained(
    config: Config,
    dataset: Dataset,
    train: Source,
    task: str,
    stored: ImageCard | None,
    may_shrink: bool = True,
) -> Start:
    imported = open_model(config.pretrained or "")
    outputs = dataset.class_names, task
    named = imagenet.as_named_by(dataset.class_names, imported.card.class_names)
    before = imported.card.class_names, imported.card.task
    is_new = dataset.label_format.are_numbers or (named, task) != before
    size = config.image_size or (
        stored.image_size if stored else _size(config, imported.card, dataset, train, may_shrink)
    )
    card, variables = imported.fitted(size, outputs if is_new else None)
    shared = [n for n in _REGULARISATION if hasattr(card.model, n) and hasattr(config.model, n)]
    model = dataclasses.replace(card.model, **{n: getattr(config.model, n) for n in shared})  # type: ignore[type-var]
    levels = dataset.intensity_range or card.preprocessing.intensity_range
    preprocessing = dataclasses.replace(card.preprocessing, intensity_range=levels)
    preprocessing = _with_resize(preprocessing, config, dataset, train, stored)
    preprocessing = _with_bands(preprocessing, config, dataset, train, stored)
    _require_sensible_sizes(config, preprocessing)
    card = dataclasses.replace(card, model=model, class_names=dataset.class_names)
    card, variables = stem.for_bands(card, variables, preprocessing, imported.origin)
    chosen = (stored.model, stored.earlier_blocks) if stored else (model, card.earlier_blocks)
    if chosen != (model, card.earlier_blocks) and chosen[0] in model.poolings().values():
        card = dataclasses.replace(card, model=chosen[0], earlier_blocks=chosen[1])  # by its probe
        variables = with_zero_head(card, variables)
    return card, functools.partial(parallel.place, variables), is_new


def _size(
    config: Config, card: ImageCard, dataset: Dataset, train: Source, may_shrink: bool
) -> Size:
    """Returns the size at which a pretrained model reads these photos, if the config gives none."""
    size, reduced = card.image_size, _SIDES_FOR_SMALL_PHOTOS.get(config.pretrained or "")
    if may_shrink and reduced and _longest_side(dataset, train) <= reduced / 2:
        log.info(
            f"The photos are small, so the model reads them at {reduced} pixels a side. "
            f"--config.image_size={size[0]} takes twice as long, and may be more accurate."
        )
        size = reduced, reduced
    if config.resize != "auto" or not card.preprocessing.shortest_side:
        return size
    long = _size_of_long_photos(math.prod(size), card.model.size_unit(card.image_size), train)
    if long and not config.central_crop:
        _explain_squeezing(long, _CUTS_LONG_PHOTOS)
    return long or size


def _longest_side(dataset: Dataset, train: Source) -> float:
    """Returns the longest side of any training photo, or infinity if that is not known."""
    if isinstance(train, PhotoSource):
        return train.sizes().max()
    return max(dataset.image_shape[:2]) if dataset.image_shape else math.inf


def _loaded_preprocessing(config: Config, dataset: Dataset) -> Preprocessing | None:
    """Returns the preprocessing of a model from `vit_jax.load` that the user's module builds on.

    That is the case if the module is such a model, or passes its images straight to one.
    """
    if not isinstance(config.model, CustomConfig) or config.model.module is None:
        return None
    trained = held.trained_state(config.model.module)
    size = as_pair(config.image_size or 224)
    channels = (dataset.bands.count,) if dataset.bands else (3, 1)
    for shape in () if trained else (dataset.image_shape, *((*size, n) for n in channels)):
        with contextlib.suppress(Exception):  # the card explains a module that fits no shape
            found = held.find(config.model.module, shape or ())
            origins = (part.origin for part in found if part.takes_the_images)
            trained = next((x for x in origins if isinstance(x, held.Trained)), None)
            break
    if trained is None or trained.preprocessing is None:
        return None
    levels = dataset.intensity_range or trained.preprocessing.intensity_range
    preprocessing = dataclasses.replace(trained.preprocessing, intensity_range=levels)
    return preprocessing.resized(config.image_size) if config.image_size else preprocessing


def _with_bands(
    preprocessing: Preprocessing,
    config: Config,
    dataset: Dataset,
    train: Source,
    stored: ImageCard | None,
) -> Preprocessing:
    """Returns the preprocessing for the dataset's bands. A model made for them keeps its own."""
    if dataset.bands is None:
        if preprocessing.bands:
            raise UserError(
                f"The model was trained on {preprocessing.bands}, and this data holds photos. "
                "Give it data with those bands, or start from a model of photos."
            )
        return preprocessing
    if stored:
        return stored.preprocessing
    log.info(
        f"The model gets {dataset.bands}, each normalised by its own mean and deviation."
        + " RandAugment keeps only its warps." * bool(config.augment.randaugment)
        + " config.intensity_range is for photos, and is not used." * bool(config.intensity_range)
    )
    if preprocessing.bands == dataset.bands:
        return dataclasses.replace(preprocessing, intensity_range=None)
    return preprocessing.measuring(dataset.bands, train)


def _with_resize(
    preprocessing: Preprocessing,
    config: Config,
    dataset: Dataset,
    train: Source,
    stored: ImageCard | None,
) -> Preprocessing:
    if config.central_crop:
        side = round(max(preprocessing.height, preprocessing.width) / config.central_crop)
        return dataclasses.replace(preprocessing, shortest_side=side, whole=None)
    resize: str | None = config.resize
    if resize == "auto" and stored:
        resize = stored.preprocessing.whole
    elif resize == "auto" and preprocessing.shortest_side and (why := _why_whole(dataset, train)):
        _explain_squeezing((preprocessing.height, preprocessing.width), why)
        resize = "squeeze"
    return preprocessing.with_resize(resize) if resize and resize != "auto" else preprocessing


def _explain_squeezing(size: int | Size, why: str) -> None:
    height, width = as_pair(size)
    log.info(
        f"Photos are squeezed whole to {height}x{width}, because {why}. "
        "--config.resize changes that."
    )


def _size_of_long_photos(area: int, unit: int, train: Source) -> Size | None:
    """Returns an input size that suits long photos of one shape, or None for any other photos.

    The size has the photos' usual aspect ratio, about this area, and sides that `unit` divides.
    """
    if not isinstance(train, PhotoSource) or np.median(train.elongations()) < _LONG:
        return None
    sample = sample_of(train, _SHAPES)
    sizes = np.array([decode(x, 1, 64).size for x in sample.read(np.arange(len(sample)))[0]])
    ratios = sizes[:, 0] / sizes[:, 1]  # of upright pictures
    usual = float(np.median(ratios))
    if np.mean(np.abs(np.log(ratios / usual)) > math.log(_ALIKE)) > _MOST_LONG:
        return None
    ratio = min(max(usual, 1 / usual), _LONGEST)
    short = math.ceil(math.sqrt(area / ratio) / unit)
    sides = unit * short, unit * round(short * ratio)
    return sides if usual > 1 else sides[::-1]


def _why_whole(dataset: Dataset, train: Source) -> str:
    height, width, _ = dataset.image_shape or (1, 1, 0)
    elongations = np.array([max(height, width) / min(height, width)])
    if isinstance(train, PhotoSource):
        elongations = train.elongations()
    if np.mean(elongations >= _LONG) > _MOST_LONG:
        return _CUTS_LONG_PHOTOS
    return "any part of one may count in this task" if dataset.label_format.are_rows else ""


def _initial_variables(card: ImageCard, pixels: np.ndarray, seed: int, shardings: Tree) -> Tree:
    preprocessing = card.preprocessing
    images = (pixels / preprocessing.unit - preprocessing.mean) / preprocessing.std
    given = card.model.initial_variables(card.network, images, seed)
    shapes = traverse_util.flatten_dict(card.shapes)
    for path, x in given.items():
        if path not in shapes or x.shape == shapes[path].shape:
            continue
        reads_bands = preprocessing.bands and shapes[path].shape[2:3] == preprocessing.shape[2:]
        if reads_bands and stem.can_adapt(x.shape, shapes[path].shape):
            given[path] = stem.adapted(x, preprocessing.shape[-1])
        else:
            raise UserError(
                f"model comes with weights for {'/'.join(path)} of shape {list(x.shape)}, but "
                f"here it needs {list(shapes[path].shape)}. Keep the size that it was made for."
            )

    def initialize(seed: int, given: Tree) -> Tree:
        flat = traverse_util.flatten_dict(card.initialize(jax.random.key(seed)))
        return traverse_util.unflatten_dict({path: given.get(path, x) for path, x in flat.items()})

    return jit_for_one_call(initialize, card.parameters, out_shardings=shardings)(seed, given)


def _require_sensible_sizes(config: Config, preprocessing: Preprocessing) -> None:
    side = max(preprocessing.height, preprocessing.width, 32)
    if config.augment.crop > side:
        raise UserError(f"config.augment.crop must be at most the images' side, {side}.")
    runtime.require_memory(
        4 * config.batch * math.prod(preprocessing.shape) // jax.process_count(),
        f"A batch of {config.batch:,} images of {preprocessing.height}x{preprocessing.width}",
        "Lower config.image_size or config.batch.",
    )


def _require_aligned_extras(config: Config, dataset: Dataset, train: Source) -> None:
    """Refuses an extra entry such as a mask, if its image is resized or cropped without it."""
    size = dataset.image_shape and dataset.image_shape[:2]
    is_resized = config.image_size and as_pair(config.image_size) != size
    for name, values in extras_of(train, np.zeros(1, int)).items():
        if values.shape[1:3] == size and (
            is_resized or config.pretrained or config.augment.resized_crop < 1
        ):
            raise UserError(
                f"The data's {name} has the images' height and width, but only the images would be "
                "resized. Leave out config.image_size, pretrained and augment.resized_crop."
            )
