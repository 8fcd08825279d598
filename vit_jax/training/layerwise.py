"""A learning rate for each depth: layer-wise decay, and frozen parameters."""

from flax import traverse_util

from vit_jax.config.schema import FinetuneConfig
from vit_jax.models.family import Layout
from vit_jax.models.tracing import Path, Tree, is_inside


def rate_factor(path: Path, layout: Layout, config: FinetuneConfig) -> float:
    """1 for the head, times `layer_decay` for each block below it. 0 marks a frozen parameter."""
    levels = [layout.top, *([block] for block in reversed(layout.blocks))]
    depths = (n for n, level in enumerate(levels) if any(is_inside(path, x) for x in level))
    depth = next(depths, len(levels))
    is_frozen = path in layout.fixed or (config.layers is not None and depth > config.layers)
    return 0.0 if is_frozen else config.layer_decay**depth


def split(params: Tree, layout: Layout, config: FinetuneConfig) -> tuple[Tree, Tree]:
    """Returns the parameters that train, and the frozen ones."""
    flat = traverse_util.flatten_dict(params)
    trained = {path: x for path, x in flat.items() if rate_factor(path, layout, config)}
    frozen = {path: x for path, x in flat.items() if path not in trained}
    return traverse_util.unflatten_dict(trained), traverse_util.unflatten_dict(frozen)


def merge(*trees: Tree) -> Tree:
    """Undoes `split`."""
    flat = {path: x for tree in trees for path, x in traverse_util.flatten_dict(tree).items()}
    return traverse_util.unflatten_dict(flat)
