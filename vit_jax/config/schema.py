"""Every field of a run, with its default and its rule. docs/configuration.md explains them."""

import dataclasses
from typing import Annotated, Literal

from vit_jax.config.models import ModelConfig, TranslatorConfig, ViTConfig
from vit_jax.config.parsing import (
    Column,
    Count,
    FieldError,
    Fraction,
    NonNegative,
    Positive,
    Probability,
    Rule,
    Whole,
)


@dataclasses.dataclass(frozen=True)
class AugmentConfig:
    crop: Whole = 0  # the largest shift, in pixels
    flip: Literal["none", "random", "alternate"] = "none"
    resized_crop: Probability = 1.0  # the smallest share of a photo's area that a crop keeps
    randaugment: Whole = 0  # operations an image
    magnitude: Annotated[float, Rule(lambda x: 0 <= x <= 10, "from 0 to 10")] = 9.0
    cutout: Whole = 0  # the side of the square, in pixels
    erase: Probability = 0.0
    mixup: NonNegative = 0.0  # the Beta distribution's alpha
    cutmix: NonNegative = 0.0
    mix_probability: Probability = 1.0
    scales: tuple[Positive, ...] = (1.0,)  # of the images' sides, for equal shares of the steps

    def check(self) -> None:
        if not self.scales:
            raise FieldError("scales", "must have at least one value.")


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["sgd", "adam", "adamw", "muon"] = "adamw"
    momentum: Fraction = 0.9
    beta2: Fraction = 0.999
    muon_lr: Positive = 0.02  # for the hidden matrices; base_lr serves the other parameters
    muon_steps: Count = 5
    decay_mask: Literal["kernels", "all"] = "kernels"


@dataclasses.dataclass(frozen=True)
class FinetuneConfig:
    probe: bool = False  # fit only a linear head, on frozen features
    layers: Whole | None = None  # how many of the last blocks train, beside the head; None: all
    layer_decay: Annotated[float, Rule(lambda x: 0 < x <= 1, "above 0 and at most 1")] = 1.0


@dataclasses.dataclass(frozen=True)
class Config:
    dataset: str = "cifar10"
    train_split: str = "train"
    val_split: str | None = None  # None: the dataset's own, or else val_fraction of train_split
    test_split: str | None = None
    val_fraction: Fraction = 0.1
    image_size: Count | None = None  # None: the dataset's own

    path_column: Column | None = None  # None: found by its heading or its content
    label_columns: tuple[Column, ...] | None = None
    split_column: Column | None = None
    group_column: Column | None = None  # rows of one group stay in one split
    leaf_classes: bool = False  # the classes are the innermost folders, not the outermost
    intensity_range: tuple[float, float] | None = None  # black and white in scientific images

    model: ModelConfig | TranslatorConfig = dataclasses.field(default_factory=ViTConfig)
    pretrained: str | None = None  # a model to start from; it brings its own architecture
    finetune: FinetuneConfig = dataclasses.field(default_factory=FinetuneConfig)
    augment: AugmentConfig = dataclasses.field(default_factory=AugmentConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)

    batch: Count = 128
    batch_eval: Count = 512
    accum_steps: Count = 1
    epochs: Positive = 10.0
    total_flops: Positive | None = None  # a budget; overrides epochs
    total_steps: Count | None = None  # overrides both
    base_lr: Positive = 1e-3
    warmup_fraction: Fraction = 0.05
    warmup_steps: Whole | None = None  # overrides warmup_fraction
    decay_type: Literal["cosine", "linear", "rsqrt"] = "cosine"
    weight_decay: NonNegative = 0.0
    grad_norm_clip: NonNegative | None = None  # None or 0: no clipping
    label_smoothing: Fraction = 0.0
    class_weights: Literal["none", "balanced"] = "none"
    ema: Fraction = 0.0  # the decay of the weights' moving average; 0 turns it off
    seed: Whole = 0

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    remat: bool = False
    sharding: Literal["data", "fsdp"] = "data"

    progress_every: Count = 10
    eval_every: Whole = 500  # 0: only at the end
    checkpoint_every: Whole = 200  # 0: only at the end
    keep_checkpoints: Count = 3
    report: bool = True

    @property
    def image_model(self) -> ModelConfig:
        assert not isinstance(self.model, TranslatorConfig)
        return self.model

    def check(self) -> None:
        for name in _IMAGE_FIELDS if isinstance(self.model, TranslatorConfig) else ():
            if getattr(self, name) != getattr(Config(), name):
                raise FieldError(name, "is for image models. Leave it at its default.")
        if not self.pretrained and (self.finetune.probe or self.finetune.layers is not None):
            raise FieldError("pretrained", "must name a model, because finetune freezes layers.")
        if self.finetune.probe and self.ema:
            raise FieldError("ema", "must be 0 with finetune.probe.")
        if self.batch % self.accum_steps:
            raise FieldError(
                "accum_steps", f"({self.accum_steps}) must divide config.batch ({self.batch})."
            )


_IMAGE_FIELDS = ("augment", "class_weights", "finetune", "image_size", "pretrained")

# These leave the mathematics of a run alone, so they may change when it resumes.
FREE_FIELDS = frozenset(
    {"batch_eval", "keep_checkpoints", "remat", "report", "sharding"}
    | {"checkpoint_every", "eval_every", "progress_every"}
)
