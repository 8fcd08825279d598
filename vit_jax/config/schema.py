"""Every field of a run, with its default and its rule. docs/configuration.md explains them."""

import dataclasses
from typing import Annotated, Literal

from vit_jax.config.models import ModelConfig, named_model
from vit_jax.config.parsing import (
    Column,
    Count,
    FieldError,
    Fraction,
    Layers,
    NonNegative,
    Positive,
    Probability,
    Rule,
    Side,
    Whole,
)

Scale = Annotated[float, Rule(lambda x: 0 < x <= 16, "above 0 and at most 16")]


@dataclasses.dataclass(frozen=True)
class AugmentConfig:
    crop: Annotated[int, Rule(lambda x: 0 <= x <= 4096, "from 0 to 4096")] = (
        0  # the largest shift, in pixels
    )
    flip: Literal["none", "random", "alternate"] = "none"
    resized_crop: Probability = 1.0  # the smallest share of a photo's area that a crop keeps
    randaugment: Annotated[int, Rule(lambda x: 0 <= x <= 100, "from 0 to 100")] = 0  # per image
    magnitude: Annotated[float, Rule(lambda x: 0 <= x <= 10, "from 0 to 10")] = 9.0
    cutout: Whole = 0  # the side of the square, in pixels
    erase: Probability = 0.0
    mixup: NonNegative = 0.0  # the Beta distribution's alpha
    cutmix: NonNegative = 0.0
    mix_probability: Probability = 1.0
    scales: tuple[Scale, ...] = (1.0,)  # of the images' sides, for equal shares of the steps

    def check(self) -> None:
        if not self.scales:
            raise FieldError("scales", "must have at least one value.")


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["sgd", "adam", "adamw", "muon"] = "adamw"
    momentum: Fraction = 0.9
    beta2: Fraction = 0.999
    muon_lr: Positive = 0.02  # for the hidden matrices; base_lr serves the other parameters
    muon_steps: Layers = 5
    decay_mask: Literal["kernels", "all"] = "kernels"


@dataclasses.dataclass(frozen=True)
class FinetuneConfig:
    probe: bool = False  # fit only a linear head, on frozen features
    layers: Whole | None = None  # how many of the last blocks train, beside the head; None: all
    layer_decay: Annotated[float, Rule(lambda x: 0 < x <= 1, "above 0 and at most 1")] = 1.0
    head: Literal["probe", "zero"] = "probe"  # what a new head starts from


@dataclasses.dataclass(frozen=True)
class DistillConfig:
    temperature: Positive = 2.0  # both models' logits are divided by it
    label_weight: Probability = 0.25  # the labels' share of the loss; the teacher has the rest


@dataclasses.dataclass(frozen=True)
class Config:
    dataset: str = "cifar10"
    task: Literal["auto", "classification", "multilabel", "regression"] = "auto"
    train_split: str = "train"
    val_split: str | None = None  # None: the dataset's own, or else val_fraction of train_split
    test_split: str | None = None
    val_fraction: Fraction = 0.1
    image_size: Side | None = None  # None: the dataset's own
    resize: Literal["auto", "crop", "squeeze", "pad"] = "auto"  # how a photo gets that size

    path_column: Column | None = None  # None: found by its heading or its content
    label_columns: tuple[Column, ...] | None = None
    split_column: Column | None = None
    group_column: Column | None = None  # rows of one group stay in one split
    leaf_classes: bool = False  # the classes are the innermost folders, not the outermost
    intensity_range: tuple[float, float] | None = None  # black and white in scientific images

    model: ModelConfig = dataclasses.field(default_factory=lambda: named_model("vit"))
    pretrained: str | None = None  # a model to start from; it brings its own architecture
    finetune: FinetuneConfig = dataclasses.field(default_factory=FinetuneConfig)
    teacher: str | None = None  # a model whose answers this one learns
    unlabelled: str | None = None  # a folder of more photos for the teacher to answer
    distill: DistillConfig = dataclasses.field(default_factory=DistillConfig)
    augment: AugmentConfig = dataclasses.field(default_factory=AugmentConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)

    batch: Count = 128
    batch_eval: Count = 512
    accum_steps: Count = 1
    epochs: Annotated[float, Rule(lambda x: 0 < x <= 1e9, "above 0 and at most 1e9")] = 10.0
    total_flops: Positive | None = None  # a budget; overrides epochs
    total_steps: Count | None = None  # overrides both
    patience: Count | None = None
    extends: str | None = None
    base_lr: Positive = 1e-3
    warmup_fraction: Fraction = 0.05
    warmup_steps: Whole | None = None  # overrides warmup_fraction
    decay_type: Literal["cosine", "linear", "rsqrt"] = "cosine"
    weight_decay: NonNegative = 0.0
    grad_norm_clip: NonNegative | None = None  # None or 0: no clipping
    label_smoothing: Fraction = 0.0
    class_weights: Literal["none", "balanced"] = "none"
    ema: Fraction = 0.0  # the decay of the weights' moving average; 0 turns it off
    calibrate: bool | None = None  # None: for fine-tunes, and for photos from a folder or a table
    seed: Whole = 0

    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    remat: bool = False
    sharding: Literal["data", "fsdp"] = "data"

    progress_every: Count = 10
    eval_every: Whole = 500  # 0: only at the end
    checkpoint_every: Whole = 200  # 0: only at the end
    keep_checkpoints: Count = 3
    report: bool = True
    trackers: tuple[Literal["mlflow", "wandb"], ...] = ()

    def check(self) -> None:
        for name in self.model.unused_fields:
            if getattr(self, name) != getattr(Config(), name):
                raise FieldError(name, "is for image models. Leave it at its default.")
        if not self.pretrained and (self.finetune.probe or self.finetune.layers is not None):
            raise FieldError("pretrained", "must name a model, because finetune freezes layers.")
        if self.intensity_range and self.intensity_range[0] >= self.intensity_range[1]:
            raise FieldError("intensity_range", "must give black and then white, as in 0,4095.")
        if self.teacher == "":
            raise FieldError("teacher", "is not set. Give a trained model: --config.teacher=RUN.")
        if self.unlabelled and not self.teacher:
            raise FieldError("unlabelled", "needs a config.teacher: see configs/distill.py.")
        if self.finetune.probe and self.teacher:
            raise FieldError("teacher", "is not used by finetune.probe: see configs/distill.py.")
        if self.finetune.probe and self.ema:
            raise FieldError("ema", "must be 0 with finetune.probe.")
        if self.finetune.probe and (self.patience or self.extends):
            name = "patience" if self.patience else "extends"
            raise FieldError(name, "is not for finetune.probe, which takes no steps.")
        if self.patience and not self.eval_every:
            raise FieldError("patience", "counts validations, so config.eval_every must not be 0.")
        if self.batch % self.accum_steps:
            raise FieldError(
                "accum_steps", f"({self.accum_steps}) must divide config.batch ({self.batch})."
            )


# These leave the mathematics of a run alone, so they may change when it resumes.
FREE_FIELDS = frozenset(
    {"batch_eval", "keep_checkpoints", "remat", "report", "sharding"}
    | {"checkpoint_every", "eval_every", "progress_every", "trackers"}
)

# These say how a folder or a table is read.
READING_FIELDS = ("path_column", "label_columns", "split_column", "group_column", "leaf_classes")

# Left out of a config's digest while at their defaults, so that older runs keep their workdirs.
LATER_FIELDS: dict[str, object] = {
    **dict.fromkeys(("path_column", "label_columns", "split_column", "group_column")),
    **{"leaf_classes": False, "intensity_range": None, "model.bottleneck": None},
    **dict.fromkeys(("model.rotary", "model.relative_bias", "model.mlp_conv"), False),
    **{"task": "auto", "resize": "auto", "calibrate": None, "finetune.head": "probe"},
    **{"teacher": None, "unlabelled": None, "distill.temperature": 2, "distill.label_weight": 0.25},
    **{"patience": None, "extends": None},
}
