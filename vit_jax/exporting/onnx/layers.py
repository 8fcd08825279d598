"""The convolutions of a finished ONNX graph: their weights, and the values that reach them."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx

from vit_jax.exporting.onnx import session
from vit_jax.exporting.onnx.graph import needed
from vit_jax.system import runtime

AT_ONCE = 4  # images, because every layer's output is kept


@dataclasses.dataclass
class Convolution:
    """Change `kernel` and `bias`, and then call `store`."""

    node: onnx.NodeProto
    kernel: np.ndarray  # [outputs, inputs of one group, rows, columns]
    bias: np.ndarray

    def attribute(self, name: str) -> Any:
        return onnx.helper.get_node_attr_value(self.node, name)

    @property
    def is_depthwise(self) -> bool:
        return self.kernel.shape[:2] == (self.attribute("group"), 1)


def convolutions(graph: onnx.GraphProto) -> list[Convolution]:
    """Those over two axes, with fixed weights."""
    constants, found = {constant.name: constant for constant in graph.initializer}, []
    for node in graph.node:
        if node.op_type == "Conv" and all(name in constants for name in node.input[1:]):
            kernel, *bias = (onnx.numpy_helper.to_array(constants[x]) for x in node.input[1:])
            if kernel.ndim == 4:
                found.append(Convolution(node, kernel, bias[0] if bias else np.zeros(len(kernel))))
    return found


def store(graph: onnx.GraphProto, layers: Sequence[Convolution]) -> None:
    constants = {constant.name: constant for constant in graph.initializer}
    for layer in layers:
        layer.node.input[1:] = names = [f"{layer.node.name}/{x}" for x in ("kernel", "bias")]
        for name, x in zip(names, (layer.kernel, layer.bias), strict=True):
            constants[name] = onnx.numpy_helper.from_array(x.astype(np.float32), name)
    used = {name for node in graph.node for name in node.input}
    kept = onnx.GraphProto(initializer=[x for name, x in constants.items() if name in used])
    del graph.initializer[:]
    graph.initializer.extend(kept.initializer)


def values(model: onnx.ModelProto, names: Sequence[str], pixels: np.ndarray) -> Iterator[dict]:
    """The named tensors, for a few images at a time."""
    if not (names := [*dict.fromkeys(names)]):
        return
    graph, outputs = model.graph, [onnx.ValueInfoProto(name=name) for name in names]
    part = onnx.helper.make_graph(
        needed(graph.node, names), "part", graph.input, outputs, graph.initializer
    )
    versions = {"ir_version": model.ir_version, "opset_imports": model.opset_import}
    running = session(onnx.helper.make_model(part, **versions).SerializeToString(), runtime.cores())
    for images in np.split(pixels, range(AT_ONCE, len(pixels), AT_ONCE)):
        yield dict(zip(names, running.run(names, {"images": images}), strict=True))
