"""What the shipped recipes were in version 0.1, so that the same command still resumes its run."""

import contextlib
import dataclasses
from collections.abc import Iterator

from vit_jax.config.loading import freeze, load_config
from vit_jax.config.parsing import flatten
from vit_jax.config.schema import Config
from vit_jax.system.errors import UserError

_CHANGED = {  # each recipe's fields that differ today, with their values then, written as flags
    "vit_cifar": {"epochs": "12.6", "model.relative_bias": "false", "model.local_init": "16"},
    "vit_cifar:conv": {
        "epochs": "16.7",
        "model.stem_widths": "(32,64)",
        "model.small_kernels": "false",
    },
    "resnet_cifar": {"epochs": "9.8", "model.small_kernels": "false"},
}


def earlier_forms(config: Config) -> Iterator[Config]:
    """What `config` would have been, if it comes from one of the recipes. The user's edits stay."""
    given = flatten(dataclasses.asdict(config))
    for spec, before in _CHANGED.items():
        today = flatten(load_config(spec).to_dict())
        flags = {name: text for name, text in before.items() if given.get(name) == today[name]}
        if flags and given["model.kind"] == today["model.kind"]:
            with contextlib.suppress(UserError):
                yield freeze(dataclasses.asdict(config), flags)
