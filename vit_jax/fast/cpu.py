"""Kernels for XLA's CPU backend. They run under shard_map, on one device's examples.

Activations, sums and weights are float32. Only the operands of products may be rounded.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array

from vit_jax.fast import compiled
from vit_jax.fast.arithmetic import Arithmetic
from vit_jax.fast.compiled import COSTLY
from vit_jax.fast.convolution import convolve, winograd_pads
from vit_jax.fast.fusion import Fusion
from vit_jax.fast.layers import Interceptor, is_usual_layer_norm, max_pool, set_field
from vit_jax.fast.native import Kernels
from vit_jax.fast.products import product
from vit_jax.models.layers import BatchNorm, ConvUnit, FeatureMap, MaxPool
from vit_jax.models.tracing import is_innermost
from vit_jax.models.transformer import Attention, Bias, FeedForward, Heads, Mask
from vit_jax.system.parallel import AXIS

KEEP_COSTLY = jax.checkpoint_policies.save_only_these_names(COSTLY)  # a policy for `nn.remat`


def interceptor(arithmetic: Arithmetic) -> Interceptor:
    """Returns the interceptor for one call of a model."""
    return functools.partial(_intercept, arithmetic=arithmetic, fusion=Fusion())


def _intercept(
    call: Callable, args: tuple, kwargs: dict, context: Any, arithmetic: Arithmetic, fusion: Fusion
) -> Any:
    """Intercepts a layer's call, and computes it with a faster CPU kernel where there is one.

    A whole method is replaced only in the exact class that it is known to equal, and not in a
    subclass. This must be the last of our interceptors, so that it can detect a user's.
    """
    layer, method, x = context.module, context.method_name, args[0] if args else None
    if not isinstance(x, jax.Array):
        return call(*args, **kwargs)
    may_replace = is_innermost(call, context)
    kernels = arithmetic.kernels if x.dtype == jnp.float32 and x.size else None
    if may_replace and _is_usual_dense(layer, *args, **kwargs):
        params, rows = layer.variables["params"], x.reshape(-1, x.shape[-1])
        y = arithmetic.matmul(rows, params["kernel"], params.get("bias"))
        return checkpoint_name(y.reshape(*x.shape[:-1], -1), COSTLY)
    elif isinstance(layer, nn.Dense | nn.DenseGeneral) and layer.dot_general is None:
        set_field(layer, "dot_general", _costly(arithmetic.dot_general))
    elif isinstance(layer, nn.Conv) and layer.conv_general_dilated is None:
        set_field(layer, "conv_general_dilated", functools.partial(_convolve, arithmetic, fusion))
    elif not may_replace:
        pass
    elif (type(layer), method) == (nn.Embed, "attend") and layer.dtype is None:
        numbers = ((x.ndim - 1,), (0,)), ((), ())
        return _costly(arithmetic.dot_general)(x, layer.embedding.T, numbers)
    elif (type(layer), method) == (Attention, "attend"):
        return attend(*args, arithmetic=arithmetic, **kwargs)
    elif type(layer) in (nn.BatchNorm, BatchNorm) and _is_usual_training(layer, *args, **kwargs):
        return _train_batch_norm(layer, x, kernels, fusion)
    elif is_usual_layer_norm(layer, *args, **kwargs) and x.dtype == jnp.float32:
        params = layer.variables["params"]
        norm = functools.partial(compiled.layer_norm, kernels) if kernels else _layer_norm
        rows = norm(x.reshape(-1, x.shape[-1]), params["scale"], params["bias"], layer.epsilon)
        return rows.reshape(x.shape)
    elif type(layer) is MaxPool and (layer.window, layer.stride, layer.padding) == (2, 2, 0):
        if kernels and x.ndim == 4 and min(x.shape[1:3]) > 1:
            return fusion.run("max_pool", functools.partial(compiled.max_pool, kernels), x)
        return max_pool(x, jnp.float32)
    elif kernels and method == "activate" and _activation(layer) == "gelu":
        return fusion.run("gelu", functools.partial(compiled.gelu, kernels), x)
    return call(*args, **kwargs)


def _costly(function: Callable[..., Array]) -> Callable[..., Array]:
    return lambda *args, **options: checkpoint_name(function(*args, **options), COSTLY)


def _convolve(
    arithmetic: Arithmetic, fusion: Fusion, x: Array, kernel: Array, *geometry: Any, **options: Any
) -> Array:
    y = _costly(convolve)(x, kernel, *geometry, arithmetic=arithmetic, **options)
    pads = winograd_pads(x, kernel, *geometry, **options)
    if not pads or x.shape[1] % 2 or x.shape[2] % 2:
        return y
    pooled = functools.partial(
        compiled.winograd_convolve, arithmetic.kernels, x, kernel, pads, True
    )
    return fusion.offer(y, max_pool=_costly(pooled))


def _activation(layer: nn.Module) -> str | None:
    if type(layer) is FeedForward:
        return layer.config.activation
    return layer.activation if type(layer) is ConvUnit else None


def _is_usual_dense(layer: Any, x: Array, *more: Any, **options: Any) -> bool:
    """Whether a call is `x @ kernel + bias` in float32, with its parameters as plain arrays."""
    if type(layer) is not nn.Dense or more or options or not layer.has_variable("params", "kernel"):
        return False
    params = layer.variables["params"]
    if not all(getattr(array, "dtype", None) == jnp.float32 for array in (x, *params.values())):
        return False
    settings = layer.dtype, layer.precision, layer.dot_general, layer.dot_general_cls
    fits = params["kernel"].shape == (x.shape[-1], layer.features) and x.size > 0
    return fits and settings == (None,) * 4 and layer.use_bias == ("bias" in params)


def _is_usual_training(
    layer: nn.BatchNorm, x: Array, use_running_average: bool | None = None, *, mask: Any = None
) -> bool:
    if nn.merge_param("use_running_average", layer.use_running_average, use_running_average):
        return False
    is_float32 = x.dtype == jnp.float32 and layer.dtype in (None, jnp.float32)
    is_affine = layer.use_scale and layer.use_bias
    return x.ndim == 4 and layer.axis in (-1, 3) and mask is None and is_float32 and is_affine


def _train_batch_norm(
    layer: nn.BatchNorm, x: FeatureMap, kernels: Kernels | None, fusion: Fusion
) -> FeatureMap:
    """Computes BatchNorm, with both moments in one exchange between devices."""
    moments = lax.pmean(compiled.channel_sums(kernels, x, x) / x[..., 0].size, AXIS)
    mean, square = checkpoint_name(moments, COSTLY)
    variance, params = jnp.maximum(square - mean * mean, 0), layer.variables["params"]
    for name, running in layer.variables["batch_stats"].items():
        newest = lax.stop_gradient(mean if name == "mean" else variance)
        layer.put_variable("batch_stats", name, running + (1 - layer.momentum) * (newest - running))
    scale = params["scale"] * lax.rsqrt(variance + layer.epsilon)
    inputs = kernels, x, scale, params["bias"] - mean * scale
    return fusion.offer(_affine(*inputs), gelu=functools.partial(compiled.affine_gelu, *inputs))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _affine(kernels: Kernels | None, x: FeatureMap, scale: Array, bias: Array) -> FeatureMap:
    return _affine_forward(kernels, x, scale, bias)[0]


def _affine_forward(kernels: Kernels | None, x: FeatureMap, scale: Array, bias: Array) -> tuple:
    return x * scale[None, None, None] + bias[None, None, None], (x, scale)


def _affine_backward(kernels: Kernels | None, saved: tuple, dy: FeatureMap) -> tuple:
    x, scale = saved
    d_bias, d_scale = compiled.channel_sums(kernels, dy, x)
    return dy * scale[None, None, None], d_scale, d_bias


_affine.defvjp(_affine_forward, _affine_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _layer_norm(x: Array, scale: Array, bias: Array, epsilon: float) -> Array:
    return _layer_norm_forward(x, scale, bias, epsilon)[0]


def _layer_norm_forward(x: Array, scale: Array, bias: Array, epsilon: float) -> tuple:
    """Computes LayerNorm's forward pass, and saves only one array of the input's size."""
    x = x - x.mean(axis=1, keepdims=True)
    inverse_std = lax.rsqrt(jnp.square(x).mean(axis=1, keepdims=True) + epsilon)
    unit = x * inverse_std
    return unit * scale[None] + bias[None], (unit, scale, inverse_std)


def _layer_norm_backward(epsilon: float, saved: tuple, dy: Array) -> tuple:
    unit, scale, inverse_std = saved
    d_unit = dy * scale[None]
    offset, slope = (x.mean(axis=1, keepdims=True) for x in (d_unit, d_unit * unit))
    return (d_unit - offset - slope * unit) * inverse_std, (dy * unit).sum(axis=0), dy.sum(axis=0)


_layer_norm.defvjp(_layer_norm_forward, _layer_norm_backward)


def attend(
    query: Heads,
    key: Heads,
    value: Heads,
    mask: Mask | None,
    bias: Bias | None = None,
    *,
    arithmetic: Arithmetic,
) -> Heads:
    """Stands in for `Attention.attend`."""
    if arithmetic.kernels and mask is None and value.shape == key.shape and query.size:
        return compiled.attend(arithmetic.kernels, query, key, value, bias)
    return _attend(arithmetic.dtype, query, key, value, mask, bias)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _attend(dtype: Any, *inputs: Any) -> Heads:
    return _forward(dtype, *inputs)[0]


def _forward(
    dtype: Any, query: Heads, key: Heads, value: Heads, mask: Mask | None, bias: Bias | None
) -> tuple:
    query = query * query.shape[-1] ** -0.5
    q, k, v = (x.swapaxes(1, 2).astype(dtype) for x in (query, key, value))
    scores = product("bhqd,bhkd->bhqk", q, k, dtype)
    if bias is not None:
        scores += bias[None]
    if mask is not None:
        scores = jnp.where(mask, scores, -1e30)
    weights = jnp.exp(scores - scores.max(axis=3, keepdims=True))
    weights = (weights * (1 / weights.sum(axis=3, keepdims=True))).astype(dtype)
    out = product("bhqk,bhkd->bhqd", weights, v, dtype)
    return out.swapaxes(1, 2), (q, k, v, weights, out, mask, bias)


def _backward(dtype: Any, saved: tuple, d_out: Heads) -> tuple:
    q, k, v, weights, out, mask, bias = saved
    d_out = d_out.swapaxes(1, 2).astype(dtype)
    d_weights = product("bhqd,bhkd->bhqk", d_out, v, dtype)
    # The softmax's gradient needs the weighted mean of d_weights. It equals the sum of d_out * out,
    # whose rows have a head's size and not the sequence's length.
    d_scores = weights * (d_weights - (d_out * out).sum(axis=3, keepdims=True))
    if mask is not None:  # a row that is masked whole has even weights, whatever its scores
        d_scores = jnp.where(mask, d_scores, 0)
    d_bias = None if bias is None else d_scores.sum(axis=0)
    d_q = product("bhqk,bhkd->bhqd", d_scores, k, dtype) * q.shape[-1] ** -0.5
    d_k = product("bhqk,bhqd->bhkd", d_scores, q, dtype)
    d_v = product("bhqk,bhqd->bhkd", weights, d_out, dtype)
    return d_q.swapaxes(1, 2), d_k.swapaxes(1, 2), d_v.swapaxes(1, 2), None, d_bias


_attend.defvjp(_forward, _backward)
