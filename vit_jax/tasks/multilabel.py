"""Imported models whose outputs are each a yes or a no. They predict, and are scored by their most
likely label; no run trains one."""

from typing import Any

import jax

from vit_jax.tasks.classification import Classification


class MultiLabel(Classification):
    name = "multilabel"

    @staticmethod
    def activate(logits: Any) -> Any:
        return jax.nn.sigmoid(logits)
