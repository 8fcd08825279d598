"""Every field of a run, with its default and its rule. The manual's tables are made from here."""

import dataclasses
import functools
import importlib
import pkgutil
import re
import types
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Literal, Self

from vit_jax.config.parsing import (
    Column,
    Count,
    FieldError,
    Fraction,
    ImageSize,
    Layers,
    NonNegative,
    Positive,
    Probability,
    Rule,
    Whole,
)
from vit_jax.system.errors import UserError, suggestion

_FAMILIES: dict[str, type["ModelConfig"]] = {}

Scale = Annotated[float, Rule(lambda x: 0 < x <= 16, "above 0 and at most 16")]

# These fields do not change what a run learns, so they may change when it resumes.
FREE_FIELDS = frozenset(
    {"batch_eval", "keep_checkpoints", "remat", "report", "sharding"}
    | {"checkpoint_every", "eval_every", "progress_every", "trackers"}
)

# These fields give a run's length. Each overrides those before it.
LENGTHS = ("epochs", "total_flops", "total_steps")

# These fields say how a folder or a table is read.
READING_FIELDS = (
    *("path_column", "label_columns", "split_column", "leaf_classes"),
    *("group_column", "group_pattern", "find_groups"),
)


class ModelConfig:
    """The base of the frozen dataclasses for `config.model`. `models/family.py` extends it."""

    kind: str
    title: ClassVar[str]  # for messages, as in "ViT"
    unused_fields: ClassVar[tuple[str, ...]] = ()  # the fields of `Config` that this family ignores

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            _FAMILIES[cls.kind] = cls

    @property
    def languages(self) -> tuple[str, str] | None:
        """The source and the target language of a model that translates."""
        return None

    @classmethod
    def sizes(cls) -> dict[str, Self]:
        """Returns the architectures that can be asked for by name."""
        return {cls.kind: cls()}

    @classmethod
    def subclass_for(cls, values: Any, path: str) -> type["ModelConfig"]:
        """Returns the family that the values' `kind` names. `parse` calls it to choose a class."""
        _import_families()
        kind = values.get("kind", getattr(cls, "kind", "vit"))
        known = {name: family for name, family in _FAMILIES.items() if issubclass(family, cls)}
        if not isinstance(kind, str) or kind not in known:
            raise UserError(f"{path}.kind cannot be {kind!r}. {suggestion(str(kind), known)}")
        return known[kind]


def named_model(name: str) -> ModelConfig:
    """Returns a family's defaults, as for `vit`, or a published size such as `ViT-B/16`."""
    _import_families()
    known = {name: size for family in _FAMILIES.values() for name, size in family.sizes().items()}
    for spelling, size in known.items():
        if _plain(spelling) == _plain(str(name)):
            return size
    raise UserError(f"There is no model {name!r}. {suggestion(str(name), known)}")


def _plain(name: str) -> str:
    """Returns a name in lower case without separators, so that `vit_b16` matches `ViT-B/16`."""
    return re.sub(r"[-_/ ]", "", name.lower())


@functools.cache
def _import_families() -> None:
    package = importlib.import_module("vit_jax.models")
    for module in pkgutil.iter_modules(package.__path__, "vit_jax.models."):
        importlib.import_module(module.name)


@dataclasses.dataclass(frozen=True)
class AugmentConfig:
    crop: Annotated[int, Rule(lambda x: 0 <= x <= 4096, "from 0 to 4096")] = 0
    """The largest random shift of an image, in pixels. The edges are filled by reflection."""
    flip: Literal["none", "random", "alternate"] = "none"
    """How images are mirrored left to right: `random` does so half of the time, and `alternate`
    mirrors each image in every second epoch."""
    turn: bool = False
    """Whether images are turned by a random number of quarter turns, or of half turns if they are
    not square. It suits pictures without a top, as from a satellite or a microscope."""
    resized_crop: Probability = 1.0
    """The smallest share of a photo's area in a random resized crop, which is taken while decoding;
    1 turns it off."""
    randaugment: Annotated[int, Rule(lambda x: 0 <= x <= 100, "from 0 to 100")] = 0
    """The number of RandAugment operations per image, drawn from 14. Geometric operations are
    applied after changes of colour."""
    magnitude: Annotated[float, Rule(lambda x: 0 <= x <= 10, "from 0 to 10")] = 9.0
    """The strength of the RandAugment operations."""
    cutout: Whole = 0
    """The side, in pixels, of the square that Cutout blanks; 0 turns it off."""
    erase: Probability = 0.0
    """The probability of random erasing."""
    mixup: NonNegative = 0.0
    """The alpha of mixup's Beta distribution; 0 turns mixup off."""
    cutmix: NonNegative = 0.0
    """The alpha of CutMix's Beta distribution; 0 turns CutMix off. If mixup is on too, each image
    gets one or the other."""
    mix_probability: Probability = 1.0
    """The probability that mixup or CutMix is applied to an image."""
    scales: tuple[Scale, ...] = (1.0,)
    """The image scales for progressive resizing, each for an equal share of the steps: `0.5,1`
    trains the first half at half size."""
    keep_labels: bool = True
    """Whether `flip`, `turn` and `resized_crop` are turned off where they are [found to change
    labels](photos.md#augmentations-that-change-labels)."""

    def check(self) -> None:
        if not self.scales:
            raise FieldError("scales", "must have at least one value.")


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    name: Literal["sgd", "adam", "adamw", "muon"] = "adamw"
    """The optimizer's update rule. `sgd` has Nesterov momentum."""
    momentum: Fraction = 0.9
    """The momentum of SGD and Muon, and the first decay rate (beta1) of Adam and AdamW."""
    beta2: Fraction = 0.999
    """The second decay rate of Adam and AdamW."""
    muon_lr: Positive = 0.02
    """Muon's peak learning rate, for the hidden kernels. AdamW trains the other parameters at
    `base_lr`, with momentum 0.9."""
    muon_steps: Layers = 5
    """The number of Newton-Schulz iterations in each of Muon's updates."""
    decay_mask: Literal["kernels", "all"] = "kernels"
    """Which parameters get weight decay: only `kernels`, or `all`, which includes biases, norms and
    positions. Whitening filters stay fixed."""


@dataclasses.dataclass(frozen=True)
class FinetuneConfig:
    probe: bool = False
    """Whether the run is a linear probe, which fits only a linear head on frozen features. The
    optimizer and augmentation are then not used."""
    layers: Whole | None = None
    """The number of blocks that train, counted from the last; `None` trains all."""
    layer_decay: Annotated[float, Rule(lambda x: 0 < x <= 1, "above 0 and at most 1")] = 1.0
    """Layer-wise learning-rate decay: the rate is multiplied by this for each block below the
    head."""
    head: Literal["probe", "refit", "zero"] = "probe"
    """How a new head starts. With `probe`, it is a linear probe fitted to up to 50,000 images, and
    BatchNorm's statistics stay fixed. With `refit`, that probe stays fixed too, and is
    [fitted again](photos.md#lora-and-full-fine-tuning) to the new features at the end. With `zero`,
    and always on several hosts, it starts at zero and the statistics adapt."""
    lora: bool = False
    """Whether the pretrained layers train only through low-rank adapters
    ([LoRA](photos.md#lora-and-full-fine-tuning))."""
    lora_rank: Annotated[int, Rule(lambda x: 1 <= x <= 1024, "from 1 to 1,024")] = 8
    """The rank of each adapter."""
    lora_alpha: Positive = 16.0
    """Each adapter's output is multiplied by this over the rank."""
    lora_layers: Count | None = None
    """The number of blocks that get adapters, counted from the last; `None` adapts all that
    `layers` allows."""
    lora_first: bool = False
    """Whether a full fine-tune with a new head, or a segmenter's decoder, first trains LoRA and
    starts from its weights."""
    earlier_blocks: bool = True
    """Whether a linear probe may also read [earlier blocks](decisions.md#choosing-the-head), where
    cross-validation finds that they help."""


@dataclasses.dataclass(frozen=True)
class DistillConfig:
    temperature: Positive = 2.0
    """The distillation temperature, which divides the teacher's and the student's logits.
    Regression does not use it."""
    label_weight: Probability = 0.25
    """The share of the loss that comes from the true labels; the rest comes from the teacher."""


@dataclasses.dataclass(frozen=True)
class SegmentConfig:
    zoom: Annotated[float, Rule(lambda x: 0 <= x <= 16, "from 0 to 16")] | None = None
    """The factor by which photos are resized before they are cut into
    [windows](segmentation.md#large-photos): 1 keeps every pixel, and 0 squeezes each photo into one
    window. `None` makes the training photos fit one window."""
    window_scale: Annotated[float, Rule(lambda x: 0.25 <= x <= 4, "from 0.25 to 4")] = 1.0
    """The factor on the sides of the window that is chosen for the photos. A larger window has more
    patches for each photo, which helps with thin and small objects."""
    start_steps: Whole = 0
    """The steps of a first stage. If the run trains the backbone, that stage trains the decoder
    alone. If the backbone is frozen and `finetune.lora_first` is set, it trains LoRA."""


@dataclasses.dataclass(frozen=True)
class AnomalyConfig:
    good: tuple[str, ...] | None = None
    """The folders or labels of the good photos, where `*` stands for any text. Names such as
    `good`, `ok` and `normal` always count."""
    false_alarms: Annotated[float, Rule(lambda x: 0 < x < 1, "above 0 and below 1")] = 0.05
    """The share of new good photos that the [threshold](defects.md#the-threshold) may reject."""


@dataclasses.dataclass(frozen=True)
class Config:
    dataset: str = "cifar10"
    """The data to train on: a name, `tfds:NAME`, `hf:OWNER/NAME`, a folder, or a table. See
    [Data](data.md)."""
    task: Literal[
        "auto",
        "classification",
        "multilabel",
        "regression",
        "self_supervised",
        "segmentation",
        "anomaly",
    ] = "auto"
    """What the model learns. `auto` tells classification from multi-label [by the
    labels](data.md#several-labels-and-numbers). `self_supervised` ignores any labels, and needs
    [your own objective](api.md#your-own-objective)."""
    train_split: str = "train"
    """The split to train on. It may be a slice, as in `train[:10%]`."""
    val_split: str | None = None
    """The split to validate on; `None` takes the dataset's own, or holds out `val_fraction`."""
    test_split: str | None = None
    """The split to test on; `None` takes the dataset's own, or holds out a tenth."""
    val_fraction: Fraction = 0.1
    """The share of training examples held out for validation."""
    image_size: ImageSize | None = None
    """The side, in pixels, that images are resized to, or a height and a width, as in `64,96`;
    `None` keeps the dataset's or [the pretrained model's](#resizing) size."""
    resize: Literal["auto", "crop", "squeeze", "pad"] = "auto"
    """The way of resizing to `image_size`: see [how a photo gets that
    size](configuration.md#resizing)."""
    central_crop: Annotated[float, Rule(lambda x: 0.1 <= x <= 1, "from 0.1 to 1")] | None = None
    """The share of a photo's shorter side that the central crop keeps, such as the 0.875 that is
    usual on ImageNet. `None` keeps all of it, or as much as the pretrained model does."""

    path_column: Column | None = None
    """The column of a table or of shards that holds the images, as a heading or a number from 1;
    `None` detects it."""
    label_columns: tuple[Column, ...] | None = None
    """The columns of a table or of shards that hold the labels, as headings or numbers from 1;
    `None` detects them."""
    split_column: Column | None = None
    """The column of a table that names each row's split, as a heading or a number from 1; `None`
    detects it."""
    group_column: Column | None = None
    """The column that names each row's group, whose rows all stay in one split; `None` takes a
    column such as `group` or `patient_id`."""
    group_pattern: str | None = None
    """A regular expression that takes each photo's [group](splits.md) from its path, such as
    `tile[0-9]+`."""
    find_groups: bool = True
    """Whether photos of one object or burst are found and [held out together](splits.md), where no
    column or pattern gives the groups."""
    leaf_classes: bool = False
    """Whether the innermost folders are taken as the classes."""
    intensity_range: tuple[float, float] | None = None
    """The values of black and white in scientific images, as in `0,4095`; `None` takes them from
    the training images."""

    model: ModelConfig = dataclasses.field(default_factory=lambda: named_model("vit"))
    pretrained: str | None = None
    """A [model](pretrained.md) to start from. It brings its own architecture, so of the `model`
    fields only `dropout` and `stochastic_depth` then apply."""
    finetune: FinetuneConfig = dataclasses.field(default_factory=FinetuneConfig)
    teacher: str | None = None
    """The teacher for distillation: a [model](pretrained.md) whose answers this one
    [learns](photos.md#a-small-fast-model). It must have the data's classes."""
    unlabelled: str | None = None
    """A folder of unlabelled photos for distillation, which the teacher labels."""
    distill: DistillConfig = dataclasses.field(default_factory=DistillConfig)
    segment: SegmentConfig = dataclasses.field(default_factory=SegmentConfig)
    anomaly: AnomalyConfig = dataclasses.field(default_factory=AnomalyConfig)
    augment: AugmentConfig = dataclasses.field(default_factory=AugmentConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)

    batch: Count = 128
    """The number of examples in a training step, over all devices together."""
    batch_eval: Count = 512
    """The number of examples in a batch for validation and testing."""
    accum_steps: Count = 1
    """The number of parts that gradient accumulation splits each batch into, to save memory.
    BatchNorm sees one part at a time."""
    epochs: Annotated[float, Rule(lambda x: 0 < x <= 1e9, "above 0 and at most 1e9")] = 10.0
    """The length of the run, in passes over the training split. As a flag, it takes the place of
    the config file's `total_flops` or `total_steps`."""
    total_flops: Positive | None = None
    """The length of the run as a budget of training FLOPs. It overrides `epochs`."""
    total_steps: Count | None = None
    """The length of the run in steps. It overrides `epochs` and `total_flops`."""
    patience: Count | None = None
    """Training [stops](experiments.md#stopping-early) early after this many validations without a
    gain, and keeps the best weights."""
    extends: str | None = None
    """The workdir of a finished run to [go on from](experiments.md#training-for-longer)."""
    base_lr: Positive = 1e-3
    """The peak learning rate."""
    warmup_fraction: Fraction = 0.05
    """The share of the steps in which the learning rate warms up to its peak."""
    warmup_steps: Whole | None = None
    """The number of warm-up steps. It overrides `warmup_fraction`, unless it is at least as long as
    the whole run."""
    decay_type: Literal["cosine", "linear", "rsqrt"] = "cosine"
    """How the learning rate decays after the warm-up: `cosine` and `linear` end at 0, and `rsqrt`
    follows the inverse square root of the step."""
    weight_decay: NonNegative = 0.0
    """The strength of weight decay, which is decoupled for AdamW and Muon, and an L2 penalty for
    SGD and Adam."""
    grad_norm_clip: NonNegative | None = None
    """The global norm that gradients are clipped to; `None` turns clipping off."""
    label_smoothing: Fraction = 0.0
    """The share of each target that is spread over all classes."""
    class_weights: Literal["none", "balanced"] = "none"
    """How classes are weighted: `balanced` gives each the same share of the loss. It is for
    classification only."""
    ema: Fraction = 0.0
    """The decay of an exponential moving average of the weights, which is then the model that is
    scored and loaded; 0 turns it off."""
    calibrate: bool | None = None
    """Whether the final head is rescaled so that its [probabilities are
    calibrated](decisions.md#probabilities). `None` does so unless the run has your own model,
    optimizer, loss or objective."""
    seed: Whole = 0
    """The random seed for the initial weights, the order of examples and the augmentation. It never
    changes the splits."""

    dtype: Literal["auto", "float32", "bfloat16", "int16", "int8"] = "auto"
    """The precision of training's matrix products; `auto` is [the fastest that the hardware
    has](performance.md#precision). Only a CPU's compiled kernels have int16, and float32 takes its
    place elsewhere. `int8` is like `auto`, but lets dense layers take int8 in place of int16."""
    remat: bool = False
    """Whether each block is recomputed in the backward pass (gradient checkpointing), to save
    memory."""
    sharding: Literal["data", "fsdp"] = "data"
    """How training is spread over [devices](scaling.md): `data` splits each batch, and `fsdp` also
    splits the weights and the optimizer state."""

    progress_every: Count = 10
    """The number of steps between logged rows of metrics."""
    eval_every: Whole = 500
    """The number of steps between validations; 0 validates only at the end."""
    checkpoint_every: Whole = 200
    """The number of steps between checkpoints; 0 saves only at the end."""
    keep_checkpoints: Count = 3
    """The number of newest checkpoints to keep. The best one in validation is kept as well."""
    report: bool = True
    """Whether a finished run writes [`report.html`](reports.md)."""
    trackers: tuple[Literal["mlflow", "wandb"], ...] = ()
    """The experiment trackers to which the logged [rows are
    sent](experiments.md#mlflow-and-weights-biases)."""
    options: tuple[str, ...] = ()
    """The flags that were given for [your own code](api.md#your-own-code-in-a-config-file), such as
    `model.width=64`."""

    # The user's own code, as own_code.py describes. It is no field, so it is never stored.
    if TYPE_CHECKING:  # mypy does not see that `__post_init__` makes it an attribute
        code: Mapping[str, Any] = types.MappingProxyType({})
    else:
        code: dataclasses.InitVar[Mapping[str, Any]] = types.MappingProxyType({})

    def __post_init__(self, code: Mapping[str, Any]) -> None:  # type: ignore[override]
        object.__setattr__(self, "code", code)

    def check(self) -> None:
        for name in self.model.unused_fields:
            if getattr(self, name) != getattr(Config(), name):
                raise FieldError(name, "is for image models. Leave it at its default.")
        if not self.pretrained and (self.finetune.probe or self.finetune.layers is not None):
            raise FieldError("pretrained", "must name a model, because finetune freezes layers.")
        self._check_dense_task()
        if self.finetune.probe and self.finetune.lora:
            raise FieldError("finetune.lora", "is not for a probe. Use configs/finetune.py:lora.")
        if self.intensity_range and self.intensity_range[0] >= self.intensity_range[1]:
            raise FieldError("intensity_range", "must give black and then white, as in 0,4095.")
        try:
            re.compile(self.group_pattern or "")
        except re.error as error:
            raise FieldError("group_pattern", f"is not a regular expression: {error}.") from None
        if self.central_crop and self.resize in ("squeeze", "pad"):
            raise FieldError("central_crop", f"cannot go with resize={self.resize}.")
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

    def _check_dense_task(self) -> None:
        preset = {"segmentation": "configs/segment.py", "anomaly": "configs/anomaly.py"}.get(
            self.task
        )
        if not preset or self.pretrained is None:
            return
        if self.finetune.probe != (self.task == "anomaly"):
            raise FieldError("task", f"{self.task} needs other settings. Start from {preset}.")
        if self.teacher:
            raise FieldError("teacher", f"is for classifiers, and not for the task {self.task}.")
        adapts_first = self.finetune.lora_first and self.segment.start_steps
        if self.finetune.layers == 0 and not adapts_first and self.augment != AugmentConfig():
            raise FieldError(
                "augment", f"cannot change a frozen backbone's tokens. Use {preset}:lora."
            )
