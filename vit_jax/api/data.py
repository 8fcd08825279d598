"""Data that is given from Python, in any of its forms."""

import os
from typing import Any

from vit_jax.config.schema import Config
from vit_jax.data import catalog
from vit_jax.data.arrays import open_arrays
from vit_jax.data.source import Dataset
from vit_jax.system.errors import UserError


def open_given(data: Any, config: Config, argument: str) -> Dataset:
    """Errors name the data as `argument`."""
    if isinstance(data, str | os.PathLike):
        raise UserError(
            f"{argument} takes arrays, a Source or a DataFrame. Set config.dataset instead."
        )
    if hasattr(data, "columns"):
        return catalog.open_frame(data, config)
    return open_arrays(data, argument)
