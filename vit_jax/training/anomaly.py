"""Learns good photos: a memory of their patches, and a threshold for the distance from it.

The memory and its thinning to a coreset follow PatchCore (Roth et al., 2022). Taking DINOv2's
tokens for it, and scoring a photo by its worst patches, follow AnomalyDINO (Damm et al., 2025).
"""

import contextlib
import dataclasses
import itertools
import logging
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from vit_jax.config.schema import Config
from vit_jax.data.photos.collection import groups_of
from vit_jax.data.source import Dataset, Splits, sample_of
from vit_jax.models.card import Card, ImageCard
from vit_jax.models.dense import descriptors, excess_distances, nearest_distances
from vit_jax.models.tracing import Tree
from vit_jax.predict.dense import AnomalyEvaluator, selected, windows_at_once
from vit_jax.storage.checkpoints import Checkpoint
from vit_jax.system import parallel, terminal
from vit_jax.system.errors import UserError
from vit_jax.tasks import anomaly
from vit_jax.tasks.uncertainty import count_groups
from vit_jax.training import callbacks, dense
from vit_jax.training.callbacks import Progress, Step
from vit_jax.training.feeds import Setup
from vit_jax.training.lifecycle import Fitted, Method, Session
from vit_jax.training.step import TrainState
from vit_jax.training.user_code import NO_USER_CODE

_SIDE = 504  # of the square that a photo is squeezed to
_DEPTHS = (5 / 6, 1.0)  # of the blocks that describe a patch
_MOST_PHOTOS = 2000  # that are learnt from; of more, an even sample is taken
_PCA_PHOTOS = 48
_CANDIDATES = 120_000  # patches, from which the coreset is chosen
_ROUNDS = 32  # in which it is chosen
_SLACK = 0.6  # the share of a good patch's own distance from the others that it forgives

log = logging.getLogger(__name__)


def set_up(config: Config, dataset: Dataset, splits: Splits, stored: Card | None) -> Setup:
    if count_groups(groups_of(splits.train)) < 2:
        raise UserError(
            "The good training photos all show one part, so no threshold can be found. Add photos "
            "of other parts. If the groups are wrong, set --config.find_groups=false."
        )
    imported = dense.pretrained(config)
    unit = dense.side_unit(imported.card)
    size = stored.image_size if isinstance(stored, ImageCard) else unit * round(_SIDE / unit)
    card, variables = dense.backbone_at(imported, config, dataset, size)
    head: dict[str, Any] = {"head": "memory", "earlier_blocks": dense.blocks_at(card, _DEPTHS)}
    card = dataclasses.replace(card, class_names=("anomaly",), task=config.task, **head)
    return dense.with_head(card, variables, splits, None, config.seed)


class MemoryBank(Method):
    """Fits the memory in one pass. It offers the builder what a `LinearProbe` does."""

    total_steps = 1

    def __init__(self, config: Config, setup: Setup, mesh: Mesh, dtype: str, is_new: bool) -> None:
        assert isinstance(setup.card, ImageCard)
        self._config, self._setup, self.card = config, setup, setup.card
        self._photos = sample_of(setup.splits.train, _MOST_PHOTOS)
        self.runner = dense.runner(config, self.card, mesh, dtype, NO_USER_CODE)
        self.evaluator = AnomalyEvaluator(self.runner, config.batch_eval)
        self.shapes, self.shardings = TrainState.of(self.card.shapes), parallel.replicated(mesh)

    def describe(self) -> str:
        return "a memory of good patches, on frozen features"

    def fit(self, session: Session, saved: Checkpoint | None) -> Fitted:
        progress = Progress(step=1)
        progress.start_clock(session.began)
        state = TrainState(**saved.items) if saved else TrainState.of(self._variables())
        step = Step(1, True, state, rows=[{"step": 1}])
        with contextlib.closing(callbacks.Log(session.run, 0, 0, session.listeners)) as write:
            write(step)
        with contextlib.closing(callbacks.Save(session.run, self._config, progress)) as save:
            save(step)
        flops = len(self._photos) * self.card.flops(*self.card.example())
        return Fitted(state.weights, progress, {"train_flops": flops})

    def cross_validate(self, variables: Tree) -> dict[str, Any]:
        """Returns the fields of result.json that say what the threshold rests on."""
        return {"threshold_groups": count_groups(groups_of(self._photos))}

    def _variables(self) -> Tree:
        variables = self._setup.initialize(self.shardings)
        shapes, groups = self.card.shapes["params"]["head"], groups_of(self._photos)
        projections, patches = self._descriptors(variables, shapes)
        centre = patches.mean(axis=(0, 1), dtype=np.float32)
        flat = patches.reshape(-1, len(centre))
        chosen = coreset(flat, len(shapes["patches"]), self._config.seed)
        good, owners = flat[chosen] - centre, groups[chosen // patches.shape[1]]
        slack = slack_of(good, owners)

        # Each photo is scored as a new one would be: without the patches of its own group.
        distances = jax.jit(excess_distances)
        pairs = zip(patches, groups, strict=True)
        maps = np.stack([distances(x - centre, good, slack, owners == group) for x, group in pairs])
        typical = np.median(maps[np.isfinite(maps)])
        threshold = self._threshold(np.array(list(map(anomaly.score_of, maps))), groups)
        scale = np.array([typical, max(threshold, typical + 1e-3)], np.float32)

        head = {f"projection{n}": x for n, x in enumerate(projections)}
        head |= {"centre": centre, "patches": good, "slack": slack, "scale": scale}
        params = {**variables["params"], "head": parallel.place(head, self.shardings)}
        return {**variables, "params": params}

    def _threshold(self, scores: np.ndarray, groups: np.ndarray) -> float:
        share, is_known = self._config.anomaly.false_alarms, np.isfinite(scores)
        threshold, is_enough = anomaly.threshold_for_alarms(
            scores[is_known], groups[is_known], share
        )
        count = count_groups(groups[is_known])
        log.info(f"The threshold is for {100 * share:g}% false alarms, by {count:,} groups.")
        if is_enough:
            return threshold
        log.info("With so few groups it is cautious. More good parts would let it catch more.")
        return anomaly.extrapolated_threshold(scores[is_known], groups[is_known], share)

    def _descriptors(self, variables: Tree, shapes: Tree) -> tuple[list[np.ndarray], np.ndarray]:
        """Returns each block's projection, and all descriptors: [photos, patches, width]."""
        order = np.random.RandomState(self._config.seed).permutation(len(self._photos))
        grids = self._grids(variables, order)
        sample = list(itertools.islice(grids, _PCA_PHOTOS))
        projections = [
            principal_directions(np.stack(block), shapes[f"projection{n}"].shape[1])
            for n, block in enumerate(zip(*sample, strict=True))
        ]
        describe = jax.jit(lambda each: descriptors([x[None] for x in each], projections))
        found = [np.asarray(describe(x), np.float16) for x in itertools.chain(sample, grids)]
        patches = np.concatenate([found[n] for n in np.argsort(order)])
        return projections, patches.reshape(len(order), -1, patches.shape[-1])

    def _grids(self, variables: Tree, order: np.ndarray) -> Iterator[tuple[np.ndarray, ...]]:
        """Yields the tokens of each photo: one grid for each block."""
        count = windows_at_once(self.runner)
        with terminal.progress_bar("Features", len(order), " images") as bar:
            for indices in np.split(order, range(count, len(order), count)):
                pixels = self.card.preprocessing.fit_all(self._photos.read(indices)[0])
                yield from zip(*self.runner.run(selected, variables, pixels), strict=True)
                bar.update(len(indices))


def principal_directions(tokens: np.ndarray, count: int) -> np.ndarray:
    """Returns the projection on the tokens' strongest directions, at a total variance of 1."""
    rows = tokens.reshape(-1, tokens.shape[-1]).astype(np.float32)
    rows -= rows.mean(axis=0)
    variances, directions = np.linalg.eigh(rows.T @ rows / len(rows))
    total = max(variances[-count:].sum(), 1e-6)
    return (directions[:, -count:] / np.sqrt(total)).astype(np.float32)


def slack_of(good: np.ndarray, owners: np.ndarray) -> np.ndarray:
    """Returns how much farther than usual a new patch may lie from each good one.

    That follows the good patch's own distance from those of other groups, as in a local outlier
    factor (Breunig et al., 2000). So a rare kind of good patch is less often taken for a defect.
    """
    radii = np.asarray(jax.jit(nearest_distances)(good, good, owners[:, None] == owners))
    if not np.isfinite(radii).all():  # all of them come from one group
        return np.zeros_like(radii)
    return _SLACK * (radii - np.median(radii))


def coreset(patches: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Returns the numbers of `size` patches that cover the others, the rare ones included.

    PatchCore adds the patch that is farthest from those it has, one at a time. Here each round
    draws many at once, and strongly prefers the far ones.
    """
    if len(patches) <= size:
        return np.resize(np.arange(len(patches)), size)
    random = np.random.RandomState(seed)
    numbers = random.permutation(len(patches))[:_CANDIDATES]
    candidates = jax.device_put(patches[numbers].astype(np.float32))
    distances, chosen, measure = np.full(len(numbers), 1e3), list[int](), jax.jit(nearest_distances)
    for places in np.array_split(np.arange(size), _ROUNDS):
        keys = 8 * np.log(distances + 1e-6) + random.gumbel(size=len(numbers))
        keys[chosen] = -np.inf
        new = np.argsort(-keys)[: len(places)]
        chosen += new.tolist()
        distances = np.minimum(distances, measure(candidates, candidates[new]))
    return numbers[chosen]
