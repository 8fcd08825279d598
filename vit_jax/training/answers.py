"""Boils a test set's predictions down to what reports show."""

import numpy as np
from scipy.special import softmax

from vit_jax.data.preprocessing import Preprocessing
from vit_jax.data.source import Source
from vit_jax.storage.arrays import Answers
from vit_jax.training.scores import Predictions

_MISTAKES = 12
_THUMBNAIL = 96


def answers_of(predictions: Predictions, source: Source, preprocessing: Preprocessing) -> Answers:
    labels, guesses = predictions.labels, predictions.logits.argmax(axis=1)
    confidence = softmax(predictions.logits, axis=1).max(axis=1)
    surest = np.argsort(-confidence, kind="stable")
    mistakes = surest[(guesses != labels)[surest]][:_MISTAKES]
    if max(preprocessing.height, preprocessing.width) > _THUMBNAIL:
        preprocessing = preprocessing.resized(_THUMBNAIL)
    pictures = np.zeros((0, *preprocessing.shape), np.uint8)
    if len(mistakes):
        pictures = preprocessing.fit_all(source.read(mistakes)[0])
    return Answers(labels, guesses.astype(np.int32), confidence, mistakes, pictures)
