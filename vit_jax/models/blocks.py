"""The Transformer block, and a stack of them."""

from typing import NamedTuple

import flax.linen as nn
from jaxtyping import Array

from vit_jax.config.models import TransformerConfig
from vit_jax.models import cache
from vit_jax.models.attention import Attention, Tokens
from vit_jax.models.dropout import Dropout, Seeds
from vit_jax.models.kernels import Kernels, Mask
from vit_jax.models.layers import Dense, LayerNorm


class Memory(NamedTuple):
    """What a decoder's blocks attend to besides their own tokens: the encoder's output."""

    tokens: Tokens
    mask: Mask
    position: Array | None = None  # set to decode this one token, with cached keys and values


class FeedForward(nn.Module):
    config: TransformerConfig
    kernels: Kernels

    @nn.compact
    def __call__(self, x: Tokens, seeds: Seeds) -> Tokens:
        config = self.config
        x = Dense(config.mlp_dim or 4 * config.width, self.kernels, name="up")(x)
        x = self.kernels.activate(config.activation, x)
        x = Dropout(config.dropout, name="dropout")(x, seeds)
        return Dense(config.width, self.kernels, name="down")(x)


class Block(nn.Module):
    """Attention, then a feed-forward layer, each added to its input.

    pre:    z' = z + MSA(LN(z))        z'' = z' + FFN(LN(z'))
    post:   z' = LN(z + MSA(z))        z'' = LN(z' + FFN(z'))
    mixed:  z' = LN(z + MSA(LN(z)))    z'' = LN(z' + FFN(z'))

    In a decoder, attention to the encoder's output comes between the two, in the same form.
    """

    config: TransformerConfig
    kernels: Kernels
    drop_rate: float = 0.0
    rows: int | None = None  # return only the first rows; all of them still serve as keys

    @nn.compact
    def __call__(
        self, z: Tokens, seeds: Seeds = None, mask: Mask | None = None, memory: Memory | None = None
    ) -> Tokens:
        config, kernels = self.config, self.kernels

        def norm(x: Array, name: str, placements: tuple[str, ...]) -> Array:
            used = config.norm_placement in placements
            return LayerNorm(config.epsilon, kernels, name=name)(x) if used else x

        def branch(x: Array, name: str) -> Array:
            if config.layer_scale:
                scale = self.param(f"{name}_scale", nn.initializers.ones, x.shape[-1:])
                x = x * scale.astype(x.dtype)[None, None]
            x = Dropout(config.dropout, name=f"{name}_dropout")(x, seeds)
            return Dropout(self.drop_rate, whole_example=True, name=f"{name}_skip")(x, seeds)

        def attend(
            z: Tokens,
            name: str,
            context: Tokens | None,
            mask: Mask | None,
            kept: cache.Cache | None,
        ) -> Tokens:
            y = norm(z, f"{name}_norm", ("pre", "mixed"))
            context = y if context is None else context
            y = Attention(config.heads, kernels, name=name)(y[:, : self.rows], context, mask, kept)
            return norm(z[:, : self.rows] + branch(y, name), f"{name}_post_norm", ("post", "mixed"))

        own, others = _caches(memory, mask)
        z = attend(z, "attention", None, mask, own)
        if memory is not None:
            z = attend(z, "cross_attention", memory.tokens, memory.mask, others)
        y = norm(z, "mlp_norm", ("pre",))
        y = FeedForward(config, kernels, name="mlp")(y, seeds)
        return norm(z + branch(y, "mlp"), "mlp_post_norm", ("post", "mixed"))


class Stack(nn.Module):
    """`config.depth` blocks. Pre-norm ones leave a sum, so a last LayerNorm follows."""

    config: TransformerConfig
    kernels: Kernels
    rows: int | None = None  # how many rows of the output are wanted

    @nn.compact
    def __call__(
        self, z: Tokens, seeds: Seeds = None, mask: Mask | None = None, memory: Memory | None = None
    ) -> Tokens:
        config = self.config
        block = self.kernels.wrap(Block)
        for index in range(config.depth):
            rate = config.stochastic_depth * index / max(config.depth - 1, 1)
            rows = self.rows if index == config.depth - 1 else None
            z = block(config, self.kernels, rate, rows, name=f"block{index}")(
                z, seeds, mask, memory
            )
            self.sow("intermediates", "layers", z)
        if config.norm_placement == "pre":
            z = LayerNorm(config.epsilon, self.kernels, name="norm")(z)
        return z


def _caches(
    memory: Memory | None, mask: Mask | None
) -> tuple[cache.Cache, cache.Cache] | tuple[None, None]:
    if memory is None or memory.position is None or mask is None:
        return None, None
    return cache.growing(memory.position, mask.shape[-1]), cache.constant
