"""ONNX, translated from the jaxpr of the model's own code.

jax2onnx would do this, but it pins an old Orbax. The models need only two dozen primitives.
"""

import functools
import json
import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import numpy as np
from jax.extend import core

from vit_jax.exporting import Servable
from vit_jax.fast.layers import is_usual_layer_norm
from vit_jax.system.errors import UserError, explaining

try:
    import onnx
    import onnxruntime
except ImportError:
    raise UserError(
        "ONNX export needs this package's `onnx` extra: pip install onnx onnxruntime, or set "
        "VIT_JAX_EXTRAS=onnx for launch/run.sh."
    ) from None

OPSET = 17
_BATCH = 1_000_003  # stands for any batch size; a symbolic one would turn slices into gathers
_MAX_BYTES = 2**31 - 2**24  # of one protocol buffer
_ELEMENTWISE = {
    **{name: name.title() for name in ("add", "sub", "mul", "div", "max", "neg", "exp", "erf")},
    **{
        "min": "Min",
        "sin": "Sin",
        "logistic": "Sigmoid",
        "tanh": "Tanh",
        "sqrt": "Sqrt",
        "stop_gradient": "Identity",
        "copy": "Identity",
    },
}


class _Value(NamedTuple):
    name: str
    is_whole: bool = True  # False: axes of length 1 still stand for a broadcast


def existing(path: Path) -> dict[Path, bool]:
    """The producer's name is among a file's first fields."""
    if not path.is_file():
        return {path: False} if path.exists() else {}
    with path.open("rb") as file:
        return {path: b"\x12\x07vit_jax" in file.read(16)}


def write(path: Path, servable: Servable) -> None:
    if sum(leaf.nbytes for leaf in jax.tree.leaves(servable.variables)) > _MAX_BYTES:
        raise UserError("An ONNX file holds at most 2 GiB of weights. Use --format=stablehlo.")
    card = servable.card
    images = jax.ShapeDtypeStruct((_BATCH, *card.preprocessing.shape), np.uint8)
    serve, graph = servable.function(), _Graph()
    with nn.intercept_methods(_marking_layer_norms):
        traced = jax.make_jaxpr(serve)(images)
    for name, value in zip(servable.outputs, graph.call(traced, [_Value("images")]), strict=True):
        graph.nodes.append(onnx.helper.make_node("Identity", [value.name], [name]))

    def port(name: str, aval: Any) -> Any:
        kind = onnx.helper.np_dtype_to_tensor_dtype(aval.dtype)
        return onnx.helper.make_tensor_value_info(name, kind, ["batch", *aval.shape[1:]])

    inputs = [port("images", traced.in_avals[0])]
    outputs = list(map(port, servable.outputs, traced.out_avals))
    model = onnx.helper.make_model_gen_version(
        onnx.helper.make_graph(graph.nodes, card.model.title, inputs, outputs, graph.constants),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        producer_name="vit_jax",
    )
    onnx.helper.set_model_props(model, {k: json.dumps(v) for k, v in servable.metadata().items()})
    path.write_bytes(model.SerializeToString())
    onnx.checker.check_model(path)


def run(path: Path, images: np.ndarray, servable: Servable) -> Sequence[np.ndarray]:
    """Returns the logits and the features, from onnxruntime."""
    with explaining("The ONNX export does not run, so it was not kept"):
        session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
        return session.run(servable.outputs[1:], {"images": images})


def _marking_layer_norms(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    """ONNX has an operator for the usual LayerNorm, which `_Graph` recognises by this name."""
    layer = context.module
    if not is_usual_layer_norm(layer, *args, **kwargs):
        return call(*args, **kwargs)

    def layer_normalization(x: Any, scale: Any, bias: Any, epsilon: Any) -> jax.Array:
        return x  # `_Graph` writes the operator, and reads only the shape from here

    scale, bias = (layer.get_variable("params", name) for name in ("scale", "bias"))
    return jax.jit(layer_normalization)(args[0], scale, bias, layer.epsilon)


class _Graph:
    """Walks a jaxpr. A value is a `_Value` if it depends on the images, and else an array.

    A method named after a primitive translates it, given its equation and its inputs' names.
    """

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []

    def call(self, closed: Any, arguments: Sequence[Any]) -> list[Any]:
        jaxpr = closed.jaxpr
        values = dict(
            zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True)
        )

        def read(variables: Sequence[Any]) -> list[Any]:
            return [v.val if isinstance(v, core.Literal) else values[v] for v in variables]

        for equation in jaxpr.eqns:
            values.update(
                zip(equation.outvars, self._translate(equation, read(equation.invars)), strict=True)
            )
        return read(jaxpr.outvars)

    def _translate(self, equation: Any, inputs: list[Any]) -> list[Any]:
        name, params = equation.primitive.name, equation.params
        if params.get("name") == "layer_normalization":
            names = map(self._name, inputs[:3])
            return [_Value(self._node("LayerNormalization", *names, epsilon=float(inputs[3])))]
        if inner := params.get("jaxpr") or params.get("call_jaxpr"):
            return self.call(inner, inputs)
        shape = equation.outvars[0].aval.shape
        grows = name == "broadcast_in_dim" and math.prod(shape) > equation.invars[0].aval.size
        if not grows and not any(isinstance(x, _Value) for x in inputs):
            result = equation.primitive.bind(*inputs, **params)
            return result if equation.primitive.multiple_results else [result]

        if name == "broadcast_in_dim":  # ONNX broadcasts by itself, so only the axes are added
            axes = [n for n in range(len(shape)) if n not in params["broadcast_dimensions"]]
            x = self._name(inputs[0])
            return [_Value(self._node("Unsqueeze", x, self._integers(axes)) if axes else x, False)]
        if name in _ELEMENTWISE:
            pairs = zip(inputs, equation.invars, strict=True)
            is_whole = any(getattr(x, "is_whole", True) and v.aval.shape == shape for x, v in pairs)
            return [_Value(self._node(_ELEMENTWISE[name], *map(self._name, inputs)), is_whole)]
        if not hasattr(self, name):
            raise UserError(
                f"ONNX export does not know the operation {name}. Use --format=stablehlo."
            )
        return [_Value(getattr(self, name)(equation, *map(self._whole, inputs, equation.invars)))]

    def convert_element_type(self, equation: Any, x: str) -> str:
        return self._node(
            "Cast", x, to=onnx.helper.np_dtype_to_tensor_dtype(equation.params["new_dtype"])
        )

    def rsqrt(self, equation: Any, x: str) -> str:
        return self._node("Reciprocal", self._node("Sqrt", x))

    def square(self, equation: Any, x: str) -> str:
        return self._node("Mul", x, x)

    def integer_pow(self, equation: Any, x: str) -> str:
        return self._node("Pow", x, self._name(np.float32(equation.params["y"])))

    def reduce_sum(self, equation: Any, x: str) -> str:
        return self._node("ReduceSum", x, self._integers(equation.params["axes"]), keepdims=0)

    def reduce_max(self, equation: Any, x: str) -> str:
        return self._node("ReduceMax", x, axes=equation.params["axes"], keepdims=0)

    def reshape(self, equation: Any, x: str) -> str:
        return self._node("Reshape", x, self._shape(equation.outvars[0].aval.shape))

    squeeze = reshape

    def transpose(self, equation: Any, x: str) -> str:
        return self._node("Transpose", x, perm=equation.params["permutation"])

    def concatenate(self, equation: Any, *parts: str) -> str:
        return self._node("Concat", *parts, axis=equation.params["dimension"])

    def slice(self, equation: Any, x: str) -> str:
        params, starts = equation.params, equation.params["start_indices"]
        stops = [2**62 if n == _BATCH else n for n in params["limit_indices"]]
        bounds = starts, stops, range(len(starts)), params["strides"] or [1] * len(starts)
        return self._node("Slice", x, *map(self._integers, bounds))

    def rev(self, equation: Any, x: str) -> str:
        axes = equation.params["dimensions"]
        bounds = [-1] * len(axes), [-(2**62)] * len(axes), axes, [-1] * len(axes)
        return self._node("Slice", x, *map(self._integers, bounds))

    def pad(self, equation: Any, x: str, value: str) -> str:
        before, after, _ = zip(*equation.params["padding_config"], strict=True)
        return self._node("Pad", x, self._integers(before + after), value)

    def dot_general(self, equation: Any, left: str, right: str) -> str:
        (left_summed, right_summed), (left_batch, right_batch) = equation.params[
            "dimension_numbers"
        ]
        left_free, right_free = (
            [n for n in range(variable.aval.ndim) if n not in (*summed, *batch)]
            for variable, summed, batch in zip(
                equation.invars, *equation.params["dimension_numbers"], strict=True
            )
        )
        return self._node(
            "MatMul",
            self._permuted(left, [*left_batch, *left_free, *left_summed]),
            self._permuted(right, [*right_batch, *right_summed, *right_free]),
        )

    def conv_general_dilated(self, equation: Any, x: str, kernel: str) -> str:
        kernel, params = self._permuted(kernel, [3, 2, 0, 1]), equation.params
        return self._channels_first(
            "Conv",
            x,
            kernel,
            pads=params["padding"],
            strides=params["window_strides"],
            dilations=params["rhs_dilation"],
            group=params["feature_group_count"],
        )

    def reduce_window_max(self, equation: Any, x: str) -> str:
        names = {
            "pads": "padding",
            "strides": "window_strides",
            "kernel_shape": "window_dimensions",
        }
        return self._channels_first(
            "MaxPool", x, **{k: equation.params[v][1:3] for k, v in names.items()}
        )

    def _channels_first(
        self, operator: str, x: str, *more: str, pads: Any, **attributes: Any
    ) -> str:
        pads = np.transpose(pads).ravel().tolist()
        y = self._node(operator, self._permuted(x, [0, 3, 1, 2]), *more, pads=pads, **attributes)
        return self._permuted(y, [0, 2, 3, 1])

    def _permuted(self, x: str, order: list[int]) -> str:
        return x if order == sorted(order) else self._node("Transpose", x, perm=order)

    def _whole(self, value: Any, variable: Any) -> str:
        if getattr(value, "is_whole", True):
            return self._name(value)
        return self._node("Expand", value.name, self._shape(variable.aval.shape))

    def _shape(self, shape: Sequence[Any]) -> str:
        known = [-1 if n and n % _BATCH == 0 else n for n in shape]
        sizes = [
            self._batch if n == _BATCH else self._integers([k])
            for n, k in zip(shape, known, strict=True)
        ]
        return self._node("Concat", *sizes, axis=0)

    @functools.cached_property
    def _batch(self) -> str:
        return self._node("Shape", "images", end=1)

    def _integers(self, values: Any) -> str:
        return self._constant(np.array(values, np.int64))

    def _name(self, value: Any) -> str:
        if isinstance(value, _Value):
            return value.name
        return self._constant(np.asarray(value, np.float32))

    def _constant(self, array: np.ndarray) -> str:
        self.constants.append(onnx.numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def _node(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}{len(self.nodes)}"
        self.nodes.append(onnx.helper.make_node(operator, inputs, [name], **attributes))
        return name
