"""A translation model in use, on one device: translating, scoring, and showing its attention."""

import functools
import itertools
import logging
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
import optax

from vit_jax.data.text.buckets import pair_sizes
from vit_jax.data.text.vocabulary import END, PAD, padded
from vit_jax.models.kernels import attention_weights
from vit_jax.storage.card import TextCard
from vit_jax.storage.run import Run
from vit_jax.system import runtime
from vit_jax.system.errors import UserError
from vit_jax.text.search import beam_search
from vit_jax.training.state import Tree

BEAM = 4
_ROWS = 16  # sentences at a time

log = logging.getLogger(__name__)


class Interpreter:
    def __init__(self, card: TextCard) -> None:
        self.card, self._network = card, card.network()
        self._search = jax.jit(functools.partial(beam_search, self._network), static_argnums=(2, 3))
        self._totals = jax.jit(self._teacher_forced)

    @classmethod
    def open(cls, model: str) -> tuple["Interpreter", Tree]:
        runtime.configure()
        if not (run := Run.of_model(model)).holds_text():
            raise UserError(
                f"{model} is not a translation run. Train one with "
                "--config=configs/transformer_translate.py, or use predict for images."
            )
        card, variables = run.weights()
        assert isinstance(card, TextCard)
        return cls(card), jax.device_put(variables)

    def translate(self, variables: Tree, lines: Sequence[str], beam: int = BEAM) -> list[str]:
        """One line for each. An empty one stays empty."""
        found = self._decoded(variables, self._encode(lines), beam)
        return [self.card.vocabulary.decode(tokens) for tokens in found]

    def likelihood(self, variables: Tree, sources: list[str], targets: list[str]) -> dict[str, Any]:
        """The loss and the accuracy of each next subword, given the right ones before it."""
        sides, totals = (self._encode(sources), self._encode(targets)), np.zeros(3)
        variables = jax.device_put(variables)
        for rows, length in _groups(pair_sizes(*sides).tolist()):
            batch = (padded([side[n] for n in rows], length, _ROWS) for side in sides)
            totals += self._totals(variables, *batch)
        loss, right, tokens = totals.tolist()
        return {"accuracy": right / tokens, "loss": loss / tokens, "examples": len(sources)}

    def scores(self, variables: Tree, sources: list[str], targets: list[str]) -> dict[str, Any]:
        import sacrebleu

        variables, metric = jax.device_put(variables), sacrebleu.BLEU()
        scores = self.likelihood(variables, sources, targets)
        bleu = metric.corpus_score(self.translate(variables, sources), [targets]).score
        return {"bleu": bleu, "perplexity": math.exp(min(scores["loss"], 700)), **scores}

    def alignment(self, variables: Tree, line: str) -> tuple[list[str], list[str], np.ndarray]:
        """The subwords of a line and of its translation, and the attention between them:
        [layers, heads, target, source]."""
        (source,) = self._encode([line])
        (target,) = self._decoded(variables, [source], BEAM)
        apply = jax.jit(functools.partial(self._network.apply, mutable="intermediates"))
        sown = apply(variables, np.array([source]), np.array([target]))[1]["intermediates"]
        blocks = (sown["decoder"][f"block{n}"] for n in range(self.card.model.depth))
        heads = (block["cross_attention"]["heads"][0] for block in blocks)
        weights = np.stack([attention_weights(query, key, None)[0] for query, key, _ in heads])
        return self.card.vocabulary.pieces(source), self.card.vocabulary.pieces(target), weights

    def _encode(self, lines: Sequence[str]) -> list[list[int]]:
        limit, encoded = self.card.model.max_length, self.card.vocabulary.encode(lines)
        if long := sum(len(tokens) > limit for tokens in encoded):
            log.warning(
                f"{long:,} of {len(lines):,} lines are cut to their first {limit} subwords."
            )
        return [[*tokens[:-1][: limit - 1], END] for tokens in encoded]

    def _decoded(self, variables: Tree, sources: list[list[int]], beam: int) -> list[list[int]]:
        found: list[list[int]] = [[] for _ in sources]
        beam = min(beam, len(self.card.vocabulary))
        for rows, length in _groups([len(tokens) for tokens in sources]):
            rows = [n for n in rows if len(sources[n]) > 1]
            batch = padded([sources[n] for n in rows], length, min(_ROWS, len(sources)))
            written = np.asarray(self._search(variables, batch, beam, 2 * length))
            for n, tokens in zip(rows, written, strict=False):
                found[n] = tokens[tokens != PAD].tolist()
        return found

    def _teacher_forced(self, variables: Tree, source: jax.Array, target: jax.Array) -> jax.Array:
        logits: Any = self._network.apply(variables, source, target)
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, target)
        each = jax.numpy.stack([losses, logits.argmax(-1) == target, target != PAD])
        return (each * (target != PAD)[None]).sum(axis=(1, 2))


def _groups(sizes: list[int]) -> Iterator[tuple[list[int], int]]:
    """A few lines at a time, with the power of two that they are all padded to."""

    def length(row: int) -> int:
        return max(16, 1 << (sizes[row] - 1).bit_length())

    for size, group in itertools.groupby(sorted(range(len(sizes)), key=sizes.__getitem__), length):
        rows = list(group)
        yield from ((rows[first : first + _ROWS], size) for first in range(0, len(rows), _ROWS))
