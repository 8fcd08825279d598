"""A translation model in use: translating, scoring, and showing its attention."""

import functools
import itertools
import logging
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array

from vit_jax.data.text.buckets import pair_sizes
from vit_jax.data.text.vocabulary import END, PAD, padded
from vit_jax.inference.runner import Runner
from vit_jax.inference.search import beam_search
from vit_jax.models.card import TextCard
from vit_jax.models.tracing import Tree, record
from vit_jax.models.transformer import attention_weights

BEAM = 4

log = logging.getLogger(__name__)


class TextRunner(Runner):
    card: TextCard

    def translate(self, variables: Tree, lines: Sequence[str], beam: int = BEAM) -> list[str]:
        """One line for each. An empty one stays empty."""
        found = self._decoded(variables, self._encode(lines), beam)
        return [self.card.vocabulary.decode(tokens) for tokens in found]

    def likelihood(self, variables: Tree, sources: list[str], targets: list[str]) -> dict:
        """The loss and the accuracy of each next subword, given the right ones before it."""
        sides, totals = (self._encode(sources), self._encode(targets)), np.zeros(3)
        for rows, length in _by_length(pair_sizes(*sides).tolist()):
            batch = (padded([side[n] for n in rows], length) for side in sides)
            totals += self.run(_teacher_forced, variables, *batch).sum(axis=0, dtype=float)
        loss, right, tokens = totals.tolist()
        return {"accuracy": right / tokens, "loss": loss / tokens, "examples": len(sources)}

    def alignment(self, variables: Tree, line: str) -> tuple[list[str], list[str], np.ndarray]:
        """The subwords of a line and of its translation, and the attention between them:
        [layers, heads, target, source]."""
        (source,) = self._encode([line])
        (target,) = self._decoded(variables, [source], BEAM)
        weights = self.run(_cross_attention, variables, np.array([source]), np.array([target]))[0]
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
        for rows, length in _by_length([len(tokens) for tokens in sources]):
            if rows := [n for n in rows if len(sources[n]) > 1]:
                batch = padded([sources[n] for n in rows], length)
                written = self.run(_search, variables, batch, beam=beam)
                for n, tokens in zip(rows, written, strict=True):
                    found[n] = tokens[tokens != PAD].tolist()
        return found


def _search(runner: Runner, variables: Tree, source: Array, beam: int) -> Array:
    apply = functools.partial(runner.apply, variables)
    return beam_search(apply, source, beam, 2 * source.shape[1])


def _teacher_forced(runner: Runner, variables: Tree, source: Array, target: Array) -> Array:
    """For each sentence: its summed loss, its right subwords, and all its subwords."""
    logits = runner.apply(variables, source, target)
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, target)
    each = jnp.stack([losses, logits.argmax(-1) == target, target != PAD], axis=1)
    return (each * (target != PAD)[:, None]).sum(axis=2)


def _cross_attention(runner: Runner, variables: Tree, source: Array, target: Array) -> Array:
    keys = [(*b, "cross_attention", "attend") for b in runner.card.layout.blocks if "decoder" in b]
    apply = functools.partial(runner.apply, variables, source, target)
    _, calls = record(apply, lambda path, method: (*path, method) in keys)
    return jnp.stack([attention_weights(*calls[key].inputs[:2]) for key in keys], axis=1)


def _by_length(sizes: list[int]) -> Iterator[tuple[list[int], int]]:
    """Groups of lines, from short to long, with the power of two that each is padded to."""

    def length(row: int) -> int:
        return max(16, 1 << (sizes[row] - 1).bit_length())

    for size, group in itertools.groupby(sorted(range(len(sizes)), key=sizes.__getitem__), length):
        yield list(group), size
