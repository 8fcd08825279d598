"""Chooses a linear head by grouped cross-validation: its kind, its penalty and its features.

If similar photos, such as a burst, were on both sides of a fold, the head that memorises best would
win. So the folds keep each group together, and with the most similar group of its class.
"""

import dataclasses
import functools
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np

from vit_jax.data.photos.duplicates import components
from vit_jax.models.card import ImageCard
from vit_jax.predict.calibration import UNCHANGED, Head, Rescaling, rescaling_for
from vit_jax.predict.out_of_distribution import directions
from vit_jax.system import runtime, terminal
from vit_jax.tasks.task import ImageTask
from vit_jax.training.linear_heads import KINDS, Examples, Kind

FOLDS = 3
_ENOUGH_HELD_OUT = 5000  # examples; no more folds are tried after so many
_MOST_LOGITS = 2**22  # that are held out, for each candidate
_MOST_THREADS = 3  # each holds a few copies of the features
_WORTH_MORE_FEATURES = 0.98  # a wider pooling is slower, so it must cut the loss by this factor
_COMPONENTS = 256  # of the earlier blocks' features
_ROWS_FOR_COMPONENTS = 1500
_EARLIER_WEIGHT = 2.0  # their total deviation, over that of the last block's features
_LEAST_DEVIATION = 0.1  # of the mean one; a feature that hardly varies is mostly rounding
_LEAST_FOR_BURSTS = 10  # examples in a class
_AT_ONCE = 4096  # examples that are compared with each other


class Candidate(NamedTuple):
    pooling: str
    kind: Kind
    penalty: float
    loss: float = np.nan  # on held-out examples, once calibrated
    rescaling: Rescaling = UNCHANGED  # the calibration that was fitted to those examples


class Pooling(NamedTuple):
    """Which of the features a head reads."""

    width: int  # it takes this many of the first features
    earlier: int = 0  # the last so many of those come from earlier blocks


def poolings_of(cards: Mapping[str, ImageCard]) -> dict[str, Pooling]:
    """Describes some of the cards that `ImageCard.poolings` returns."""

    def described(card: ImageCard) -> Pooling:
        alone = dataclasses.replace(card, earlier_blocks=()) if card.earlier_blocks else card
        return Pooling(card.feature_width, card.feature_width - alone.feature_width)

    return {name: described(card) for name, card in cards.items()}


@dataclasses.dataclass(frozen=True)
class Selection:
    task: ImageTask
    features: np.ndarray
    labels: np.ndarray
    poolings: Mapping[str, Pooling]  # by name, the narrowest first
    class_weights: np.ndarray | None = None

    def candidates(self, folds: np.ndarray) -> list[Candidate]:
        """Returns every candidate head with its held-out loss.

        If no examples can be held out, it returns a single candidate with a middling penalty.
        """
        kinds, held = self._kinds, self._held_out(folds)
        if not held:
            middling = kinds[0].penalties[len(kinds[0].penalties) // 2]
            return [Candidate(next(iter(self.poolings)), kinds[0], middling)]
        trials = [(pooling, kind) for pooling in self.poolings for kind in kinds]
        self._inputs  # noqa: B018 (computed once, before the threads start)
        pool, found = ThreadPoolExecutor(min(runtime.cores(), _MOST_THREADS)), []
        try:
            with terminal.progress_bar("Choosing a head", len(trials), " kinds") as bar:
                for tried in pool.map(lambda x: [*self._tried(x[0], x[1], folds, held)], trials):
                    found += tried
                    bar.update()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
        return found

    def best(self, candidates: list[Candidate]) -> Candidate:
        def cost(candidate: Candidate) -> float:
            return candidate.loss / _WORTH_MORE_FEATURES ** [*self.poolings].index(
                candidate.pooling
            )

        return min(candidates, key=cost)

    def fit(self, candidate: Candidate, rows: np.ndarray | slice = slice(None)) -> Head:
        """Returns the candidate's calibrated head, fitted to the given rows or else to all."""
        penalties = [p for p in candidate.kind.penalties if p >= candidate.penalty]
        train = self._examples(candidate.pooling)[rows]
        *_, head = candidate.kind.fit(train, len(self.task.names), penalties)
        return candidate.rescaling.of(self._unreduced(head, candidate.pooling))

    def heads(self, pooling: str) -> Iterator[Head]:
        """Yields a head of every kind and penalty, fitted to all examples and not calibrated."""
        for kind in self._kinds:
            for head in kind.fit(self._examples(pooling), len(self.task.names), kind.penalties):
                yield self._unreduced(head, pooling)

    def cross_validate(self, candidate: Candidate, folds: np.ndarray) -> tuple[np.ndarray, ...]:
        """Returns the rows that were held out, and their logits from heads that never saw them."""
        held = self._held_out(folds)

        def logits(fold: int) -> np.ndarray:
            return self.fit(candidate, folds != fold).logits(self.features[held[fold]])

        with ThreadPoolExecutor(min(runtime.cores(), _MOST_THREADS)) as pool:
            parts = list(pool.map(logits, held))
        return (np.concatenate([*held.values()]), np.concatenate(parts)) if held else ()

    @property
    def _kinds(self) -> list[Kind]:
        size = len(self.labels) * len(self.task.names)
        return [KINDS[name] for name in self.task.probe_heads if size <= KINDS[name].most_logits]

    @functools.cached_property
    def _inputs(self) -> dict[str, tuple[np.ndarray, np.ndarray | None]]:
        """Each pooling's features for fitting, and the matrix that has reduced the earlier ones."""
        found: dict[str, tuple[np.ndarray, np.ndarray | None]] = {}
        for name, (width, count) in self.poolings.items():
            last, earlier = np.split(self.features[:, :width], [width - count], axis=1)
            found[name] = last, None
            if count:
                basis = earlier_components(earlier, last)
                found[name] = np.hstack([last, earlier @ basis]), basis
        return found

    def _unreduced(self, head: Head, pooling: str) -> Head:
        """Returns the head that computes the same from the model's own features."""
        if (basis := self._inputs[pooling][1]) is None:
            return head
        last, earlier = np.split(head.kernel, [len(head.kernel) - basis.shape[1]])
        return Head(np.vstack([last, basis @ earlier]), head.bias)

    def _examples(self, pooling: str) -> Examples:
        features, weights = self._inputs[pooling][0], self.class_weights
        weights = np.ones(len(self.labels)) if weights is None else weights[self.labels]
        return Examples(features, self.task.probe_targets(self.labels), weights)

    def _held_out(self, folds: np.ndarray) -> dict[int, np.ndarray]:
        """Returns the rows that each fold is scored on.

        Examples of a class that occurs in no other fold are left out, as no head can learn it.
        """
        held, room = dict[int, np.ndarray](), max(1, _MOST_LOGITS // len(self.task.names))
        for fold in np.unique(folds).tolist() if folds.min() < folds.max() else ():
            rows = np.flatnonzero(folds == fold)
            if self.labels.ndim == 1:
                rows = rows[np.isin(self.labels[rows], self.labels[folds != fold])]
            taken = sum(map(len, held.values()))
            if len(rows) and taken < min(room, _ENOUGH_HELD_OUT):
                held[fold] = rows[:: -(-len(rows) // (room - taken))]
        return held

    def _tried(
        self, pooling: str, kind: Kind, folds: np.ndarray, held: Mapping[int, np.ndarray]
    ) -> Iterator[Candidate]:
        examples, outputs = self._examples(pooling), len(self.task.names)
        by_fold = [
            [
                head.logits(examples.features[rows])
                for head in kind.fit(examples[folds != fold], outputs, kind.penalties)
            ]
            for fold, rows in held.items()
        ]
        rows = np.concatenate([*held.values()])
        for penalty, *parts in zip(kind.penalties, *by_fold, strict=True):
            logits, labels = np.concatenate(parts), self.labels[rows]
            rescaling = rescaling_for(self.task, logits, labels)
            losses = self.task.predictions(rescaling(logits), labels).losses
            loss = float(np.average(losses, weights=examples.weights[rows]))
            yield Candidate(pooling, kind, penalty, loss, rescaling)


def earlier_components(earlier: np.ndarray, last: np.ndarray) -> np.ndarray:
    """Returns the matrix that takes the earlier blocks' features to their principal components.

    Those features are many, and most vary little. So they are standardised first, and the
    components are scaled against the last block's features, with which they share one penalty.
    """
    sample = earlier[:: -(-len(earlier) // _ROWS_FOR_COMPONENTS)].astype(np.float32)
    deviations = sample.std(axis=0)
    deviations = deviations.clip(max(_LEAST_DEVIATION * float(deviations.mean()), 1e-12))
    standard = (sample - sample.mean(axis=0)) / deviations
    variances, examples = np.linalg.eigh(standard @ standard.T)  # fewer rows than features
    is_real = variances[-_COMPONENTS:] > 1e-5 * max(variances[-1], 1e-12)
    variances, examples = variances[-_COMPONENTS:][is_real], examples[:, -_COMPONENTS:][:, is_real]
    components = standard.T @ examples / np.sqrt(variances)
    scale = np.sqrt(last.var(axis=0).sum() * len(sample) / max(variances.sum(), 1e-12))
    return (_EARLIER_WEIGHT * scale * components / deviations[:, None]).astype(np.float32)


def assign_folds(groups: np.ndarray, strata: np.ndarray, count: int) -> np.ndarray:
    """Returns each example's fold, for stratified and grouped cross-validation.

    The groups of each stratum are dealt out to the folds in turn, the largest first.
    """
    _, first, numbers, sizes = np.unique(
        groups, return_index=True, return_inverse=True, return_counts=True
    )
    folds = np.empty(len(first), int)
    folds[np.lexsort((-sizes, strata[first]))] = np.arange(len(first)) % count
    return folds[numbers]


def with_bursts(groups: np.ndarray, strata: np.ndarray, features: np.ndarray) -> np.ndarray:
    """Returns larger groups, in which each is merged with its nearest neighbour in its stratum.

    That is the first step of FINCH clustering (Sarfraz et al., 2019).

    A stratum that would become a single group, which could not be held out, stays as it is.
    """
    _, first, groups = np.unique(groups, return_index=True, return_inverse=True)
    sums = np.zeros((len(first), features.shape[1]), np.float32)
    np.add.at(sums, groups, directions(features))
    nearest, order = np.arange(len(first)), np.argsort(strata[first], kind="stable")
    for stratum in np.split(order, np.flatnonzero(np.diff(strata[first][order])) + 1):
        for members in np.array_split(stratum, -(-len(stratum) // _AT_ONCE)):
            if len(members) >= _LEAST_FOR_BURSTS:
                centres = directions(sums[members])
                closest = (centres @ centres.T - 3 * np.eye(len(members), dtype="f")).argmax(axis=1)
                if components(len(members), np.arange(len(members)), closest).any():
                    nearest[members] = members[closest]
    return components(len(first), np.arange(len(first)), nearest)[groups]
