"""Finds the augmentations that are not label-preserving on a dataset.

Mirroring an arrow that points left gives one that points right, with the label "left". A model that
trains on such pictures cannot learn the two classes. So before training, a model answers a sample
of the training photos with and without each augmentation. The augmentation changes a label if the
model knows that label on the plain photos, and does worse than a constant guess on the others.

Turning must pass a stricter test, because it shows the model views that new photos may never have:
the model must answer turned photos nearly as well as plain ones.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from vit_jax.config.schema import AugmentConfig
from vit_jax.data.labels import LabelFormat
from vit_jax.data.preprocessing import Preprocessing, RandomCrop
from vit_jax.data.source import Source, labels_of, sample_of

# The fields of `config.augment` that are checked, with the values that turn them off.
OFF = {"flip": "none", "turn": False, "resized_crop": 1.0}
TITLES = {"flip": "Mirroring", "turn": "Turning", "resized_crop": "Cropping"}

_MOST_LABELS_READ = 4096
SAMPLE = 256  # photos in all, unless that leaves a class with fewer than `_LEAST_OF_A_CLASS`
_LEAST_OF_A_CLASS = 5
_MOST_CLASSES = 200
_LEAST_HARM = 4.0  # in wrong answers; fewer could be chance
_MOST_FOR_TURNING = 0.12  # the error that turning may add, as a share of a constant guess's
_GRID = 16  # the side to which the search for neighbours reduces a picture
_NEIGHBOURS = 3


class Predictor(NamedTuple):
    """A trained model, such as a teacher or a linear probe."""

    preprocessing: Preprocessing
    predict: Callable[[np.ndarray], np.ndarray]  # from fitted pixels to a row of outputs for each


def harmful_augmentations(
    augment: AugmentConfig,
    train: Source,
    label_format: LabelFormat,
    names: tuple[str, ...],
    preprocessing: Preprocessing,
    model: Predictor | None = None,
) -> dict[str, list[str]]:
    """Returns each field of `augment` that changes labels, with the names of those labels.

    Mirroring and turning are also judged by each photo's nearest neighbours in pixels. That needs
    no model, and sees what a model that was pretrained with mirroring has learnt to ignore.
    """
    moves = {field: move for field, move in _MOVES.items() if getattr(augment, field) != OFF[field]}
    is_cropped = augment.resized_crop < 1
    if not moves and not (is_cropped and model):
        return {}
    train = sample_of(train, _MOST_LABELS_READ)
    pictures, labels = train.read(_sample(label_format.strata(labels_of(train))))
    targets = labels if label_format.are_rows else labels[:, None] == np.arange(len(names))
    changed = {field: np.zeros(len(names), bool) for field in OFF}
    pixels = preprocessing.fit_all(pictures)
    for field, move in moves.items():
        changed[field] |= _changed_outputs(targets, *_votes_of_neighbours(pixels, move, targets))
    if model:
        pixels = model.preprocessing.fit_all(pictures)
        plain = model.predict(pixels)
        answers = {field: model.predict(move(pixels)) for field, move in moves.items()}
        if is_cropped:
            draws = np.random.RandomState(0).random_sample((len(pixels), 4))
            crops = [RandomCrop(augment.resized_crop, row) for row in draws]
            answers["resized_crop"] = model.predict(model.preprocessing.fit_all(pictures, crops))
        for field, augmented in answers.items():
            changed[field] |= _changed_outputs(targets, plain, augmented)
        if "turn" in answers:
            changed["turn"] |= _outputs_with_a_top(targets, plain, answers["turn"])
    return {
        field: [names[n] for n in np.flatnonzero(outputs)]
        for field, outputs in changed.items()
        if outputs.any()
    }


def turned_off(fields: Iterable[str]) -> dict[str, object]:
    """Returns the values, by their dotted paths in a config, that turn these augmentations off."""
    return {f"augment.{field}": OFF[field] for field in fields}


def _sample(classes: np.ndarray) -> np.ndarray:
    """Returns the numbers of about equally many examples of each class, drawn from all over it."""
    present = np.unique(classes)[:_MOST_CLASSES]
    count, chosen = max(_LEAST_OF_A_CLASS, SAMPLE // len(present)), []
    for members in (np.flatnonzero(classes == each) for each in present):
        chosen.append(members[np.linspace(0, len(members) - 1, count).astype(int)])
    return np.unique(np.concatenate(chosen))


def _mirrored(pixels: np.ndarray) -> np.ndarray:
    return pixels[:, :, ::-1]


def _turned(pixels: np.ndarray) -> np.ndarray:
    """Turns square pictures by one, two and three quarters in turn, and others by half."""
    is_square = pixels.shape[1] == pixels.shape[2]
    return np.stack([np.rot90(x, 1 + n % 3 if is_square else 2) for n, x in enumerate(pixels)])


_MOVES = {"flip": _mirrored, "turn": _turned}


def _errors(targets: np.ndarray, plain: np.ndarray, augmented: np.ndarray) -> list[np.ndarray]:
    """Returns each output's squared error: of a constant guess, and of the two sets of answers."""
    targets = targets.astype(float)
    span = np.ptp(targets, axis=0).clip(1e-12)
    guesses = targets.mean(axis=0), plain, augmented
    return [np.square((x - targets) / span).sum(axis=0) for x in guesses]


def _changed_outputs(targets: np.ndarray, plain: np.ndarray, augmented: np.ndarray) -> np.ndarray:
    """Returns a mask of the outputs that are predicted well only without the augmentation."""
    constant, before, after = _errors(targets, plain, augmented)
    return (before < constant / 2) & (after > constant) & (after - before >= _LEAST_HARM)


def _outputs_with_a_top(targets: np.ndarray, plain: np.ndarray, turned: np.ndarray) -> np.ndarray:
    """Returns a mask of the outputs that turning harms, if its harm to all together is clear."""
    constant, before, after = _errors(targets, plain, turned)
    harm, allowed = after - before, _MOST_FOR_TURNING * constant
    return (harm > allowed) & (harm.sum() > max(allowed.sum(), _LEAST_HARM))


def _votes_of_neighbours(
    pixels: np.ndarray, move: Callable[[np.ndarray], np.ndarray], targets: np.ndarray
) -> list[np.ndarray]:
    """Returns the mean target of each picture's nearest others, and of the moved picture's.

    A moved picture that resembles none of the others keeps the votes of its original. If all shoes
    in a catalogue point left, one that points right is merely new, and is still a shoe.
    """
    known, moved = _coarse(pixels), _coarse(move(pixels))
    votes, nearness = [], []
    for queries in (known, moved):
        distances = 1 - queries @ known.T
        np.fill_diagonal(distances, np.inf)
        nearest = np.argsort(distances, axis=1)[:, : min(_NEIGHBOURS, len(known) - 1)]
        votes.append(targets[nearest].mean(axis=1))
        nearness.append(distances.min(axis=1))
    is_familiar = nearness[1] <= 1.5 * np.maximum(nearness[0], np.median(nearness[0]))
    return [votes[0], np.where(is_familiar[:, None], votes[1], votes[0])]


def _coarse(pixels: np.ndarray) -> np.ndarray:
    """Returns each picture as a vector of length 1, whatever its brightness and contrast."""
    small = pixels.astype(np.float32)
    for axis in (1, 2):
        parts = np.array_split(small, min(_GRID, small.shape[axis]), axis)
        small = np.stack([part.mean(axis) for part in parts], axis)
    rows = small.reshape(len(small), -1)
    rows -= rows.mean(axis=1, keepdims=True)
    return rows / np.linalg.norm(rows, axis=1, keepdims=True).clip(1e-6)
