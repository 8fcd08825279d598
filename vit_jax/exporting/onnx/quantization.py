"""Smaller weights. Each function reads a float32 file, and returns a new graph."""

import contextlib
import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import threadpoolctl
from onnxruntime import quantization

from vit_jax.exporting.onnx import equalizing, layers, rounding

_LEAST = 1024  # numbers in a constant that is worth halving
_TOP = 64  # of a weight, under `reduce_range`


def float16(path: Path) -> onnx.GraphProto:
    """Only the stored weights are halved. Runtimes widen them on loading, so nothing overflows."""
    graph, casts = onnx.load(path).graph, []
    for constant in graph.initializer:
        x, name = onnx.numpy_helper.to_array(constant), constant.name
        if x.dtype == np.float32 and x.size >= _LEAST and np.abs(x).max() < np.finfo("f2").max:
            constant.CopyFrom(onnx.numpy_helper.from_array(x.astype(np.float16), f"{name}_half"))
            casts.append(
                onnx.helper.make_node("Cast", [constant.name], [name], to=onnx.TensorProto.FLOAT)
            )
    nodes = [*casts, *graph.node]
    return onnx.helper.make_graph(nodes, graph.name, graph.input, graph.output, graph.initializer)


def int8(path: Path, pixels: np.ndarray) -> onnx.GraphProto:
    """Eight bits for the weights, with a scale for each filter, and for the values that they meet.

    The weights use only seven of them, because x86 CPUs without VNNI overflow on all eight.

    Args:
      pixels: fitted training images, which show the range of each layer's input.
    """
    folded, quantized = path.with_suffix(".folded.onnx"), path.with_suffix(".int8.onnx")
    _fold(path, folded)
    model = onnx.load(folded)
    equalizing.equalize(model, pixels)
    with threadpoolctl.threadpool_limits(1):  # on a busy machine, BLAS threads only spin
        rounding.round_weights(model, pixels, _TOP)
    with _quiet():
        quantization.quantize_static(
            model,
            quantized,
            _Batches(pixels),
            op_types_to_quantize=["Conv", "Relu", "MatMul"],
            per_channel=True,
            reduce_range=True,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=_between_activations(model.graph),
            extra_options={"OpTypesToExcludeOutputQuantization": ["MatMul"]},
        )
    graph = onnx.load(quantized).graph
    folded.unlink()
    quantized.unlink()
    del graph.value_info[:]
    return graph


def _fold(path: Path, out: Path) -> None:
    """Joins each BatchNorm to its convolution, and keeps the channels first between them."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath, options.log_severity_level = str(out), 4
    onnxruntime.InferenceSession(
        path,
        options,
        providers=["CPUExecutionProvider"],
        disabled_optimizers=["MatMulAddFusion"],  # the quantizer fails on the Gemm that it makes
    )


def _between_activations(graph: onnx.GraphProto) -> list[str]:
    """Attention's products have no weights to shrink, and suffer most from rounding."""
    constants = {constant.name for constant in graph.initializer}
    return [x.name for x in graph.node if x.op_type == "MatMul" and x.input[1] not in constants]


class _Batches(quantization.CalibrationDataReader):
    def __init__(self, pixels: np.ndarray) -> None:
        self._parts = iter(np.split(pixels, range(layers.AT_ONCE, len(pixels), layers.AT_ONCE)))

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(({"images": part} for part in self._parts), None)


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """The quantizer gives advice on the root logger, and would add a handler to it."""
    handler = logging.NullHandler()

    def is_from_elsewhere(record: logging.LogRecord) -> bool:
        return "onnxruntime" not in record.pathname

    logging.root.addHandler(handler)
    logging.root.addFilter(is_from_elsewhere)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
        logging.root.removeFilter(is_from_elsewhere)
