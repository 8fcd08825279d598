"""Rounds convolutions' weights so that their outputs change least (GPTQ: Frantar et al., 2023).

Each weight's error is made up for by the weights that are not rounded yet, as far as their inputs
are correlated, and the bias takes what remains of the mean. Plain rounding can cost a MobileNet a
tenth of its accuracy.
"""

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from vit_jax.exporting.onnx.layers import Convolution, convolutions, store, values

_PLACES = 8  # along each side of a feature map, at which its windows are sampled
_DAMPING = 0.02  # of the mean variance


def round_weights(model: onnx.ModelProto, pixels: np.ndarray, top: int) -> None:
    """Each filter becomes whole multiples of its largest weight over `top`."""
    layers = convolutions(model.graph)
    samples: list[list[np.ndarray]] = [[] for _ in layers]
    for found in values(model, [layer.node.input[0] for layer in layers], pixels):
        for layer, sample in zip(layers, samples, strict=True):
            sample.append(_windows(layer, found[layer.node.input[0]]))
    for layer in layers:
        inputs = np.concatenate(samples.pop(0), axis=1)
        weights = layer.kernel.reshape(len(inputs), -1, inputs.shape[-1]).astype(np.float64)
        mean = inputs.mean(axis=1, keepdims=True)
        inputs -= mean
        result = rounded(weights, inputs.mT @ inputs, top)
        layer.bias = layer.bias + ((weights - result) * mean).sum(axis=-1).ravel()
        layer.kernel = result.reshape(layer.kernel.shape)
    store(model.graph, layers)


def rounded(weights: np.ndarray, covariance: np.ndarray, top: int) -> np.ndarray:
    """A filter's largest weight stays, so that a quantizer finds the same step from it.

    Args:
      weights: [groups, filters, inputs].
      covariance: of the inputs, up to a factor: [groups, inputs, inputs].
    """
    count = weights.shape[-1]
    variance = np.trace(covariance, axis1=1, axis2=2)[:, None, None].astype(np.float64) / count
    damped = covariance / variance.clip(1e-30) + _DAMPING * np.eye(count)
    spread = np.linalg.cholesky(np.linalg.inv(damped))  # [input, an earlier one it makes up for]
    step, largest = np.abs(weights).max(axis=-1).clip(1e-30) / top, np.abs(weights).argmax(axis=-1)
    result, errors = np.empty_like(weights), np.empty_like(weights.mT, order="C")
    for n in range(count):
        wanted = weights[..., n] - (spread[:, n, None, :n] @ errors[:, :n])[:, 0]
        nearest = (wanted / step).round().clip(-top, top) * step
        result[..., n] = np.where(largest == n, weights[..., n], nearest)
        errors[:, n] = (wanted - result[..., n]) / spread[:, n, n, None]
    return result


def _windows(layer: Convolution, x: np.ndarray) -> np.ndarray:
    """Some of what the filters meet: [groups, samples, inputs]."""
    pads, gaps = np.reshape(layer.attribute("pads"), (2, 2)).T, layer.attribute("dilations")
    spans = [(size - 1) * gap + 1 for size, gap in zip(layer.kernel.shape[2:], gaps, strict=True)]
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), *pads]), spans, (2, 3))  # type: ignore[call-overload]
    rows, columns = (
        np.arange(0, count, stride)[:: -(-count // (stride * _PLACES))]
        for count, stride in zip(windows.shape[2:4], layer.attribute("strides"), strict=True)
    )
    windows = windows[:, :, rows[:, None], columns, :: gaps[0], :: gaps[1]]
    shape = -1, layer.attribute("group"), layer.kernel[0].size
    return np.ascontiguousarray(windows.transpose(0, 2, 3, 1, 4, 5).reshape(shape).swapaxes(0, 1))
