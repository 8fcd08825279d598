"""Checks what a user brings to `train`, and fingerprints it, so no other code resumes the run."""

import dataclasses
import functools
import importlib.metadata
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core

from vit_jax.config.schema import Config
from vit_jax.data.source import checksum
from vit_jax.models.card import Card, ImageCard
from vit_jax.models.custom import CustomConfig
from vit_jax.models.family import ImageFamily
from vit_jax.models.tracing import Tree, equations
from vit_jax.system.errors import UserError, explaining, require_signature
from vit_jax.training.layerwise import split

GIVEN_DATA = "(given from Python)"  # stands for `config.dataset`
_ROWS = 7  # of the batch that a loss is tried on


@dataclasses.dataclass(frozen=True)
class Own:
    """The optional arguments of `train`."""

    model: Any = None
    data: Any = None
    optimizer: Any = None
    loss: Any = None
    callbacks: Sequence[Any] = ()

    def checked(self, config: Config) -> Config:
        """Refuses what cannot work, and returns the config as the run will record it."""
        self._require_types()
        given = [n for n in ("model", "data", "optimizer", "loss") if getattr(self, n) is not None]
        for name in given:
            if name != "optimizer" and not isinstance(config.model, ImageFamily):
                raise UserError(f"{name} is for image tasks, and this config is for translation.")
            if name != "data" and config.finetune.probe:
                raise UserError(f"{name} is not used by config.finetune.probe. Set that to False.")
        if self.model is not None:
            if config.calibrate:
                raise UserError("config.calibrate changes a built-in model's head. Leave it out.")
            if config.pretrained:
                raise UserError("model and config.pretrained both name a model. Give only one.")
            config = dataclasses.replace(config, model=CustomConfig.of(self.model))
        return config if self.data is None else dataclasses.replace(config, dataset=GIVEN_DATA)

    def fingerprints(self, card: Card, config: Config) -> dict[str, str]:
        """Traces each piece of code on the model's shapes, which also shows whether it fits."""
        traced = {}
        if self.model is not None:
            apply = functools.partial(card.network.apply, train=True, mutable=True)
            traced["model"] = jax.make_jaxpr(lambda *x: apply(*x, rngs=jax.random.key(0)))(
                card.shapes, *card.example()
            )
        if self.optimizer is not None:
            params, _ = split(card.shapes["params"], card.layout, config.finetune)
            traced["optimizer"] = _trace_optimizer(self.optimizer, params)
        if self.loss is not None and isinstance(card, ImageCard):
            traced["loss"] = _trace_loss(self.loss, len(card.class_names))
        return {name: _fingerprint(jaxpr) for name, jaxpr in traced.items()}

    def _require_types(self) -> None:
        optimizer = self.optimizer
        if optimizer is not None and not (
            hasattr(optimizer, "init") and hasattr(optimizer, "update")
        ):
            raise UserError(
                "optimizer must be an Optax gradient transformation, such as optax.lion(5e-4), "
                f"not a {type(optimizer).__name__}."
            )
        if self.loss is not None:
            require_signature("loss", self.loss, "(logits, one_hot_labels)", None, None)
        if not isinstance(self.callbacks, Sequence) or isinstance(self.callbacks, str):
            raise UserError("callbacks must be a list of functions (step, metrics).")
        for number, callback in enumerate(self.callbacks):
            require_signature(f"callbacks[{number}]", callback, "(step, metrics)", 0, {})


def _trace_optimizer(optimizer: Any, params: Tree) -> Any:
    def first_update(params: Tree) -> Tree:
        return optimizer.update(params, optimizer.init(params), params)

    with explaining("optimizer fails on update(gradients, state, params)"):
        return jax.make_jaxpr(first_update)(params)


def _trace_loss(loss: Callable, classes: int) -> Any:
    logits = jax.ShapeDtypeStruct((_ROWS, classes), jnp.float32)
    with explaining(f"loss fails on logits and one-hot labels, both of shape {[_ROWS, classes]}"):
        traced = jax.make_jaxpr(loss)(logits, logits)
    found = [f"{x.dtype} {list(x.shape)}" for x in traced.out_avals]  # type: ignore[attr-defined]
    if found != [f"float32 {[_ROWS]}"]:
        raise UserError(
            f"loss must return one float per example: float32 {[_ROWS]} for logits of shape "
            f"{[_ROWS, classes]}, not {' and '.join(found) or 'nothing'}. Training takes the mean."
        )
    return traced


def _fingerprint(traced: Any) -> str:
    """Of the operations and their constants, after the versions of the libraries."""
    parts = [np.asarray(x).tobytes() for x in traced.consts if isinstance(x.dtype, np.dtype)]
    for equation in equations(traced.jaxpr):
        literals = [
            np.asarray(x.val).tolist() for x in equation.invars if isinstance(x, core.Literal)
        ]
        parts.append(f"{equation.primitive.name} {literals}".encode())
    versions = ",".join(map(importlib.metadata.version, ("jax", "flax", "optax")))
    return f"{versions}:{checksum(*parts)}"
