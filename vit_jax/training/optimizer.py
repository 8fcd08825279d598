"""The learning-rate schedule, the Optax optimizer, and which layers train at which rate."""

import collections
import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import traverse_util
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from vit_jax.config.schema import Config, FinetuneConfig
from vit_jax.models.family import Layout
from vit_jax.models.tracing import Path, Tree, is_inside
from vit_jax.system import parallel
from vit_jax.system.errors import UserError
from vit_jax.training.lora import with_adapters

_SMALL = 2**16  # numbers in an array


def schedule(config: Config, total_steps: int) -> optax.Schedule:
    """Returns the learning-rate schedule as a share of the peak: a linear warm-up, then a decay."""
    warmup = config.warmup_steps
    if warmup is None or warmup >= total_steps:  # a shortened run shortens its warm-up too
        warmup = int(config.warmup_fraction * total_steps)
    rise = optax.linear_schedule(1 / (warmup + 1), 1.0, max(warmup, 1))
    decay = {
        "cosine": optax.cosine_decay_schedule(1.0, total_steps - warmup),
        "linear": optax.linear_schedule(1.0, 0.0, total_steps - warmup),
        "rsqrt": lambda step: (1 + jnp.maximum(step, 0) / (warmup + 1)) ** -0.5,
    }[config.decay_type]
    return optax.join_schedules([rise, decay], [warmup])


def learning_rates(config: Config, total_steps: int, step: jax.Array) -> dict[str, jax.Array]:
    """Returns the learning rates to log at this step, before layer-wise decay."""
    peaks = {"learning_rate": config.base_lr}
    if config.optimizer.name == "muon":
        peaks["muon_learning_rate"] = config.optimizer.muon_lr
    return {name: peak * schedule(config, total_steps)(step) for name, peak in peaks.items()}  # type: ignore[misc]


def make_optimizer(
    config: Config,
    layout: Layout,
    total_steps: int,
    own: optax.GradientTransformation | None = None,
    mesh: Mesh | None = None,
) -> optax.GradientTransformation:
    """Returns the optimizer: clipping, the update rule, layer-wise decay and the schedule.

    A user's `own` optimizer takes the place of all but the layers' factors and LoRA's adapters.
    The devices of `mesh` share Muon's work, which each of them would otherwise repeat.
    """
    optimizer, finetune = _chain(config, layout, total_steps, own, mesh), config.finetune
    if not finetune.lora:
        return optimizer
    is_adapted = functools.partial(_is_adapted, layout=layout)
    if not any(rate_factor((*path, "kernel"), layout, finetune) for path in layout.adaptable):
        raise UserError(
            "config.finetune.lora finds no pretrained layer to adapt. Give your model a backbone "
            "from vit_jax.create_model, without vit_jax.frozen, and leave out finetune.layers=0."
        )
    return with_adapters(
        optimizer, is_adapted, finetune.lora_rank, finetune.lora_alpha, config.seed
    )


def _chain(
    config: Config,
    layout: Layout,
    total_steps: int,
    own: optax.GradientTransformation | None,
    mesh: Mesh | None,
) -> optax.GradientTransformation:
    def scaled(path: tuple, update: jax.Array) -> jax.Array:
        return update * rate_factor(path, layout, config.finetune)

    by_depth = optax.stateless(lambda updates, _: traverse_util.path_aware_map(scaled, updates))
    if own is not None:
        return optax.named_chain(("rule", _with_plain_keys(own)), ("layers", by_depth))
    clip = config.grad_norm_clip
    return optax.named_chain(
        ("clip", _clipping(clip) if clip else optax.identity()),
        ("rule", _rule(config, layout, mesh)),
        ("layers", by_depth),
        ("schedule", optax.scale_by_schedule(schedule(config, total_steps))),
    )


def global_norm(tree: Tree) -> jax.Array:
    """Returns the L2 norm of all arrays together.

    The small arrays are joined first, because on a GPU each sum is a kernel of its own.
    """
    leaves = jax.tree.leaves(tree)
    small = [x.ravel() for x in leaves if x.size <= _SMALL]
    large = [x for x in leaves if x.size > _SMALL]
    return optax.tree.norm([*large, *([jnp.concatenate(small)] if small else [])])


def _clipping(limit: float) -> optax.GradientTransformation:
    """Returns `optax.clip_by_global_norm`, on the same norm that the step logs."""
    return optax.stateless(
        lambda grads, _: optax.tree.scale(limit / jnp.maximum(global_norm(grads), limit), grads)
    )


def _with_plain_keys(inner: optax.GradientTransformation) -> optax.GradientTransformation:
    """Wraps an optimizer so that its state holds random keys as integers, for checkpoints."""

    def is_key(x: jax.Array) -> bool:
        return hasattr(x, "dtype") and jax.dtypes.issubdtype(x.dtype, jax.dtypes.prng_key)

    def unwrapped(state: Tree) -> Tree:
        return jax.tree.map(lambda x: jax.random.key_data(x) if is_key(x) else x, state)

    def update(updates: Tree, state: Tree, params: Tree = None) -> tuple[Tree, Tree]:
        state = jax.tree.map(
            lambda x, like: jax.random.wrap_key_data(x) if is_key(like) else x,
            state,
            jax.eval_shape(inner.init, params),
        )
        updates, state = inner.update(updates, state, params)
        return updates, unwrapped(state)

    return optax.GradientTransformation(lambda params: unwrapped(inner.init(params)), update)


def _rule(config: Config, layout: Layout, mesh: Mesh | None) -> optax.GradientTransformation:
    options, rate, decay = config.optimizer, config.base_lr, config.weight_decay
    mask = _kernels if options.decay_mask == "kernels" else None
    penalty = optax.add_decayed_weights(decay, mask)  # SGD and Adam decay through the gradient
    match options.name:
        case "sgd":
            return optax.chain(penalty, optax.sgd(rate, options.momentum, nesterov=True))
        case "adam":
            return optax.chain(penalty, optax.adam(rate, options.momentum, options.beta2))
        case "adamw":
            return optax.adamw(rate, options.momentum, options.beta2, weight_decay=decay, mask=mask)
    muon = optax.chain(
        _orthogonalizing(options.muon_steps, options.momentum, mesh),
        optax.stateless_with_tree_map(lambda u, _: u * max(1, u.shape[-1] ** 2 / u.size) ** 0.5),
        optax.add_decayed_weights(decay),
        optax.scale(-options.muon_lr),
    )
    adamw = optax.adamw(rate, b2=options.beta2, weight_decay=decay, mask=mask)
    return optax.partition({"muon": muon, "adamw": adamw}, functools.partial(_muon_labels, layout))


def _kernels(params: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


def _muon_labels(layout: Layout, params: Tree) -> Tree:
    """Returns the label `muon` or `adamw` for each parameter.

    Muon (Jordan et al., 2024) suits the hidden matrices, but not the first layer or the last.
    """

    def label(path: tuple, _: jax.Array) -> str:
        is_hidden = path[-1] == "kernel" and path[:-1] not in (layout.embedding, layout.head)
        return "muon" if is_hidden else "adamw"

    return traverse_util.path_aware_map(label, params)


def _orthogonalizing(
    steps: int, momentum: float, mesh: Mesh | None
) -> optax.GradientTransformation:
    """Returns `optax.contrib.scale_by_muon`, applied to all kernels of one shape at once.

    Its iteration takes many small products, which cost far less in stacks. A convolution's kernel
    counts as a matrix with one column for each filter.
    """
    axes = optax.contrib.MuonDimensionNumbers(reduction_axis=1, output_axis=2)
    muon = optax.contrib.scale_by_muon(
        ns_steps=steps,
        beta=momentum,
        weight_dimension_numbers=lambda stacks: [axes] * len(stacks),
    )

    def update(updates: Tree, state: Any, params: Tree = None) -> tuple[Tree, Any]:
        kernels, structure = jax.tree.flatten(updates)
        alike = collections.defaultdict(list)  # the kernels' numbers, by their shape
        for number, kernel in enumerate(kernels):
            alike[kernel.size // kernel.shape[-1], kernel.shape[-1]].append(number)

        def stacked(tree: Tree) -> list[jax.Array]:
            leaves = jax.tree.leaves(tree)
            return [jnp.stack([leaves[n].reshape(shape) for n in alike[shape]]) for shape in alike]

        def unstacked(stacks: Any) -> Tree:
            found = {
                n: x[row]
                for x, group in zip(stacks, alike.values(), strict=True)
                for row, n in enumerate(group)
            }
            return jax.tree.unflatten(
                structure, [found[n].reshape(x.shape) for n, x in enumerate(kernels)]
            )

        grads, mu = (_shared_out(stacked(tree), mesh) for tree in (updates, state.mu))
        stacks, new = muon.update(grads, state._replace(mu=mu))
        stacks, mu = _gathered((stacks, new.mu), mesh)  # type: ignore[union-attr]
        return unstacked(stacks), new._replace(mu=unstacked(mu))  # type: ignore[union-attr]

    return optax.GradientTransformation(muon.init, update)


def _shared_out(stacks: list[jax.Array], mesh: Mesh | None) -> list[jax.Array]:
    """Splits each stack across the devices: by matrix, or else along the longer side."""
    if mesh is None:
        return stacks

    def shared(x: jax.Array) -> jax.Array:
        is_even = len(x) % mesh.size == 0 or len(x) > 2 * mesh.size
        axis = 0 if is_even else 1 if x.shape[1] > x.shape[2] else 2
        spec = PartitionSpec(*[None] * axis, parallel.AXIS)
        return jax.lax.with_sharding_constraint(x, NamedSharding(mesh, spec))

    return [shared(x) for x in stacks]


def _gathered(tree: Tree, mesh: Mesh | None) -> Tree:
    return (
        tree if mesh is None else jax.lax.with_sharding_constraint(tree, parallel.replicated(mesh))
    )


def rate_factor(path: Path, layout: Layout, config: FinetuneConfig) -> float:
    """Returns a parameter's learning-rate factor under layer-wise decay, or 0 if it is frozen.

    The factor is 1 for the head, and is multiplied by `layer_decay` for each block below it.
    """
    levels = [layout.top, *([block] for block in reversed(layout.blocks))]
    depths = (n for n, level in enumerate(levels) if any(is_inside(path, x) for x in level))
    depth = next(depths, len(levels))
    limits = config.layers, config.lora_layers if config.lora else None
    is_frozen = layout.is_fixed(path) or any(n is not None and depth > n for n in limits)
    if config.lora and not _is_adapted(path, layout):
        is_pretrained = any(is_inside(path, part) for part in layout.pretrained)
        is_frozen = layout.is_fixed(path) or (is_pretrained and path[:-1] != layout.head)
    is_frozen |= config.head == "refit" and path[:-1] == layout.head
    return 0.0 if is_frozen else config.layer_decay**depth


def _is_adapted(path: Path, layout: Layout) -> bool:
    """Whether a parameter is a kernel that LoRA adapts, or one of that kernel's adapters."""
    return path[-1] == "kernel" and any(is_inside(path, layer) for layer in layout.adaptable)


def split(params: Tree, layout: Layout, config: FinetuneConfig) -> tuple[Tree, Tree]:
    """Returns the parameters that train, and the frozen ones."""
    flat = traverse_util.flatten_dict(params)
    trained = {path: x for path, x in flat.items() if rate_factor(path, layout, config)}
    frozen = {path: x for path, x in flat.items() if path not in trained}
    return traverse_util.unflatten_dict(trained), traverse_util.unflatten_dict(frozen)


def merge(*trees: Tree) -> Tree:
    """Merges trees of parameters into one, which undoes `split`."""
    flat = {path: x for tree in trees for path, x in traverse_util.flatten_dict(tree).items()}
    return traverse_util.unflatten_dict(flat)
