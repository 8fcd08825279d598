"""Data that is given from Python, in any of its forms."""

import dataclasses
import os
from typing import Any

from vit_jax.config.schema import Config
from vit_jax.data import catalog
from vit_jax.data.arrays import open_arrays
from vit_jax.data.source import ROW_TASKS, Dataset
from vit_jax.models.card import Card
from vit_jax.system.errors import UserError


def with_task_of(card: Card | None, config: Config) -> Config:
    """For reading data as a model needs it, whatever its labels would suggest."""
    if card is None or card.task not in ("classification", *ROW_TASKS):
        return config
    return dataclasses.replace(config, task=card.task)  # type: ignore[arg-type]


def open_given(data: Any, config: Config, argument: str) -> Dataset:
    """Errors name the data as `argument`."""
    if isinstance(data, str | os.PathLike):
        raise UserError(
            f"{argument} takes arrays, a Source or a DataFrame. Set config.dataset instead."
        )
    if hasattr(data, "columns"):
        return catalog.open_frame(data, config)
    return open_arrays(data, argument, config.task)
