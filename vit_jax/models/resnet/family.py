"""The ResNet's fields and published sizes, and what the rest of the package needs to know of it."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, Self

import flax.linen as nn
import numpy as np
from jaxtyping import Array

from vit_jax.config.parsing import Count, FieldError, Layers, Positive, Width
from vit_jax.models import stems
from vit_jax.models.convolutional import ConvolutionalFamily
from vit_jax.models.family import Layout, Size, Weights, block_outputs
from vit_jax.models.layers import Activation
from vit_jax.models.resnet.model import PooledResNet, ResidualBlock, ResNet
from vit_jax.models.tracing import Layer, Tree

# The published networks, by depth: the number of blocks in each stage.
_BASIC = {**{6 * n + 2: (n, n, n) for n in (1, 3, 5, 7, 9, 18)}, 18: (2,) * 4, 34: (3, 4, 6, 3)}
_BOTTLENECK = {50: (3, 4, 6, 3), 101: (3, 4, 23, 3), 152: (3, 8, 36, 3)}
_PUBLISHED: dict[int, tuple[int, ...]] = {**_BASIC, **_BOTTLENECK}


@dataclasses.dataclass(frozen=True)
class ResNetConfig(ConvolutionalFamily):
    kind: Literal["resnet"] = "resnet"
    depth: Count = 20
    """Classic: 8, 20, 32, 44, 56, 110, 18, 34, or with bottlenecks 50, 101, 152; pooled: 8, 11."""
    widths: tuple[Width, ...] | None = None
    """Of the stages; `None` takes the published ones."""
    stage_blocks: tuple[Layers, ...] | None = None
    """Classic only; `None` takes those of the depth."""
    stem_width: Width | None = None
    """Classic only; `None` takes the first stage's."""
    design: Literal["classic", "pooled"] = "classic"
    """He et al.'s; or whitening, three stages with max pooling, and a max before the head."""
    stem: Literal["cifar", "imagenet"] = "cifar"
    """Classic only: 3x3, or 7x7 with stride 2 and pooling."""
    shortcut: Literal["project", "pad"] = "project"
    """Classic only: 1x1 convolutions, or padding with zeros."""
    norm: Literal["batch", "group", "layer"] = "batch"
    """`group` has up to 32 groups, and `layer` one."""
    activation: Activation = "relu"
    epsilon: Positive = 1e-5
    bottleneck: bool | None = None
    """Classic only; `None` does as the published network of this depth."""
    small_kernels: bool = False
    """Pooled only: 2x2 kernels, with two layers for each that `depth` puts in a residual branch."""

    title = "ResNet"
    block_types = (ResidualBlock, stems.ConvUnit)

    def check(self) -> None:
        depths = (8, 11) if self.design == "pooled" else tuple(sorted(_PUBLISHED))
        is_spelt_out = self.design == "classic" and None not in (self.stage_blocks, self.bottleneck)
        if self.depth not in depths and not is_spelt_out:
            raise FieldError("depth", f"must be one of {depths} in the {self.design} design.")
        if len(self.stage_widths) != len(self.blocks):
            raise FieldError("widths", f"must have {len(self.blocks)} values at this depth.")
        widths = [self.stem_width or 0, *self.stage_widths]
        if self.shortcut == "pad" and widths != sorted(widths):
            raise FieldError("widths", "must not shrink when shortcuts are padded.")

    @classmethod
    def sizes(cls) -> dict[str, Self]:
        return super().sizes() | {
            f"ResNet-{depth}": cls(depth=depth, stem="cifar" if len(blocks) == 3 else "imagenet")
            for depth, blocks in _PUBLISHED.items()
        }

    @property
    def blocks(self) -> tuple[int, ...]:
        return (1, 1, 1) if self.design == "pooled" else self.stage_blocks or _PUBLISHED[self.depth]

    @property
    def has_bottlenecks(self) -> bool:
        return self.depth in _BOTTLENECK if self.bottleneck is None else self.bottleneck

    @property
    def stage_widths(self) -> tuple[int, ...]:
        return self.widths or ((16, 32, 64) if len(self.blocks) == 3 else (64, 128, 256, 512))

    @property
    def units_per_stage(self) -> int:
        """The convolutions in each stage of the pooled design."""
        in_branch = (self.depth - 2) // 3 - 1
        return 1 + in_branch * (2 if self.small_kernels else 1)

    def backbone(self, image_size: Size | None) -> nn.Module:
        return PooledResNet(self) if self.design == "pooled" else ResNet(self)

    def layout(self, layers: Sequence[Layer]) -> Layout:
        return dataclasses.replace(super().layout(layers), fixed=(stems.WHITENING,))

    def initial_weights(self, images: np.ndarray, seed: int) -> Weights:
        is_whitened = self.design == "pooled"
        return {"whitening/filters": stems.whitening_filters(images)} if is_whitened else {}

    def feature_maps(
        self, network: nn.Module, variables: Tree, images: Array, layout: Layout
    ) -> list[Array]:
        return self._maps(block_outputs(network, variables, images, layout)[1])

    def inspect(
        self, network: nn.Module, variables: Tree, images: Array, layout: Layout
    ) -> dict[str, Any]:
        """Grad-CAM needs no backward pass here. Only pooling and the head follow the last map, so a
        channel's mean gradient is proportional to its weight there."""
        logits, outputs = block_outputs(network, variables, images, layout)
        found = {"logits": logits[0], "feature_map": self._maps(outputs)[-1][0]}
        if logits.size:
            column = variables["params"]["head"]["kernel"][:, logits[0].argmax()]
            found["grad_cam"] = nn.relu(found["feature_map"] @ column)
        return found

    def _maps(self, outputs: list[Array]) -> list[Array]:
        """A stage of the pooled design ends in the sum of its first and its last unit."""
        if self.design == "classic":
            return outputs
        units = self.units_per_stage
        return [outputs[n] + outputs[n + units - 1] for n in range(0, len(outputs), units)]


def depth_of(stage_blocks: Sequence[int], bottleneck: bool) -> int:
    """The stem, the convolutions on the main path, and the head."""
    return 2 + (3 if bottleneck else 2) * sum(stage_blocks)
