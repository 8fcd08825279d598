"""Models as timm stores them. Its config gives only a name, so shapes tell the rest."""

import re
from collections.abc import Callable
from typing import NamedTuple

from vit_jax.config.parsing import parse
from vit_jax.data import imagenet
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.models.card import ImageCard
from vit_jax.pretrained.from_timm import convolutional, transformers
from vit_jax.pretrained.imported import Architecture, Imported, Json, by_channel, task_for
from vit_jax.pretrained.tensors import Transfer
from vit_jax.system.errors import UserError, listed


class _Reader(NamedTuple):
    names: str  # a pattern: variants with the same tensors can compute something else
    read: Callable[[Json, Transfer], Architecture]
    head: str
    pools: tuple[str, ...]  # the first is timm's default


_READERS = {
    "vit_SIZE_patchN_224, _384 and _dinov2, deit_SIZE_patchN_224": _Reader(
        r"(vit|deit)_(tiny|small|base|large|huge)_patch\d+_(224|384|dinov2)|test_vit",
        *(transformers.vit, "head", ("token",)),
    ),
    "vit_SIZE_patch14_reg4_dinov2": _Reader(
        r"vit_(small|base|large|giant)_patch14_reg4_dinov2", transformers.dinov2, "head", ("token",)
    ),
    "vit_SIZE_patch16_dinov3": _Reader(
        r"vit_(tiny|small|base|large|huge|7b)(_plus)?_patch16_dinov3(_qkvb)?",
        *(transformers.dinov3, "head", ("avg", "token")),
    ),
    "vit_SIZE_patchN_siglip_N": _Reader(
        r"vit_(base|large|so400m|giantopt)_patch\d+_siglip_\d+",
        transformers.siglip,
        "head",
        ("map",),
    ),
    "resnet18 to 152": _Reader(
        r"resnet(18|26|34|50|101|152)", convolutional.resnet, "fc", ("avg",)
    ),
    "convnext_SIZE, convnextv2_SIZE": _Reader(
        r"convnext(v2)?_(atto|femto|pico|nano|tiny|small|base|x?large|huge)",
        *(convolutional.convnext, "head.fc", ("avg",)),
    ),
    "mobilenetv4_conv_SIZE": _Reader(
        r"mobilenetv4_conv_(small(_0\d\d)?|medium|large)",
        *(convolutional.mobilenet, "classifier", ("avg",)),
    ),
}
_KNOWN_ARGUMENTS = {
    *("global_pool", "dynamic_img_size", "img_size", "patch_size", "embed_dim", "depth"),
    *("num_heads", "mlp_ratio", "init_values", "qkv_bias", "layers", "channels", "depths", "dims"),
    *("ls_init_value", "conv_mlp", "in_chans", "num_classes", "drop_rate", "drop_path_rate"),
}
_FIRST_LAYERS = ("patch_embed.proj", "conv1", "stem.0", "conv_stem")


def require_supported(config: Json, origin: str) -> None:
    _reader(config, origin)


def convert(config: Json, weights: Transfer) -> Imported:
    reader, names = _reader(config, weights.origin), ()
    if f"{reader.head}.weight" in weights:
        names = _class_names(config, weights.shape(f"{reader.head}.weight")[0])  # type: ignore[assignment]
        weights.linear(reader.head, "head")
    first = next((x for x in _FIRST_LAYERS if f"{x}.weight" in weights), _FIRST_LAYERS[0])
    channels, settings = weights.shape(f"{first}.weight")[1], config.get("pretrained_cfg", config)
    model, size = reader.read(config | config.get("model_args", {}), weights)
    card = ImageCard(
        model, names, _preprocessing(settings, channels, weights.origin), task_for(len(names))
    )
    return Imported(weights.origin, card, weights.finish(), size)


def _reader(config: Json, origin: str) -> _Reader:
    name, arguments = config["architecture"], config.get("model_args", {})
    reader = next((x for x in _READERS.values() if re.fullmatch(x.names, name)), None)
    if reader is None:
        raise UserError(
            f"{origin} is a {name}, which is not supported. From timm, these are:"
            + listed(list(_READERS))
        )
    unknown = sorted(arguments.keys() - _KNOWN_ARGUMENTS)
    if (pool := (config | arguments).get("global_pool")) not in (None, *reader.pools):
        unknown.append(f"global_pool={pool}")
    if unknown:
        raise UserError(f"{origin} sets {', '.join(unknown)}, which is not supported.")
    return reader


def _class_names(config: Json, count: int) -> tuple[str, ...]:
    """Like timm, it takes 1,000 classes without names for ImageNet's."""
    names = config.get("label_names") or config.get("labels") or {}  # older files have the second
    if not names and count == len(imagenet.class_names()):
        return imagenet.class_names()
    names = {str(n): name for n, name in enumerate(names)} if isinstance(names, list) else names
    return tuple(str(names.get(str(n), n)) for n in range(count))


def _preprocessing(settings: Json, channels: int, origin: str) -> Preprocessing:
    _, height, width = settings["input_size"]
    mode, fraction = settings.get("crop_mode", "center"), settings.get("crop_pct", 0.875)
    if mode != "center" and (mode, fraction) != ("squash", 1):
        raise UserError(f"{origin} has the crop_mode {mode}, which is not supported.")
    fields = {
        "height": height,
        "width": width,
        "mean": by_channel(settings["mean"], channels),
        "std": by_channel(settings["std"], channels),
        "shortest_side": int(max(height, width) / fraction) if mode == "center" else None,
        "centering": "round",
        "interpolation": settings.get("interpolation", "bicubic"),
    }
    return parse(Preprocessing, fields, f"{origin}: preprocessing")
