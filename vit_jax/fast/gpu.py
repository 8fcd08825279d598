"""cuDNN's fused attention, which never stores the matrix of scores."""

import functools
import logging

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

from vit_jax.models.kernels import Heads, Kernels, Mask
from vit_jax.system import parallel

log = logging.getLogger(__name__)


class CudnnKernels(Kernels):
    def attend(self, query: Heads, key: Heads, value: Heads, mask: Mask | None) -> Heads:
        size = query.shape[-1]
        # cuDNN raises on what it cannot do, such as a mask with an odd length.
        if mask is not None or size % 8 or size > 128 or query.shape != key.shape:
            return super().attend(query, key, value, mask)
        return jax.nn.dot_product_attention(query, key, value, implementation="cudnn")


@functools.cache
def has_cudnn_attention(mesh: Mesh) -> bool:
    """Tries it, because support depends on the GPU and on the versions of CUDA and cuDNN."""
    if parallel.platform(mesh) != "gpu":
        return False
    attend = functools.partial(CudnnKernels().attend, mask=None)
    heads = jax.ShapeDtypeStruct((2, 65, 2, 64), jnp.bfloat16)
    try:
        jax.jit(jax.grad(lambda x: attend(x, x, x).sum())).lower(heads).compile()
    except Exception as error:
        log.info("cuDNN attention is not available, so XLA's is used: %s", str(error)[:200])
        return False
    return True
