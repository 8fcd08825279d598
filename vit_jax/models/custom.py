"""A user's own Flax module, as a family. A run stores its name, and never its code."""

import dataclasses
import logging
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

import flax.errors
import flax.linen as nn
import jax

from vit_jax.models.family import ImageFamily, Size
from vit_jax.models.tracing import Tree, equations
from vit_jax.system.errors import UserError, explaining, require_signature

_BATCH = 1009  # a prime, so that the batch can be told in any shape

log = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True, eq=False)
class CustomConfig(ImageFamily):
    kind: Literal["custom"] = "custom"
    name: str = "MyModule"  # of its class

    module: ClassVar[nn.Module | None] = None  # set on the instance by `of`, and not stored

    @classmethod
    def of(cls, module: Any) -> Self:
        if isinstance(module, type) and issubclass(module, nn.Module):
            raise UserError(f"model must be an instance: pass {module.__name__}(), not the class.")
        if not isinstance(module, nn.Module):
            raise UserError(f"model must be a flax.linen.Module, not a {type(module).__name__}.")
        require_signature("model", module.__call__, "(images, train)", None, train=False)
        config = cls(name=type(module).__name__)
        object.__setattr__(config, "module", module)
        return config

    @classmethod
    def sizes(cls) -> dict[str, Self]:
        return {}

    @property
    def title(self) -> str:  # type: ignore[override]
        return self.name

    def network(self, outputs: int, image_size: Size | None) -> nn.Module:
        if self.module is None:
            raise UserError(
                f"This run trained your own module {self.name}, and no code is stored with a run. "
                f"Pass it from Python: vit_jax.load(workdir, model={self.name}(...)). "
                "train, evaluate and export take model= as well."
            )
        return self.module

    def check_network(self, network: nn.Module, image: Any, outputs: int) -> None:
        images = jax.ShapeDtypeStruct((2, *image.shape[1:]), image.dtype)

        def both_modes(key: jax.Array, images: jax.Array) -> tuple:
            variables = nn.unbox(network.init(key, images, train=False))
            state = {name: tree for name, tree in variables.items() if name != "params"}
            trained = network.apply(variables, images, train=True, rngs=key, mutable=list(state))
            structures = {jax.tree.structure(tree) for tree in (state, trained[1])}
            if "params" not in variables or len(structures) > 1:
                raise ValueError("it needs parameters, and state that keeps its structure")
            return network.apply(variables, images, train=False), trained[0]

        with explaining(f"model ({self.name}) fails on images of shape {list(images.shape)}"):
            results = jax.eval_shape(lambda x: both_modes(jax.random.key(0), x), images)
        for logits in results:
            if (shape := getattr(logits, "shape", None)) != (2, outputs):
                found = f"a {type(logits).__name__}" if shape is None else list(shape)
                raise UserError(
                    f"model ({self.name}) must return logits [images, classes]: [2, {outputs}] for "
                    f"2 images and the data's {outputs:,} classes, not {found}."
                )

    def treats_examples_apart(self, network: nn.Module, variables: Tree, inputs: Tree) -> bool:
        """Traces a training step without keys, and looks for a shape that loses the batch."""
        images = jax.ShapeDtypeStruct((_BATCH, *inputs[0].shape[1:]), inputs[0].dtype)

        def apply(variables: Tree, images: jax.Array) -> Any:
            return network.apply(variables, images, train=True, mutable=True)

        try:
            with nn.intercept_methods(_without_known_layers):
                jaxpr = jax.make_jaxpr(apply)(variables, images).jaxpr
            is_apart = not any(map(_mixes_examples, equations(jaxpr)))
        except flax.errors.InvalidRngError:
            is_apart = False
        if not is_apart:
            log.info(
                f"{self.name} looks across examples, loops, or draws random numbers of its own, so "
                "each batch goes through it whole. That is slower on a CPU."
            )
        return is_apart


def _without_known_layers(call: Callable, args: tuple, kwargs: dict, context: Any) -> Any:
    """Passes over the layers that `vit_jax.fast` computes alike however a batch is cut."""
    module, x = context.module, args[0] if args else None
    if context.method_name != "__call__" or not isinstance(x, jax.Array):
        return call(*args, **kwargs)
    if isinstance(module, nn.BatchNorm) and module.axis % x.ndim:
        return x
    if isinstance(module, nn.Dropout) and x.ndim and x.shape[0] % _BATCH == 0:
        return call(*args, **kwargs) if {0, -x.ndim} & set(module.broadcast_dims) else x
    return call(*args, **kwargs)


def _mixes_examples(equation: Any) -> bool:
    """A loop counts too: its layers share one path, and so they would share a dropout mask."""
    inputs, outputs = (
        [getattr(variable.aval, "size", 0) for variable in side]
        for side in (equation.invars, equation.outvars)
    )
    if equation.primitive.name in ("scan", "while"):
        return True
    if "jaxpr" in equation.params or "call_jaxpr" in equation.params:
        return False  # its own equations are looked at
    has_batch = any(size and size % _BATCH == 0 for size in inputs)
    return has_batch and any(size % _BATCH or size % _BATCH**2 == 0 for size in outputs if size)
