"""Multi-head attention."""

import flax.linen as nn
from jaxtyping import Array, Float

from vit_jax.models.cache import Cache, KeysAndValues
from vit_jax.models.kernels import Kernels, Mask
from vit_jax.models.layers import Dense

Tokens = Float[Array, "batch _length _width"]


class Attention(nn.Module):
    """Each token of `x` gathers from the tokens of `context`, which is `x` unless given."""

    heads: int
    kernels: Kernels

    @nn.compact
    def __call__(
        self,
        x: Tokens,
        context: Tokens | None = None,
        mask: Mask | None = None,
        cache: Cache | None = None,
    ) -> Tokens:
        context = x if context is None else context
        width = x.shape[-1]

        def project(name: str, tokens: Tokens) -> Array:
            projected = Dense(width, self.kernels, name=name)(tokens)
            return projected.reshape(*tokens.shape[:2], self.heads, width // self.heads)

        def keys_and_values() -> KeysAndValues:
            return project("key", context), project("value", context)

        query = project("query", x)
        key, value = cache(self, keys_and_values) if cache else keys_and_values()
        self.sow("intermediates", "heads", (query, key, value))
        gathered = self.kernels.attend(query, key, value, mask)
        return Dense(width, self.kernels, name="out")(gathered.reshape(x.shape))
