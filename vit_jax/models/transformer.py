"""Attention, the Transformer block, and a stack of blocks (Vaswani et al., 2017)."""

import dataclasses
import functools
import math
from typing import Literal, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from vit_jax.config.parsing import Count, FieldError, Fraction, Layers, Positive, Width
from vit_jax.models.layers import ACTIVATIONS, Activation
from vit_jax.models.locality import Locality, NeighbourMixing, RelativeBias, rotate, rotate_by_axis

Tokens = Float[Array, "batch _length _width"]
Heads = Float[Array, "batch _length heads size"]
Mask = Bool[Array, "#batch #heads #queries _keys"]
Bias = Float[Array, "heads _queries _keys"]

Dense = functools.partial(nn.Dense, kernel_init=nn.initializers.xavier_uniform())
LayerNorm = functools.partial(nn.LayerNorm, use_fast_variance=False)


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    width: Width = 192
    depth: Layers = 6
    heads: Count = 3
    mlp_dim: Width | None = None
    """`None` is four times the width."""
    norm_placement: Literal["pre", "post", "mixed"] = "pre"
    """Of the LayerNorms: `Block` has the formulas."""
    activation: Activation = "gelu"
    epsilon: Positive = 1e-6
    """Of the norms."""
    layer_scale: bool = False
    """A learned factor on each branch, as in DINOv2."""
    dropout: Fraction = 0.0
    stochastic_depth: Fraction = 0.0
    """The last block's rate, rising from 0 at the first."""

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
    """softmax(QKᵀ / √d), over the keys that `mask` allows."""
    scores = jnp.einsum("bqhd,bkhd->bhqk", query, key).astype(jnp.float32) / query.shape[-1] ** 0.5
    if bias is not None:
        scores += bias[None]
    if mask is not None:
        scores = jnp.where(mask, scores, -1e30)  # finite, so a fully masked row gives no NaN
    return nn.softmax(scores).astype(query.dtype)


class Attention(nn.Module):
    """Each token of `x` gathers from the tokens of `context`, in several heads side by side."""

    heads: int
    locality: Locality = Locality()

    @nn.compact
    def __call__(self, x: Tokens, context: Tokens, mask: Mask | None = None) -> Tokens:
        width = x.shape[-1]
        query = Dense(width, name="query")(x)
        key = Dense(width, name="key")(context)
        value = Dense(width, name="value")(context)
        query, key, value = (y.reshape(*y.shape[:2], self.heads, -1) for y in (query, key, value))
        query, key, bias = self.located(query, key)
        return Dense(width, name="out")(self.attend(query, key, value, mask, bias).reshape(x.shape))

    def attend(
        self, query: Heads, key: Heads, value: Heads, mask: Mask | None, bias: Bias | None = None
    ) -> Heads:
        """softmax(QKᵀ / √d) V, in each head."""
        return jnp.einsum("bhqk,bkhd->bqhd", attention_weights(query, key, mask, bias), value)

    @nn.nowrap
    def located(self, query: Heads, key: Heads) -> tuple[Heads, Heads, Bias | None]:
        """Applies rotary positions and finds the relative biases, if the model has them."""
        grid, bias = self.locality.grid, None
        first = key.shape[1] - math.prod(grid)
        if self.locality.rotary:
            query, key = rotate(query, grid, first), rotate(key, grid, first)
        if base := self.locality.axial_base:
            query, key = (rotate_by_axis(x, grid, first, base) for x in (query, key))
        if self.locality.relative_bias:
            bias = RelativeBias(grid, self.heads, name="relative")(first)[:, : query.shape[1]]
        return query, key, bias


class FeedForward(nn.Module):
    config: TransformerConfig
    locality: Locality = Locality()

    @nn.compact
    def __call__(self, x: Tokens, *, train: bool) -> Tokens:
        config = self.config
        hidden = config.mlp_dim or 4 * config.width
        x = Dense(2 * hidden if config.activation == "swiglu" else hidden, name="up")(x)
        if self.locality.mlp_conv:
            x = NeighbourMixing(self.locality.grid, name="mixing")(x)
        x = ACTIVATIONS[config.activation](x)
        x = nn.Dropout(config.dropout, name="dropout")(x, deterministic=not train)
        return Dense(config.width, name="down")(x)


class Block(nn.Module):
    """Attention, then a feed-forward layer, each added to its input.

    pre:    z' = z + MSA(LN(z))        z'' = z' + FFN(LN(z'))
    post:   z' = LN(z + MSA(z))        z'' = LN(z' + FFN(z'))
    mixed:  z' = LN(z + MSA(LN(z)))    z'' = LN(z' + FFN(z'))

    In a decoder, attention to the encoder's output comes between the two, in the same form.
    """

    config: TransformerConfig
    skip_rate: float = 0.0  # of stochastic depth
    locality: Locality = Locality()

    @nn.compact
    def __call__(
        self, z: Tokens, mask: Mask | None = None, memory: Memory | None = None, *, train: bool
    ) -> Tokens:
        y = self.norm(z, "attention_norm", when=("pre", "mixed"))
        y = Attention(self.config.heads, self.locality, name="attention")(y, y, mask)
        z = self.add(z, y, "attention", train)

        if memory is not None:
            y = self.norm(z, "cross_attention_norm", when=("pre", "mixed"))
            y = Attention(self.config.heads, name="cross_attention")(y, memory.tokens, memory.mask)
            z = self.add(z, y, "cross_attention", train)

        y = self.norm(z, "mlp_norm", when=("pre",))
        y = FeedForward(self.config, self.locality, name="mlp")(y, train=train)
        return self.add(z, y, "mlp", train)

    @nn.nowrap
    def norm(self, z: Tokens, name: str, when: tuple[str, ...]) -> Tokens:
        config = self.config
        return LayerNorm(config.epsilon, name=name)(z) if config.norm_placement in when else z

    @nn.nowrap
    def add(self, z: Tokens, y: Tokens, name: str, train: bool) -> Tokens:
        """z + y, with LayerScale, dropout and stochastic depth on the branch y."""
        if self.config.layer_scale:
            scale = self.param(f"{name}_scale", nn.initializers.ones, y.shape[-1:])
            y = y * scale[None, None].astype(y.dtype)
        y = nn.Dropout(self.config.dropout, name=f"{name}_dropout")(y, not train)
        y = nn.Dropout(self.skip_rate, broadcast_dims=(1, 2), name=f"{name}_skip")(y, not train)
        return self.norm(z + y, f"{name}_post_norm", when=("post", "mixed"))


class Stack(nn.Module):
    """`config.depth` blocks. Pre-norm ones leave a sum, so a last LayerNorm follows."""

    config: TransformerConfig
    locality: Locality = Locality()

    @nn.compact
    def __call__(
        self, z: Tokens, mask: Mask | None = None, memory: Memory | None = None, *, train: bool
    ) -> Tokens:
        config = self.config
        for index in range(config.depth):
            skip_rate = config.stochastic_depth * index / max(config.depth - 1, 1)
            block = Block(config, skip_rate, self.locality, name=f"block{index}")
            z = block(z, mask, memory, train=train)
        return LayerNorm(config.epsilon, name="norm")(z) if config.norm_placement == "pre" else z
