"""Fits the head before and after a fine-tune whose steps train the backbone alone.

Starting from a probe's head follows LP-FT (Kumar et al., 2022). A head that is fitted to the final
features is more accurate than one that a short fine-tune has trained along with them.
"""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np
import threadpoolctl

from vit_jax.data.source import Source, labels_of
from vit_jax.models.card import ImageCard
from vit_jax.models.tracing import Tree
from vit_jax.predict.calibration import Head, rescaling_for
from vit_jax.predict.runner import FrozenBackbone
from vit_jax.storage.checkpoints import NotFinite
from vit_jax.tasks.task import image_task
from vit_jax.training.selection import Candidate, Selection, poolings_of

_SOFT_MARGIN = 4.0  # the median lead of the best class's logit over the second best


@dataclasses.dataclass(frozen=True)
class Refitter:
    runner: FrozenBackbone
    train: Source
    val: Source
    class_weights: np.ndarray | None
    chosen: Callable[[], Candidate]  # returns the kind of head that the probe chose

    def softened(self, variables: Tree) -> Tree:
        """Returns the variables with a head that the backbone can learn from.

        The probe's own head is sure of every training photo, so it would pass on no gradient. This
        one reads the last block alone, and a higher softmax temperature makes it less sure.
        """
        card, chosen, variables = self.runner.card, self.chosen(), jax.device_get(variables)
        selection = self._selection(variables, dataclasses.replace(card, earlier_blocks=()))
        with threadpoolctl.threadpool_limits(1):  # on a busy machine, BLAS threads only spin
            kernel, bias = head = selection.fit(chosen)
        scale = 1.0
        if card.label_format.is_one_class:
            best_two = np.sort(head.logits(selection.features), axis=1)[:, -2:]
            scale = _SOFT_MARGIN / max(float(np.median(np.diff(best_two))), 1e-6)
        kernel = np.pad(kernel, ((0, card.feature_width - len(kernel)), (0, 0)))
        return Head(scale * kernel, scale * bias).put_in(variables)

    def refitted(self, variables: Tree, to_match: float | None) -> Tree:
        """Returns the variables with a head that is fitted to their own features.

        The backbone has learnt the training photos, so cross-validation on those can no longer
        compare heads. The one with the lowest validation loss is taken.

        Args:
          to_match: a validation score. Heads that fall short of it come last.
        """
        chosen, variables = self.chosen(), jax.device_get(variables)
        task = image_task(self.runner.card)
        selection = self._selection(variables, self.runner.card)
        if not len(self.val):
            return selection.fit(chosen).put_in(variables)
        features, labels = self.runner.features(variables, self.val), labels_of(self.val)

        def rank(head: Head) -> tuple[bool, float]:
            logits, metric = head.logits(features), task.validation_metric
            scores = task.predictions(rescaling_for(task, logits, labels)(logits), labels).scores()
            falls_short = to_match is not None and metric.is_better(to_match, scores[metric.name])
            return falls_short, scores["loss"]

        with threadpoolctl.threadpool_limits(1):
            return min(selection.heads(chosen.pooling), key=rank).put_in(variables)

    def _selection(self, variables: Tree, card: ImageCard) -> Selection:
        """Returns the training features of these variables, for a head like the card's."""
        features = self.runner.for_training().features(variables, self.train)
        if not np.isfinite(features).all():
            raise NotFinite
        poolings, labels = poolings_of({self.chosen().pooling: card}), labels_of(self.train)
        return Selection(
            image_task(self.runner.card), features, labels, poolings, self.class_weights
        )
