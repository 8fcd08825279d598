"""cuDNN's fused attention, which never stores the matrix of scores."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from vit_jax.models.transformer import Attention, Bias, Heads, Mask
from vit_jax.system import parallel

log = logging.getLogger(__name__)


def intercept(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    is_attention = isinstance(context.module, Attention) and context.method_name == "attend"
    return _attend(*args[:3]) if is_attention and _suits(*args) else call(*args, **kwargs)


def _suits(
    query: Heads, key: Heads, value: Heads, mask: Mask | None, bias: Bias | None = None
) -> bool:
    """cuDNN raises on what it cannot do, such as a mask with an odd length."""
    size, is_plain = query.shape[-1], mask is None and bias is None
    return is_plain and size % 8 == 0 and size <= 128 and query.shape == key.shape


def _attend(query: Heads, key: Heads, value: Heads) -> Heads:
    return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")


@functools.cache
def has_cudnn_attention(mesh: Mesh) -> bool:
    """Tries it, because support depends on the GPU and on the versions of CUDA and cuDNN."""
    if parallel.platform(mesh) != "gpu":
        return False
    heads = jax.ShapeDtypeStruct((2, 65, 2, 64), jnp.bfloat16)
    try:
        jax.jit(jax.grad(lambda x: _attend(x, x, x).sum())).lower(heads).compile()
    except Exception as error:
        log.info("cuDNN attention is not available, so XLA's is used: %s", str(error)[:200])
        return False
    return True
