"""The original Transformer (Vaswani et al., 2017). Its blocks are in ../transformer.py."""

from typing import TYPE_CHECKING

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from vit_jax.data.text.vocabulary import PAD, START
from vit_jax.models.positions import sinusoidal
from vit_jax.models.transformer import Memory, Stack, Tokens

if TYPE_CHECKING:
    from vit_jax.models.translator.family import TranslatorConfig

Sentences = Int[Array, "batch _length"]  # subwords, then END, then PAD
Logits = Float[Array, "batch _length subwords"]


class Translator(nn.Module):
    config: "TranslatorConfig"
    subwords: int

    def setup(self) -> None:
        config = self.config
        init = nn.initializers.normal(config.width**-0.5)
        self.words = nn.Embed(self.subwords, config.width, embedding_init=init)
        nn.share_scope(self, self.words)  # its table is the parameter `embedding`
        if not config.tie_embeddings:
            self.head = self.param("head", init, (self.subwords, config.width))
        self.encoder, self.decoder = Stack(config), Stack(config)
        self.source_dropout = nn.Dropout(config.dropout)
        self.target_dropout = nn.Dropout(config.dropout)

    def __call__(self, source: Sentences, target: Sentences, *, train: bool) -> Logits:
        """Predicts each token of `target` from `source` and from the tokens before it."""
        earlier = jnp.pad(target, ((0, 0), (1, 0)), constant_values=START)[:, :-1]
        return self.decode(earlier, self.encode(source, train=train), train=train)

    def encode(self, source: Sentences, *, train: bool) -> Memory:
        z = self.source_dropout(self.embed(source), deterministic=not train)
        mask = (source != PAD)[:, None, None, :]
        return Memory(self.encoder(z, mask, train=train), mask)

    def decode(self, earlier: Sentences, memory: Memory, *, train: bool) -> Logits:
        z = self.target_dropout(self.embed(earlier), deterministic=not train)
        causal = jnp.tri(z.shape[1], dtype=bool)[None, None]  # it also hides the padding at the end
        z = self.decoder(z, causal, memory, train=train)
        logits = self.words.attend(z) if self.config.tie_embeddings else z @ self.head.T
        return logits.astype(jnp.float32)

    def embed(self, sentences: Sentences) -> Tokens:
        z = self.words(sentences) * self.config.width**0.5
        return z + self.positions(sentences.shape[1])[None].astype(z.dtype)

    def positions(self, length: int) -> Float[Array, "length width"]:
        return jnp.asarray(sinusoidal(length, self.config.width))
