"""Gives the channels between convolutions similar ranges, and leaves the function as it is.

All channels of a tensor share one int8 scale, so a single large one would flatten the others. ReLU,
max pooling and sums let a factor pass, so the layers on either side can take it up (Nagel et al.,
2019; Xiao et al., 2023).
"""

import numpy as np
import onnx
from scipy.cluster.hierarchy import DisjointSet

from vit_jax.exporting.onnx.layers import Convolution, convolutions, store, values

_PASSING = ("Relu", "MaxPool", "Add")
_SHARE = 0.7  # of the unevenness that moves into the next layer's weights
_FAINTEST = 0.02  # of the largest channel; one that is nearly dead is not blown up further


def equalize(model: onnx.ModelProto, pixels: np.ndarray) -> None:
    layers = convolutions(model.graph)
    groups = _linked_tensors(model.graph, layers)
    largest: dict[str, np.ndarray] = {}
    read = [x.node.input[0] for x in layers if any(x.node.input[0] in group for group in groups)]
    for found in values(model, read, pixels):
        for name, x in found.items():
            largest[name] = np.maximum(largest.get(name, 0), np.abs(x).max(axis=(0, 2, 3)))
    for group in groups:
        readers = [layer for layer in layers if layer.node.input[0] in group]
        factors = _factors(np.max([largest[x.node.input[0]] for x in readers], axis=0), readers)
        for layer in readers:
            shape = (-1, 1, 1, 1) if layer.is_depthwise else (1, -1, 1, 1)
            layer.kernel = layer.kernel * factors.reshape(shape)
        for layer in (layer for layer in layers if layer.node.output[0] in group):
            layer.kernel = layer.kernel / factors[:, None, None, None]
            layer.bias = layer.bias / factors
    store(model.graph, layers)


def _factors(ranges: np.ndarray, readers: list[Convolution]) -> np.ndarray:
    """A depthwise layer has a scale for each channel, so it takes any factor without harm."""
    ranges = ranges.clip(max(_FAINTEST * ranges.max(), 1e-12))
    kernels = [np.abs(layer.kernel) for layer in readers if not layer.is_depthwise]
    if not kernels:
        return ranges
    relative = [
        (x / x.max(axis=(1, 2, 3), keepdims=True).clip(1e-12)).max((0, 2, 3)) for x in kernels
    ]
    return ranges**_SHARE / np.max(relative, axis=0).clip(1e-3) ** (1 - _SHARE)


def _linked_tensors(graph: onnx.GraphProto, layers: list[Convolution]) -> list[set[str]]:
    """Sets of tensors that must share their factors, and that only convolutions make and read."""
    usable = {x.node.name for x in layers if x.is_depthwise or x.attribute("group") == 1}
    links = DisjointSet(name for node in graph.node for name in (*node.input, *node.output))
    fixed = {x.name for x in (*graph.input, *graph.output, *graph.initializer)}
    for node in graph.node:
        if node.op_type in _PASSING:
            for name in node.input:
                links.merge(name, node.output[0])
        elif node.name not in usable:
            fixed |= {*node.input, *node.output}
    widths = {x.node.output[0]: len(x.kernel) for x in layers}  # a sum might broadcast
    free = [group for group in links.subsets() if not group & fixed]
    return [group for group in free if len({widths[x] for x in group & widths.keys()}) == 1]
