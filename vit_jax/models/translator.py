"""The original Transformer (Vaswani et al., 2017). Its encoder is the ViT's."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from vit_jax.config.models import TranslatorConfig
from vit_jax.data.text.vocabulary import PAD, START
from vit_jax.models import positions
from vit_jax.models.attention import Tokens
from vit_jax.models.blocks import Memory, Stack
from vit_jax.models.dropout import Dropout, Seeds
from vit_jax.models.kernels import Kernels

Sentences = Int[Array, "batch _length"]  # subwords, then END, then PAD
Logits = Float[Array, "batch _length subwords"]


class Translator(nn.Module):
    config: TranslatorConfig
    subwords: int
    kernels: Kernels = Kernels()

    def setup(self) -> None:
        config = self.config
        init, shape = nn.initializers.normal(config.width**-0.5), (self.subwords, config.width)
        self.embedding = self.param("embedding", init, shape)
        self.head = self.embedding if config.tie_embeddings else self.param("head", init, shape)
        self.encoder, self.decoder = Stack(config, self.kernels), Stack(config, self.kernels)
        self.source_dropout, self.target_dropout = Dropout(config.dropout), Dropout(config.dropout)

    def __call__(self, source: Sentences, target: Sentences, seeds: Seeds = None) -> Logits:
        """Predicts each token of `target` from those before it."""
        length = target.shape[1]
        earlier = jnp.pad(target, ((0, 0), (1, 0)), constant_values=START)[:, :-1]
        z = self._embed(earlier, positions.sinusoidal(length, self.config.width))
        causal = jnp.tri(length, dtype=bool)[None, None]  # which also hides the padding at the end
        z = self.decoder(self.target_dropout(z, seeds), seeds, causal, self.encode(source, seeds))
        return self._logits(z)

    def encode(self, source: Sentences, seeds: Seeds = None) -> Memory:
        z = self._embed(source, positions.sinusoidal(source.shape[1], self.config.width))
        mask = (source != PAD)[:, None, None, :]
        return Memory(self.encoder(self.source_dropout(z, seeds), seeds, mask), mask)

    def step(self, previous: Sentences, position: Array, length: int, memory: Memory) -> Logits:
        """One token of `length`, from the one before it and the mutable caches."""
        table = jnp.asarray(positions.sinusoidal(length, self.config.width))
        written = (jnp.arange(length) <= position)[None, None, None]
        z = self._embed(previous, table[position][None])
        return self._logits(self.decoder(z, None, written, memory._replace(position=position)))

    def _embed(self, sentences: Sentences, table: Array | np.ndarray) -> Tokens:
        z = jnp.take(self.embedding, sentences, axis=0) * self.config.width**0.5 + table[None]
        return z.astype(self.kernels.dtype)

    def _logits(self, z: Tokens) -> Logits:
        return self.kernels.dense(z, self.head.T).astype(jnp.float32)
