"""Train Vision Transformers and ResNets in JAX.

The names in `__all__` are the public API. They are imported on first use, so importing the
package is instant and changes no JAX setting.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from vit_jax.api.classifier import Classifier, load
    from vit_jax.api.evaluation import evaluate
    from vit_jax.api.exporting import export
    from vit_jax.api.models import create_model
    from vit_jax.api.reports import compare
    from vit_jax.api.training import train
    from vit_jax.config.loading import default_config, load_config
    from vit_jax.data.arrays import Source
    from vit_jax.system.errors import Interrupted, UserError

__all__ = [
    "Classifier",
    "Interrupted",
    "Source",
    "UserError",
    "compare",
    "create_model",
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
    "Source": "data.arrays",
    "UserError": "system.errors",
    "compare": "api.reports",
    "create_model": "api.models",
    "default_config": "config.loading",
    "evaluate": "api.evaluation",
    "export": "api.exporting",
    "load": "api.classifier",
    "load_config": "config.loading",
    "train": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'vit_jax' has no attribute {name!r}")
    return getattr(importlib.import_module(f"vit_jax.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
