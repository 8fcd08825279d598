"""Train Vision Transformers and ResNets in JAX.

The names in `__all__` are the public API. They are imported on first use, so importing the
package is instant and changes no JAX setting.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vit_jax.api.classifier import Classifier, load
    from vit_jax.cli.compare import compare
    from vit_jax.cli.evaluate import evaluate
    from vit_jax.cli.export import export
    from vit_jax.cli.train import train
    from vit_jax.config.loading import default_config, load_config
    from vit_jax.system.errors import Interrupted, UserError

__all__ = [
    "Classifier",
    "Interrupted",
    "UserError",
    "compare",
    "default_config",
    "evaluate",
    "export",
    "load",
    "load_config",
    "train",
]

_HOMES = {
    "Classifier": "api.classifier",
    "Interrupted": "system.errors",
    "UserError": "system.errors",
    "compare": "cli.compare",
    "default_config": "config.loading",
    "evaluate": "cli.evaluate",
    "export": "cli.export",
    "load": "api.classifier",
    "load_config": "config.loading",
    "train": "cli.train",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vit_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"vit_jax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
