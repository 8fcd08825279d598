"""Beam search, compiled whole, with cached keys and values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array

from vit_jax.data.text.vocabulary import END, PAD, START, UNKNOWN
from vit_jax.inference.decoder import Apply, Cache, decode_step
from vit_jax.models.tracing import Tree
from vit_jax.models.translator.model import Sentences

_NEVER = -1e9


class Beams(NamedTuple):
    """Each array has one row per hypothesis, and a sentence's rows stand together, best first."""

    position: Array  # the next one to write
    tokens: Array
    scores: Array  # the sum of the log-probabilities
    is_done: Array
    past: Tree  # the decoder's own keys and values


def beam_search(apply: Apply, source: Sentences, beam: int, length: int) -> Sentences:
    """Ranks hypotheses by their log-probability per token. A beam of 1 is greedy decoding."""
    rows = len(source) * beam
    memory = jax.tree.map(lambda x: jnp.repeat(x, beam, axis=0), apply(source, method="encode"))

    def advance(beams: Beams) -> Beams:
        previous, known = beams.tokens[:, beams.position - 1], Cache(beams.past, cache.source)
        logits, updated = decode_step(apply, previous, beams.position, length, memory, known)
        return _extend(beams._replace(past=updated.past), logits, beam)

    start = jnp.zeros((), jnp.int32)
    logits, cache = decode_step(apply, jnp.full(rows, START), start, length, memory, Cache({}, {}))
    scores = jnp.where(jnp.arange(rows) % beam == 0, 0.0, _NEVER)  # the copies must not compete
    is_blank = jnp.repeat(source[:, 0] == PAD, beam)
    first = Beams(start, jnp.full((rows, length), PAD), scores, is_blank, cache.past)
    last = jax.lax.while_loop(
        lambda beams: (beams.position < length) & ~beams.is_done.all(),
        advance,
        _extend(first, logits, beam),
    )
    return last.tokens[::beam]


def _extend(beams: Beams, logits: Array, beam: int) -> Beams:
    """Keeps the best of all one-token extensions. A finished hypothesis adds PAD, for free."""
    logs = jax.nn.log_softmax(logits).at[:, jnp.array([PAD, UNKNOWN, START])].set(_NEVER)
    gains, tokens = jax.lax.top_k(logs, beam)
    is_done = beams.is_done[:, None]
    gains = jnp.where(is_done, jnp.where(jnp.arange(beam) == 0, 0, _NEVER)[None], gains)
    tokens, scores = jnp.where(is_done, PAD, tokens), beams.scores[:, None] + gains
    lengths = (beams.tokens != PAD).sum(axis=1, keepdims=True) + ~is_done
    _, best = jax.lax.top_k((scores / jnp.maximum(lengths, 1)).reshape(-1, beam * beam), beam)
    chosen = (best + beam * beam * jnp.arange(len(best))[:, None]).ravel()
    parents, tokens = chosen // beam, tokens.ravel()[chosen]
    return Beams(
        beams.position + 1,
        beams.tokens[parents].at[:, beams.position].set(tokens),
        scores.ravel()[chosen],
        beams.is_done[parents] | (tokens == END),
        jax.tree.map(lambda x: x[parents], beams.past),
    )
