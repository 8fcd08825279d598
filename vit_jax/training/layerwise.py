"""A learning rate for each depth: layer-wise decay, and frozen early layers."""

import re

import jax

from vit_jax.config.schema import FinetuneConfig
from vit_jax.training.state import Tree

_BLOCK = re.compile(r"(?:block|stage)(\d+)(?:_(\d+))?")
_AFTER_THE_BLOCKS = re.compile(r"head/|backbone/(pre_logits|encoder/norm)/")


def rate_factors(params: Tree, config: FinetuneConfig) -> Tree:
    """1 for the head, times `layer_decay` for each block below it. 0 marks a frozen parameter."""

    def name(path: tuple) -> str:
        return jax.tree_util.keystr(path, simple=True, separator="/")

    def block(path: tuple) -> tuple[int, ...]:
        match = _BLOCK.search(name(path))
        return tuple(int(number or 0) for number in match.groups()) if match else ()

    from_the_top = sorted({block(path) for path, _ in jax.tree.leaves_with_path(params)} | {()})[
        ::-1
    ]

    def factor(path: tuple, _: jax.Array) -> float:
        depth = 0 if _AFTER_THE_BLOCKS.match(name(path)) else 1 + from_the_top.index(block(path))
        return config.layer_decay**depth if config.layers is None or depth <= config.layers else 0.0

    return jax.tree.map_with_path(factor, params)


def with_frozen(params: Tree, config: FinetuneConfig) -> Tree:
    """Cuts the frozen parameters out of the backward pass, so that it ends where they begin."""
    factors = rate_factors(params, config)
    return jax.tree.map(lambda x, rate: x if rate else jax.lax.stop_gradient(x), params, factors)
