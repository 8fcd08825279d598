"""ViT, DINOv2 and ResNet as Hugging Face's transformers stores them."""

from typing import Any

from vit_jax.config.parsing import parse
from vit_jax.data.preprocessing import Preprocessing
from vit_jax.models.card import ImageCard
from vit_jax.models.family import ImageFamily, Size
from vit_jax.models.resnet.family import ResNetConfig, depth_of
from vit_jax.models.vit.family import ViTConfig
from vit_jax.pretrained.imported import Imported, by_channel, task_for
from vit_jax.pretrained.tensors import Transfer
from vit_jax.system.errors import UserError

Json = dict[str, Any]

_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}
_ATTENTION = {
    **{f"attention.attention.{name}": f"attention/{name}" for name in ("query", "key", "value")},
    "attention.output.dense": "attention/out",
}
_BLOCK_NAMES = {  # the two norms, then the two feed-forward layers
    "vit": ("layernorm_before", "layernorm_after", "intermediate.dense", "output.dense"),
    "dinov2": ("norm1", "norm2", "mlp.fc1", "mlp.fc2"),
}


def require_supported(config: Json, origin: str) -> None:
    if config["model_type"] not in ("vit", "dinov2", "resnet"):
        raise UserError(f"{origin} is a {config['model_type']}. Supported: vit, dinov2 and resnet.")
    for option in ("use_swiglu_ffn", "downsample_in_first_stage", "downsample_in_bottleneck"):
        if config.get(option):
            raise UserError(f"{origin} uses {option}, which is not supported.")


def convert(config: Json, processor: Json, weights: Transfer) -> Imported:
    kind = config["model_type"]
    weights.left = {name.removeprefix(f"{kind}."): x for name, x in weights.left.items()}

    head, names = "classifier.1" if kind == "resnet" else "classifier", ()
    if has_head := f"{head}.weight" in weights:
        labels, count = config.get("id2label", {}), weights.shape(f"{head}.weight")[0]
        names = tuple(labels.get(str(n), f"LABEL_{n}") for n in range(count))  # type: ignore[assignment]
        weights.linear(head, "head")
    model, size = (
        (_resnet(config, weights), None) if kind == "resnet" else _vit(config, weights, has_head)
    )
    task = task_for(len(names), config.get("problem_type") == "multi_label_classification")
    card = ImageCard(model, names, _preprocessing(processor, config, weights.origin), task)
    return Imported(weights.origin, card, weights.finish(), size)


def _vit(config: Json, weights: Transfer, has_head: bool) -> tuple[ImageFamily, Size]:
    is_dino, activation = config["model_type"] == "dinov2", config.get("hidden_act", "gelu")
    width, patch = config["hidden_size"], config["patch_size"]
    fields = {
        "width": width,
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "mlp_dim": int(width * config.get("mlp_ratio", 4))
        if is_dino
        else config["intermediate_size"],
        "patch_size": patch,
        "activation": _ACTIVATIONS.get(activation, activation),
        "epsilon": config.get("layer_norm_eps", 1e-6 if is_dino else 1e-12),
        "layer_scale": is_dino,
        "pool": "both" if is_dino and has_head else "token",
    }
    model = parse(ViTConfig, fields, f"{weights.origin}: model")
    weights.drop(r"pooler\..*")
    weights.drop(r"embeddings\.mask_token")
    weights.conv("embeddings.patch_embeddings.projection", "embedding")
    weights.put("embedding/bias", weights.take("embeddings.patch_embeddings.projection.bias"))
    weights.put("class_token", weights.take("embeddings.cls_token").ravel())
    weights.put("positions", weights.take("embeddings.position_embeddings")[0])
    first_norm, second_norm, up, down = _BLOCK_NAMES[config["model_type"]]
    for index in range(model.depth):
        source, target = f"encoder.layer.{index}", f"encoder/block{index}"
        weights.norm(f"{source}.{first_norm}", f"{target}/attention_norm")
        weights.norm(f"{source}.{second_norm}", f"{target}/mlp_norm")
        for theirs, ours in {**_ATTENTION, up: "mlp/up", down: "mlp/down"}.items():
            has_bias = config.get("qkv_bias", True) or "attention.attention" not in theirs
            weights.linear(f"{source}.{theirs}", f"{target}/{ours}", has_bias)
        for number, half in enumerate(("attention", "mlp") if is_dino else (), start=1):
            weights.put(
                f"{target}/{half}_scale", weights.take(f"{source}.layer_scale{number}.lambda1")
            )
    weights.norm("layernorm", "encoder/norm")
    height, breadth = _sides(config.get("image_size", 224))
    return model, (height - height % patch, breadth - breadth % patch)


def _resnet(config: Json, weights: Transfer) -> ImageFamily:
    is_bottleneck = config.get("layer_type", "bottleneck") == "bottleneck"
    fields = {
        "depth": depth_of(config["depths"], is_bottleneck),
        "bottleneck": is_bottleneck,
        "stage_blocks": config["depths"],
        "widths": [size // 4 if is_bottleneck else size for size in config["hidden_sizes"]],
        "stem": "imagenet",
        "stem_width": config["embedding_size"],
        "activation": config.get("hidden_act", "relu"),
    }
    model = parse(ResNetConfig, fields, f"{weights.origin}: model")

    def layer(source: str, conv: str, norm: str) -> None:
        weights.conv(f"{source}.convolution", conv)
        weights.batch_norm(f"{source}.normalization", norm)

    layer("embedder.embedder", "embedding", "norm")
    for stage, count in enumerate(model.blocks):
        for index in range(count):
            source, target = f"encoder.stages.{stage}.layers.{index}", f"stage{stage}_{index}"
            for n in range(3 if is_bottleneck else 2):
                layer(f"{source}.layer.{n}", f"{target}/conv{n + 1}", f"{target}/norm{n + 1}")
            if f"{source}.shortcut.convolution.weight" in weights:
                layer(f"{source}.shortcut", f"{target}/conv_shortcut", f"{target}/norm_shortcut")
    return model


def _preprocessing(processor: Json, config: Json, origin: str) -> Preprocessing:
    size = processor.get("size", 224)
    shortest = size.get("shortest_edge") if isinstance(size, dict) else None
    if processor.get("crop_pct"):  # ConvNeXt's processor, which ResNets use
        height = width = shortest or _sides(size)[0]
        shortest = int(height / processor["crop_pct"]) if height < 384 else None
    elif processor.get("do_center_crop"):
        height, width = _sides(processor["crop_size"])
        if not shortest:
            raise UserError(f"{origin} crops after squeezing its images, which is not supported.")
    else:
        (height, width), shortest = _sides(shortest or size), shortest

    normalizes = processor.get("do_normalize", True)
    unit = 255 * (
        processor.get("rescale_factor", 1 / 255) if processor.get("do_rescale", True) else 1
    )
    resample = processor.get("resample", 2 if config["model_type"] == "vit" else 3)
    mean, std = (
        by_channel(processor.get(name, 0.5) if normalizes else plain, config.get("num_channels", 3))
        for name, plain in (("image_mean", 0), ("image_std", 1))
    )
    fields = {
        "height": height,
        "width": width,
        "mean": [x / unit for x in mean],
        "std": [x / unit for x in std],
        "shortest_side": shortest,
        "interpolation": {2: "bilinear", 3: "bicubic"}.get(resample, resample),
    }
    return parse(Preprocessing, fields, f"{origin}: preprocessing")


def _sides(size: Any) -> tuple[int, int]:
    if isinstance(size, dict):
        return size["height"], size["width"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
