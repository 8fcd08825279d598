"""The architectures' fields, and their published sizes."""

import dataclasses
import math
from typing import Annotated, Literal

from vit_jax.config.parsing import Count, FieldError, Fraction, Layers, NonNegative, Positive, Rule
from vit_jax.system.errors import UserError

Activation = Literal["relu", "gelu", "gelu_tanh"]


@dataclasses.dataclass(frozen=True)
class TransformerConfig:
    """What a stack of Transformer blocks needs."""

    width: Count = 192
    depth: Layers = 6
    heads: Count = 3
    mlp_dim: Count | None = None  # None: 4 * width
    norm_placement: Literal["pre", "post", "mixed"] = "pre"
    activation: Activation = "gelu"
    epsilon: Positive = 1e-6
    layer_scale: bool = False  # a learned factor on each branch, for each channel
    dropout: Fraction = 0.0
    stochastic_depth: Fraction = 0.0  # the last block's rate; it rises linearly from 0

    def check(self) -> None:
        if self.width % self.heads:
            raise FieldError("heads", f"({self.heads}) must divide model.width ({self.width}).")


@dataclasses.dataclass(frozen=True)
class ViTConfig(TransformerConfig):
    kind: Literal["vit"] = "vit"
    patch_size: Count = 4
    sequence_length: Count | None = None  # the number of patches; overrides patch_size
    stem: Literal["patches", "conv"] = "patches"
    stem_widths: tuple[Count, ...] = (64,)  # of the conv stem's layers before its last
    pool: Literal["token", "average", "both"] = "token"
    pre_logits: Count | None = None  # the width of a tanh layer before the head
    positions: Literal["learned", "sincos", "none"] = "learned"
    init: Literal["standard", "mimetic"] = "standard"
    local_init: NonNegative = 0.0  # how strongly each head starts out looking at one neighbour
    whiten: bool = False  # start the patch embedding as a whitening of the training patches

    def check(self) -> None:
        super().check()
        if self.width % 4 and (self.positions == "sincos" or self.init == "mimetic"):
            raise FieldError("width", "must be a multiple of 4 for sine-cosine positions.")
        if self.local_init and (self.init, self.positions) != ("mimetic", "learned"):
            raise FieldError("local_init", "must be 0 without mimetic init and learned positions.")

    def patch_for(self, height: int, width: int) -> int:
        """The side of a patch, for images of this size."""
        if self.sequence_length is None:
            patch, field = self.patch_size, "patch_size"
        else:
            patch = max(1, math.isqrt(height * width // self.sequence_length))
            field = "sequence_length"
        sides = [side for side in range(1, height + 1) if height % side == width % side == 0]
        choices = {s if field == "patch_size" else height * width // s**2: s for s in sides}
        if getattr(self, field) not in choices:
            raise UserError(
                f"config.model.{field} ({getattr(self, field)}) does not cut {height}x{width} "
                f"images into whole square patches. Choose from {sorted(choices)}."
            )
        halvings = len(self.stem_widths) + 1
        if self.stem == "conv" and patch not in [2**n for n in range(halvings + 1)]:
            raise UserError(
                f"config.model.{field} gives patches of {patch}, but each layer of the conv stem "
                f"halves the image: use a power of two up to {2**halvings}, or more stem_widths."
            )
        return patch

    def grid_for(self, height: int, width: int) -> tuple[int, int]:
        patch = self.patch_for(height, width)
        return height // patch, width // patch


_BLOCKS = {  # depth -> the number of blocks in each stage
    **{6 * n + 2: (n, n, n) for n in (1, 3, 5, 7, 9, 18)},
    18: (2, 2, 2, 2),
    34: (3, 4, 6, 3),
    50: (3, 4, 6, 3),
}


@dataclasses.dataclass(frozen=True)
class ResNetConfig:
    kind: Literal["resnet"] = "resnet"
    depth: Literal[8, 11, 20, 32, 44, 56, 110, 18, 34, 50] = 20
    widths: tuple[Count, ...] | None = None  # of the stages; None: the published ones
    stage_blocks: tuple[Layers, ...] | None = None  # None: those of the depth
    stem_width: Count | None = None  # None: that of the first stage
    design: Literal["classic", "pooled"] = "classic"  # He et al.'s, or ours for short runs
    stem: Literal["cifar", "imagenet"] = "cifar"
    shortcut: Literal["project", "pad"] = "project"
    norm: Literal["batch", "group", "layer"] = "batch"
    activation: Activation = "relu"
    epsilon: Positive = 1e-5

    def check(self) -> None:
        depths = (8, 11) if self.design == "pooled" else tuple(_BLOCKS)
        if self.depth not in depths:
            raise FieldError("depth", f"must be one of {depths} in the {self.design} design.")
        if len(self.stage_widths) != len(self.blocks):
            raise FieldError("widths", f"must have {len(self.blocks)} values at this depth.")
        widths = [self.stem_width or 0, *self.stage_widths]
        if self.shortcut == "pad" and widths != sorted(widths):
            raise FieldError("widths", "must not shrink when shortcuts are padded.")

    @property
    def blocks(self) -> tuple[int, ...]:
        return (1, 1, 1) if self.design == "pooled" else self.stage_blocks or _BLOCKS[self.depth]

    @property
    def stage_widths(self) -> tuple[int, ...]:
        return self.widths or ((16, 32, 64) if len(self.blocks) == 3 else (64, 128, 256, 512))


@dataclasses.dataclass(frozen=True)
class TranslatorConfig(TransformerConfig):
    """The defaults are the base model of Vaswani et al. (2017). `depth` is that of each stack."""

    kind: Literal["translator"] = "translator"
    width: Count = 512
    heads: Count = 8
    norm_placement: Literal["pre", "post", "mixed"] = "post"
    activation: Activation = "relu"
    epsilon: Positive = 1e-5
    tie_embeddings: bool = True  # the output layer is the embedding, transposed
    source: str = "de"  # the languages, as the suffixes of the files
    target: str = "en"
    vocabulary: Count = 8000  # the most subwords, for both languages together
    max_length: Annotated[int, Rule(lambda x: 2 <= x <= 4096, "from 2 to 4,096")] = 128  # subwords

    def check(self) -> None:
        super().check()
        if self.width % 2:
            raise FieldError("width", "must be even, for the sinusoidal positions.")


ModelConfig = ViTConfig | ResNetConfig  # of the models for images

_VIT_SIZES = {  # width, depth, heads
    "Ti": (192, 12, 3),
    "S": (384, 12, 6),
    "B": (768, 12, 12),
    "L": (1024, 24, 16),
    "H": (1280, 32, 16),
}

MODELS: dict[str, ModelConfig | TranslatorConfig] = {
    "vit": ViTConfig(),
    "resnet": ResNetConfig(),
    "translator": TranslatorConfig(),
    **{
        f"ViT-{size}/{patch}": ViTConfig(*shape, patch_size=patch)  # type: ignore[misc]
        for size, shape in _VIT_SIZES.items()
        for patch in (14, 16, 32)
    },
    **{f"ResNet-{n}": ResNetConfig(depth=n) for n in (20, 32, 44, 56, 110)},  # type: ignore[arg-type]
    **{f"ResNet-{n}": ResNetConfig(depth=n, stem="imagenet") for n in (18, 34, 50)},  # type: ignore[arg-type]
}
