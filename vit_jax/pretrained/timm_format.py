"""ViT and ResNet as timm stores them. Its config gives only a name, so shapes tell the rest."""

import re
from typing import Any

import numpy as np

from vit_jax.config.parsing import parse
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.models.card import ImageCard
from vit_jax.models.family import ImageFamily, Size
from vit_jax.models.resnet.family import ResNetConfig, depth_of
from vit_jax.models.vit.family import ViTConfig
from vit_jax.pretrained.imported import Imported, by_channel, square_size, task_for
from vit_jax.pretrained.tensors import Transfer
from vit_jax.system.errors import UserError

Json = dict[str, Any]

# Variants with the same tensors can compute something else, so only these names are accepted.
_VIT = re.compile(r"(?:vit|deit)_(tiny|small|base|large|huge)_patch\d+_(?:224|384|dinov2)|test_vit")
_RESNET = re.compile(r"resnet(18|26|34|50|101|152)")
_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16, None: 2}  # None: test_vit
_KNOWN_ARGUMENTS = {
    *(
        "global_pool",
        "dynamic_img_size",
        "img_size",
        "patch_size",
        "embed_dim",
        "depth",
        "num_heads",
        "mlp_ratio",
        "init_values",
    ),
    *("qkv_bias", "layers", "channels", "in_chans", "num_classes", "drop_rate", "drop_path_rate"),
}


def convert(config: Json, weights: Transfer) -> Imported:
    name, arguments = config["architecture"], config.get("model_args", {})
    vit, settings = _VIT.fullmatch(name), config.get("pretrained_cfg", config)
    if not vit and not _RESNET.fullmatch(name):
        raise UserError(
            f"{weights.origin} is a {name}, which is not supported. From timm, these are: "
            "vit_SIZE_patchN_224, _384 and _dinov2, deit_SIZE_patchN_224, and resnet18 to 152."
        )
    unknown = sorted(arguments.keys() - _KNOWN_ARGUMENTS)
    if (pool := (config | arguments).get("global_pool")) not in (None, "token" if vit else "avg"):
        unknown.append(f"global_pool={pool}")
    if unknown:
        raise UserError(f"{weights.origin} sets {', '.join(unknown)}, which is not supported.")

    head, names = "head" if vit else "fc", ()
    if f"{head}.weight" in weights:
        names = _class_names(config, weights.shape(f"{head}.weight")[0])  # type: ignore[assignment]
        weights.linear(head, "head")
    channels = weights.shape("patch_embed.proj.weight" if vit else "conv1.weight")[1]
    heads = arguments.get("num_heads", vit and _HEADS[vit[1]])
    model, size = _vit(heads, weights) if vit else (_resnet(weights), None)
    card = ImageCard(
        model, names, _preprocessing(settings, channels, weights.origin), task_for(len(names))
    )
    return Imported(weights.origin, card, weights.finish(), size)


def _class_names(config: Json, count: int) -> tuple[str, ...]:
    names = config.get("label_names") or config.get("labels") or {}  # older files have the second
    names = {str(n): name for n, name in enumerate(names)} if isinstance(names, list) else names
    return tuple(str(names.get(str(n), n)) for n in range(count))


def _vit(heads: int, weights: Transfer) -> tuple[ImageFamily, Size]:
    width, _, patch, _ = weights.shape("patch_embed.proj.weight")
    fields = {
        "width": width,
        "depth": weights.count(r"blocks\.(\d+)"),
        "heads": heads,
        "mlp_dim": weights.shape("blocks.0.mlp.fc1.weight")[0],
        "patch_size": patch,
        "layer_scale": "blocks.0.ls1.gamma" in weights,
    }
    model = parse(ViTConfig, fields, f"{weights.origin}: model")
    size = square_size(weights.shape("pos_embed")[1] - 1, patch, weights.origin)
    weights.conv("patch_embed.proj", "embedding")
    weights.put("embedding/bias", weights.take("patch_embed.proj.bias"))
    weights.put("class_token", weights.take("cls_token").ravel())
    weights.put("positions", weights.take("pos_embed")[0])
    has_bias = "blocks.0.attn.qkv.bias" in weights
    for index in range(model.depth):
        source, target = f"blocks.{index}", f"encoder/block{index}"
        kernels = np.split(weights.take(f"{source}.attn.qkv.weight").T, 3, axis=1)
        biases = weights.take(f"{source}.attn.qkv.bias") if has_bias else np.zeros(3 * width, "f")
        for name, kernel, bias in zip(
            ("query", "key", "value"), kernels, np.split(biases, 3), strict=True
        ):
            weights.put(f"{target}/attention/{name}/kernel", kernel)
            weights.put(f"{target}/attention/{name}/bias", bias)
        weights.linear(f"{source}.attn.proj", f"{target}/attention/out")
        weights.linear(f"{source}.mlp.fc1", f"{target}/mlp/up")
        weights.linear(f"{source}.mlp.fc2", f"{target}/mlp/down")
        for number, half in enumerate(("attention", "mlp"), start=1):
            weights.norm(f"{source}.norm{number}", f"{target}/{half}_norm")
            if model.layer_scale:
                weights.put(f"{target}/{half}_scale", weights.take(f"{source}.ls{number}.gamma"))
    weights.norm("norm", "encoder/norm")
    return model, size


def _resnet(weights: Transfer) -> ImageFamily:
    is_bottleneck, stages = "layer1.0.conv3.weight" in weights, range(1, 5)
    blocks = [weights.count(rf"layer{stage}\.(\d+)") for stage in stages]
    fields = {
        "depth": depth_of(blocks, is_bottleneck),
        "bottleneck": is_bottleneck,
        "stage_blocks": blocks,
        "widths": [weights.shape(f"layer{stage}.0.conv1.weight")[0] for stage in stages],
        "stem": "imagenet",
        "stem_width": weights.shape("conv1.weight")[0],
    }
    model = parse(ResNetConfig, fields, f"{weights.origin}: model")
    weights.conv("conv1", "embedding")
    weights.batch_norm("bn1", "norm")
    for stage, count in enumerate(model.blocks):
        for index in range(count):
            source, target = f"layer{stage + 1}.{index}", f"stage{stage}_{index}"
            for n in range(1, 4 if is_bottleneck else 3):
                weights.conv(f"{source}.conv{n}", f"{target}/conv{n}")
                weights.batch_norm(f"{source}.bn{n}", f"{target}/norm{n}")
            if f"{source}.downsample.0.weight" in weights:
                weights.conv(f"{source}.downsample.0", f"{target}/conv_shortcut")
                weights.batch_norm(f"{source}.downsample.1", f"{target}/norm_shortcut")
    return model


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
