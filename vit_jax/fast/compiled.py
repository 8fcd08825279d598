"""Layers as the C kernels compute them, each with its gradients.

Each layer also names the plain function that it equals. Second derivatives, such as a gradient
penalty needs, are taken from that function.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jaxtyping import Array, Float

from vit_jax.fast import winograd
from vit_jax.fast.native import Kernels
from vit_jax.models import layers
from vit_jax.models.layers import FeatureMap, Pair
from vit_jax.models.transformer import Bias, Heads, attention_weights

Rows = Float[Array, "rows _width"]

COSTLY = "costly"  # the name of the values that are better stored than recomputed

_SKIPPED = (0,)  # the shape of a result that is not wanted
_FILTERS_COST = 30  # transforming a filter takes about as long as its products with so many tiles


def _layer(plain: Callable, forward: Callable, backward: Callable) -> Callable[..., Array]:
    """Returns `plain`, computed by kernels.

    Args:
      forward: takes the inputs, and returns the output and then anything that `backward` needs.
      backward: takes the inputs, those results, the output's gradient and the shapes of the
        inputs' gradients, and returns these. One that is not needed has the shape `_SKIPPED`.
    """

    @jax.custom_jvp
    def results(*inputs: Any) -> tuple:
        return tuple(forward(*inputs))

    @results.defjvp
    def _(inputs: tuple, tangents: tuple) -> tuple:
        y, *saved = results(*inputs)
        return (y, *saved), (jax.jvp(plain, inputs, tangents)[1], *map(jnp.zeros_like, saved))

    def with_residuals(*primals: Any) -> tuple:
        inputs = jax.custom_derivatives.custom_vjp_primal_tree_values(primals)
        y, *saved = results(*inputs)
        # An empty array's shape says which gradients are needed. The residuals' structure cannot,
        # because JAX keeps only one for all calls that share a trace.
        needs = jnp.zeros((0, *(int(x is not None and x.perturbed) for x in primals)))
        return y, (inputs, checkpoint_name(saved, COSTLY), needs)

    def gradients(residuals: tuple, dy: Array) -> tuple:
        inputs, saved, needs = residuals
        if isinstance(dy, jax.custom_derivatives.SymbolicZero):  # the loss ignores this layer
            return (None,) * len(inputs)
        wanted = {n for n, is_needed in enumerate(needs.shape[1:]) if is_needed}
        shapes = [x.shape if n in wanted else _SKIPPED for n, x in enumerate(inputs)]

        def chosen(grads: Sequence[Array]) -> tuple:
            return tuple(grads[n] if n in wanted else None for n in range(len(shapes)))

        def by_plain(inputs: tuple, saved: list, dy: Array) -> tuple:
            return chosen(jax.vjp(plain, *inputs)[1](dy))

        by_kernels = jax.custom_jvp(lambda *given: chosen(backward(*given, shapes)))
        by_kernels.defjvp(functools.partial(jax.jvp, by_plain))
        return by_kernels(inputs, saved, dy)

    layer = jax.custom_vjp(lambda *inputs: results(*inputs)[0])
    layer.defvjp(with_residuals, gradients, symbolic_zeros=True)
    return layer


@functools.partial(jax.jit, static_argnums=0)
def dense(kernels: Kernels, x: Rows, kernel: Array, bias: Array | None = None) -> Rows:
    def plain(x: Rows, kernel: Array, bias: Array | None) -> Rows:
        return x @ kernel if bias is None else x @ kernel + bias[None]

    def forward(*inputs: Array) -> Sequence[Array]:
        return kernels.call("dense", inputs, [(len(x), kernel.shape[1])], [False])

    def backward(inputs: tuple, _: list, dy: Rows, shapes: list) -> tuple:
        x, kernel, _ = inputs
        return (
            *kernels.call("dense", [dy, kernel], [x.shape], options=[True]),
            *kernels.call("dense_gradients", [x, dy], [kernel.shape, shapes[2]]),
        )

    return _layer(plain, forward, backward)(x, kernel, bias)


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def convolve(
    kernels: Kernels, x: FeatureMap, kernel: Array, stride: int, pads: Sequence[Pair]
) -> FeatureMap:
    """Convolves by im2col, with the same stride on both axes."""
    plain = functools.partial(_plain_convolution, stride, pads)
    options = stride, pads[0][0], pads[1][0]

    def forward(*inputs: Array) -> Sequence[Array]:
        return kernels.call("convolve", inputs, [jax.eval_shape(plain, *inputs).shape], options)

    def backward(inputs: tuple, _: list, dy: FeatureMap, shapes: list) -> Sequence[Array]:
        return kernels.call("convolution_gradients", [*inputs, dy], shapes, options)

    return _layer(plain, forward, backward)(x, kernel)


@functools.partial(jax.jit, static_argnums=(0, 3, 4))
def winograd_convolve(
    kernels: Kernels, x: FeatureMap, kernel: Array, pads: Pair, pools: bool = False
) -> FeatureMap:
    """Stands in for `winograd.convolve`, with the size of tile that takes the fewest products.

    Args:
      pools: whether 2x2 max pooling follows in the same kernel. The sides must then be even.
    """

    def products(pixels: int) -> int:
        tiles = len(x) * math.ceil(x.shape[1] / pixels) * math.ceil(x.shape[2] / pixels)
        return (tiles + _FILTERS_COST) * (pixels + len(kernel) - 1) ** 2

    matrices = winograd.matrices(len(kernel), min((2, 3, 4), key=products))
    shape = len(x), x.shape[1] >> pools, x.shape[2] >> pools, kernel.shape[3]

    def plain(x: FeatureMap, kernel: Array) -> FeatureMap:
        y = _plain_convolution(1, (pads, pads), x, kernel)
        return _plain_max_pool(y) if pools else y

    def forward(*inputs: Array) -> Sequence[Array]:
        return kernels.call("winograd", [*inputs, *matrices], [shape] * (1 + pools), pads[:1])

    def backward(inputs: tuple, corners: list, dy: FeatureMap, shapes: list) -> Sequence[Array]:
        arrays = [*inputs, *matrices, dy, *corners]
        return kernels.call("winograd_gradients", arrays, shapes, pads[:1])

    return _layer(plain, forward, backward)(x, kernel)


def _plain_convolution(stride: int, pads: Sequence[Pair], x: FeatureMap, kernel: Array) -> Array:
    layout = "NHWC", "HWIO", "NHWC"
    return lax.conv_general_dilated(x, kernel, (stride, stride), pads, dimension_numbers=layout)


@functools.partial(jax.jit, static_argnums=0)
def gelu(kernels: Kernels, x: Array) -> Array:
    def forward(x: Array) -> Sequence[Array]:
        return kernels.call("gelu", [x], [x.shape])

    def backward(inputs: tuple, _: list, dy: Array, shapes: list) -> Sequence[Array]:
        return kernels.call("gelu_gradient", [*inputs, dy], shapes)

    return _layer(layers.gelu, forward, backward)(x)


@functools.partial(jax.jit, static_argnums=0)
def affine_gelu(kernels: Kernels, x: FeatureMap, scale: Array, bias: Array) -> FeatureMap:
    """Computes GELU after a scale and a bias for each channel, such as BatchNorm's."""

    def plain(x: Rows, scale: Array, bias: Array) -> Rows:
        return layers.gelu(x * scale[None] + bias[None])

    def forward(*inputs: Array) -> Sequence[Array]:
        return kernels.call("affine_gelu", inputs, [inputs[0].shape])

    def backward(inputs: tuple, _: list, dy: Rows, shapes: list) -> tuple:
        dx, sums = kernels.call("affine_gelu_gradients", [*inputs, dy], [dy.shape, (2, len(bias))])
        return dx, sums[1], sums[0]

    return _layer(plain, forward, backward)(x.reshape(-1, len(bias)), scale, bias).reshape(x.shape)


@functools.partial(jax.jit, static_argnums=0)
def max_pool(kernels: Kernels, x: FeatureMap) -> FeatureMap:
    """Computes 2x2 max pooling."""
    batch, rows, columns, channels = len(x), x.shape[1] // 2, x.shape[2] // 2, x.shape[3]

    def forward(x: FeatureMap) -> Sequence[Array]:
        return kernels.call("max_pool", [x], [(batch, rows, columns, channels)] * 2)

    def backward(_: tuple, saved: list, dy: FeatureMap, shapes: list) -> Sequence[Array]:
        return kernels.call("max_pool_gradient", [*saved, dy], shapes)

    return _layer(_plain_max_pool, forward, backward)(x[:, : 2 * rows, : 2 * columns])


def _plain_max_pool(x: FeatureMap) -> FeatureMap:
    return x.reshape(len(x), x.shape[1] // 2, 2, x.shape[2] // 2, 2, -1).max(axis=(2, 4))


@functools.partial(jax.jit, static_argnums=0)
def attend(kernels: Kernels, query: Heads, key: Heads, value: Heads, bias: Bias | None) -> Heads:
    """Stands in for `Attention.attend` without a mask."""
    batch, queries, heads, _ = query.shape

    def plain(query: Heads, key: Heads, value: Heads, bias: Bias | None) -> Heads:
        return jnp.einsum("bhqk,bkhd->bqhd", attention_weights(query, key, None, bias), value)

    def forward(*inputs: Array) -> tuple:
        y, log_sums = kernels.call("attend", inputs, [query.shape, (batch, heads, queries)])
        return y, y, log_sums

    def backward(inputs: tuple, saved: list, dy: Heads, shapes: list) -> Sequence[Array]:
        shapes = [query.shape, key.shape, value.shape, shapes[3]]
        return kernels.call("attention_gradients", [*inputs[:3], *saved, dy, inputs[3]], shapes)

    if bias is not None:
        bias = jnp.broadcast_to(bias, (heads, queries, key.shape[1]))
    return _layer(plain, forward, backward)(query, key, value, bias)


@functools.partial(jax.jit, static_argnums=(0, 4))
def layer_norm(kernels: Kernels, x: Rows, scale: Array, bias: Array, epsilon: float) -> Rows:
    def plain(x: Rows, scale: Array, bias: Array) -> Rows:
        x = x - x.mean(axis=1, keepdims=True)
        unit = x * lax.rsqrt(jnp.square(x).mean(axis=1, keepdims=True) + epsilon)
        return unit * scale[None] + bias[None]

    def forward(*inputs: Array) -> Sequence[Array]:
        return kernels.call("layer_norm", [*inputs, jnp.array(epsilon)], [x.shape, (len(x), 2)])

    def backward(inputs: tuple, saved: list, dy: Rows, _: list) -> Sequence[Array]:
        shapes = [x.shape for x in inputs]
        return kernels.call("layer_norm_gradients", [*inputs[:2], *saved, dy], shapes)

    return _layer(plain, forward, backward)(x, scale, bias)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def channel_sums(kernels: Kernels | None, a: FeatureMap, b: FeatureMap) -> Array:
    """Returns the sums of `a` and of `a * b` for each channel, as two rows."""
    if kernels is None:
        return _channel_sums(a, b)
    rows = [x.reshape(-1, a.shape[-1]) for x in (a, b)]
    return kernels.call("column_sums", rows, [(2, a.shape[-1])])[0]


def _channel_sums(a: FeatureMap, b: FeatureMap) -> Array:
    return jnp.stack([a.sum((0, 1, 2)), (a * b).sum((0, 1, 2))])


@channel_sums.defjvp
def _(kernels: Kernels | None, inputs: tuple, tangents: tuple) -> tuple[Array, Array]:
    return channel_sums(kernels, *inputs), jax.jvp(_channel_sums, inputs, tangents)[1]
