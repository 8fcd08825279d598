"""Counts floating-point operations: two for each multiply-add in a product or a convolution."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from vit_jax.storage.card import ModelCard


def image_flops(card: ModelCard, size: tuple[int, int]) -> int:
    """Of the plain model's forward pass, for one image of this size."""
    image = jax.ShapeDtypeStruct((1, *size, card.preprocessing.shape[-1]), "float32")
    return forward_flops(card.network().apply, card.shapes(), image)


def forward_flops(function: Callable[..., Any], *args: Any) -> int:
    return _count(jax.make_jaxpr(function)(*args).jaxpr)


def _count(jaxpr: Any) -> int:
    total = 0
    for equation in jaxpr.eqns:
        if equation.params.get("name") == "_resize":  # of the positions: once a batch, not an image
            continue
        if equation.primitive.name in ("dot_general", "conv_general_dilated"):
            total += 2 * equation.outvars[0].aval.size * _terms(equation)
        inner = sum(map(_count, core.jaxprs_in_params(equation.params)))
        total += inner * equation.params.get("length", 1)
    return total


def _terms(equation: Any) -> int:
    """How many products are summed into each element of the output."""
    left, right = (operand.aval.shape for operand in equation.invars)
    numbers = equation.params["dimension_numbers"]
    if equation.primitive.name == "dot_general":
        return math.prod(left[axis] for axis in numbers[0][0])
    return math.prod(right) // right[numbers.rhs_spec[0]]
