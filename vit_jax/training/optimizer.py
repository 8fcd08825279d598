"""The learning-rate schedule and the Optax optimizer."""

import operator

import jax
import optax

from vit_jax.config.schema import Config
from vit_jax.training.layerwise import rate_factors
from vit_jax.training.state import Tree


def schedule(config: Config, total_steps: int) -> optax.Schedule:
    """The share of the peak rate: a linear rise to 1, then a decay."""
    warmup = config.warmup_steps
    if warmup is None or warmup >= total_steps:  # a shortened run shortens its warm-up too
        warmup = int(config.warmup_fraction * total_steps)
    rise = optax.linear_schedule(1 / (warmup + 1), 1.0, max(warmup, 1))
    decay = {
        "cosine": optax.cosine_decay_schedule(1.0, total_steps - warmup),
        "linear": optax.linear_schedule(1.0, 0.0, total_steps - warmup),
        "rsqrt": lambda step: (1 + jax.numpy.maximum(step, 0) / (warmup + 1)) ** -0.5,
    }[config.decay_type]
    return optax.join_schedules([rise, decay], [warmup])


def make_optimizer(config: Config, total_steps: int) -> optax.GradientTransformation:
    """Clipping, the update rule at its peak rate, each layer's factor, and the schedule."""
    clip = config.grad_norm_clip

    def by_depth(updates: Tree, _: Tree) -> Tree:
        return jax.tree.map(operator.mul, updates, rate_factors(updates, config.finetune))

    return optax.named_chain(
        ("clip", optax.clip_by_global_norm(clip) if clip else optax.identity()),
        ("rule", _rule(config)),
        ("layers", optax.stateless(by_depth)),
        ("schedule", optax.scale_by_schedule(schedule(config, total_steps))),
    )


def _rule(config: Config) -> optax.GradientTransformation:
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
    orthogonalize = optax.contrib.scale_by_muon(
        ns_steps=options.muon_steps, beta=options.momentum, weight_dimension_numbers=_muon_axes
    )
    muon = optax.chain(
        orthogonalize,
        optax.stateless_with_tree_map(lambda u, _: u * max(1, u.shape[-1] ** 2 / u.size) ** 0.5),
        optax.add_decayed_weights(decay),
        optax.scale(-options.muon_lr),
    )
    adamw = optax.adamw(rate, b2=options.beta2, weight_decay=decay, mask=mask)
    return optax.partition({"muon": muon, "adamw": adamw}, _muon_labels)


def _kernels(params: Tree) -> Tree:
    return jax.tree.map_with_path(lambda path, _: path[-1].key == "kernel", params)


def _muon_labels(params: Tree) -> Tree:
    """Muon suits the hidden matrices, but neither the first layer nor the last."""

    def label(path: tuple, _: jax.Array) -> str:
        names = [part.key for part in path]
        is_hidden = names[-1] == "kernel" and names[-2] not in ("embedding", "head")
        return "muon" if is_hidden else "adamw"

    return jax.tree.map_with_path(label, params)


def _muon_axes(kernels: Tree) -> Tree:
    """A convolution kernel counts as a matrix with one column a filter."""
    axes = optax.contrib.MuonDimensionNumbers
    return jax.tree.map(lambda x: axes(tuple(range(x.ndim - 1)), x.ndim - 1), kernels)
