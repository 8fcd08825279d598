"""Attention, the Transformer block, and a stack of blocks (Vaswani et al., 2017)."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from vit_jax.config.parsing import Count, FieldError, Fraction, Layers, Positive, Width
from vit_jax.models.layers import ACTIVATIONS, Activation

Tokens = Float[Array, "batch _length _width"]
Heads = Float[Array, "batch _length heads size"]
Mask = Bool[Array, "#batch #heads #queries _keys"]
Bias = Float[Array, "heads _queries _keys"]

Part = Callable[..., nn.Module]  # a module's class, or a `functools.partial` of one

Dense = functools.partial(nn.Dense, kernel_init=nn.initializers.xavier_uniform())
LayerNorm = functools.partial(nn.LayerNorm, use_fast_variance=False)


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """The sizes and options of a stack of Transformer blocks."""

    width: Width = 192
    """The number of features of each token."""
    depth: Layers = 6
    """The number of blocks."""
    heads: Count = 3
    """The number of attention heads."""
    mlp_dim: Width | None = None
    """The hidden width of the MLP; `None` is four times the width."""
    norm_placement: Literal["pre", "post", "mixed"] = "pre"
    """Where the LayerNorms are: `pre` is before each branch, `post` is after each residual sum, and
    `mixed` is `post` with one more before attention."""
    activation: Activation = "gelu"
    epsilon: Positive = 1e-6
    """The small number that the norms add to the variance."""
    layer_scale: bool = False
    """Whether each branch is multiplied by a learned factor (LayerScale), as in DINOv2."""
    dropout: Fraction = 0.0
    stochastic_depth: Fraction = 0.0
    """The probability that the last block drops a branch. It rises from 0 at the first block."""
    norm: Literal["layer", "rms"] = "layer"
    """The norm of the blocks: LayerNorm, or RMSNorm, which has no mean and no bias."""
    qk_norm: bool = False
    """Whether each head's queries and keys are normalised (QK-norm), which steadies training."""

    def check(self) -> None:
        if self.width % self.heads:
            raise FieldError("heads", f"({self.heads}) must divide model.width ({self.width}).")


class Memory(NamedTuple):
    """The encoder's output, which a decoder's blocks attend to besides their own tokens."""

    tokens: Tokens
    mask: Mask


def attention_weights(
    query: Heads, key: Heads, mask: Mask | None = None, bias: Bias | None = None
) -> Float[Array, "batch heads queries keys"]:
    """Returns softmax(QKᵀ / √d), over the keys that `mask` allows."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key).astype(jnp.float32) / query.shape[-1] ** 0.5
    if bias is not None:
        scores += bias[None]
    if mask is not None:
        scores = jnp.where(mask, scores, -1e30)  # finite, so a fully masked row gives no NaN
    return nn.softmax(scores).astype(query.dtype)


class Attention(nn.Module):
    """Multi-head attention: each token of `x` gathers from the tokens of `context`.

    Attributes:
      qk_norm: a norm for each head's queries and keys (Dehghani et al., 2023).
      rotate: applies rotary positions to queries or keys.
      bias: makes a module that gives a bias for each head's scores, such as `RelativeBias`.
    """

    heads: int
    qk_norm: Part | None = None
    rotate: Callable[[Heads], Heads] | None = None
    bias: Part | None = None

    @nn.compact
    def __call__(self, x: Tokens, context: Tokens, mask: Mask | None = None) -> Tokens:
        width = x.shape[-1]
        query = Dense(width, name="query")(x)
        key = Dense(width, name="key")(context)
        value = Dense(width, name="value")(context)
        query, key, value = (y.reshape(*y.shape[:2], self.heads, -1) for y in (query, key, value))
        if self.qk_norm:
            query, key = self.qk_norm(name="query_norm")(query), self.qk_norm(name="key_norm")(key)
        if self.rotate:
            query, key = self.rotate(query), self.rotate(key)
        bias = self.bias(self.heads, name="relative")()[:, : x.shape[1]] if self.bias else None
        return Dense(width, name="out")(self.attend(query, key, value, mask, bias).reshape(x.shape))

    def attend(
        self, query: Heads, key: Heads, value: Heads, mask: Mask | None, bias: Bias | None = None
    ) -> Heads:
        """Returns softmax(QKᵀ / √d) V for each head."""
        return jnp.einsum("bhqk,bkhd->bqhd", attention_weights(query, key, mask, bias), value)


class FeedForward(nn.Module):
    """The MLP of a block. `mixing` is an optional layer that mixes neighbouring tokens."""

    config: TransformerConfig
    mixing: Part | None = None

    @nn.compact
    def __call__(self, x: Tokens, *, train: bool) -> Tokens:
        config = self.config
        hidden = config.mlp_dim or 4 * config.width
        x = Dense(2 * hidden if config.activation == "swiglu" else hidden, name="up")(x)
        if self.mixing:
            x = self.mixing(name="mixing")(x)
        x = self.activate(x)
        x = nn.Dropout(config.dropout, name="dropout")(x, deterministic=not train)
        return Dense(config.width, name="down")(x)

    def activate(self, x: Array) -> Array:
        return ACTIVATIONS[self.config.activation](x)


@dataclasses.dataclass(frozen=True)
class Parts:
    """The classes that a block is built from. The defaults give the textbook Transformer.

    Examples:
      >>> parts = vit_jax.Parts(norm=flax.linen.RMSNorm)
      >>> stack = vit_jax.Stack(vit_jax.TransformerConfig(width=12, depth=1), parts)
      >>> tokens = jax.numpy.zeros((2, 5, 12))
      >>> jax.eval_shape(lambda: stack.init_with_output(jax.random.key(0), tokens))[0].tokens.shape
      (2, 5, 12)
    """

    norm: Part = LayerNorm  # takes the epsilon
    attention: Part = Attention  # takes the number of heads
    mlp: Part = FeedForward  # takes the config

    def as_configured(self, config: TransformerConfig) -> "Parts":
        """Returns the parts with the config's `norm` and `qk_norm`. A norm of your own stays."""
        norm = nn.RMSNorm if config.norm == "rms" and self.norm is LayerNorm else self.norm
        attention = self.attention
        if config.qk_norm:
            attention = functools.partial(
                attention, qk_norm=functools.partial(norm, config.epsilon)
            )
        return Parts(norm, attention, self.mlp)


class Block(nn.Module):
    """A Transformer block: attention and then an MLP, each added to its input.

    `config.norm_placement` decides which of the norms exist. The others are the identity.

    pre:    x = x + attention(norm(x))          x = x + mlp(norm(x))
    post:   x = norm(x + attention(x))          x = norm(x + mlp(x))
    mixed:  x = norm(x + attention(norm(x)))    x = norm(x + mlp(x))
    """

    config: TransformerConfig
    parts: Parts = Parts()
    skip_rate: float = 0.0  # the probability that stochastic depth drops a branch

    @nn.compact
    def __call__(
        self, x: Tokens, mask: Mask | None = None, memory: Memory | None = None, *, train: bool
    ) -> Tokens:
        config, parts = self.config, self.parts

        def attention(y: Tokens) -> Tokens:
            y = parts.attention(config.heads, name="attention")(y, y, mask)
            return self.regularise(y, "attention", train)

        def cross_attention(y: Tokens, memory: Memory) -> Tokens:
            y = Attention(config.heads, name="cross_attention")(y, memory.tokens, memory.mask)
            return self.regularise(y, "cross_attention", train)

        def mlp(y: Tokens) -> Tokens:
            return self.regularise(parts.mlp(config, name="mlp")(y, train=train), "mlp", train)

        norm, post_norm = self.norms("attention")
        x = x + attention(norm(x))
        x = post_norm(x)

        if memory is not None:  # a decoder also attends to the encoder's output
            norm, post_norm = self.norms("cross_attention")
            x = x + cross_attention(norm(x), memory)
            x = post_norm(x)

        norm, post_norm = self.norms("mlp")
        x = x + mlp(norm(x))
        return post_norm(x)

    @nn.nowrap
    def norms(self, branch: str) -> tuple[Callable[[Tokens], Tokens], Callable[[Tokens], Tokens]]:
        """Returns the norm before a branch, and the one after its sum."""
        placement, make = self.config.norm_placement, self.parts.norm
        has_pre = placement == "pre" or (placement == "mixed" and branch != "mlp")
        has_post = placement != "pre"
        return (
            make(self.config.epsilon, name=f"{branch}_norm") if has_pre else _identity,
            make(self.config.epsilon, name=f"{branch}_post_norm") if has_post else _identity,
        )

    @nn.nowrap
    def regularise(self, y: Tokens, branch: str, train: bool) -> Tokens:
        """Applies LayerScale, dropout and stochastic depth to a branch's output."""
        if self.config.layer_scale:
            scale = self.param(f"{branch}_scale", nn.initializers.ones, y.shape[-1:])
            y = y * scale[None, None].astype(y.dtype)
        y = nn.Dropout(self.config.dropout, name=f"{branch}_dropout")(y, not train)
        return nn.Dropout(self.skip_rate, (1, 2), name=f"{branch}_skip")(y, not train)


class Encoded(NamedTuple):
    tokens: Tokens
    after_blocks: tuple[Tokens, ...]  # the output of each block, before any last norm


class Stack(nn.Module):
    """A Transformer of `config.depth` blocks. Pre-norm blocks leave a sum, so a last norm follows.

    It takes tokens [batch, length, width], and returns an object whose `tokens` have that shape.
    """

    config: TransformerConfig
    parts: Parts = Parts()

    @nn.compact
    def __call__(
        self,
        x: Tokens,
        mask: Mask | None = None,
        memory: Memory | None = None,
        *,
        train: bool = False,
    ) -> Encoded:
        config, parts, after_blocks = self.config, self.parts.as_configured(self.config), []
        for index in range(config.depth):
            skip_rate = config.stochastic_depth * index / max(config.depth - 1, 1)
            x = Block(config, parts, skip_rate, name=f"block{index}")(x, mask, memory, train=train)
            after_blocks.append(x)
        if config.norm_placement == "pre":
            x = parts.norm(config.epsilon, name="norm")(x)
        return Encoded(x, tuple(after_blocks))


def _identity(x: Tokens) -> Tokens:
    return x
