"""ResNet, ConvNeXt and MobileNetV4."""

from vit_jax.config.parsing import parse
from vit_jax.models.convnext.family import ConvNeXtConfig
from vit_jax.models.mobilenet.family import MobileNetConfig
from vit_jax.models.resnet.family import ResNetConfig, depth_of
from vit_jax.pretrained.imported import Architecture, Json
from vit_jax.pretrained.tensors import Transfer

_CONVNEXT_BLOCK = {"depthwise": "conv_dw", "norm": "norm", "up": "mlp.fc1", "down": "mlp.fc2"}
_UNIVERSAL = {"first": "dw_start", "up": "pw_exp", "middle": "dw_mid", "down": "pw_proj"}


def resnet(config: Json, weights: Transfer) -> Architecture:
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
    return model, None


def convnext(config: Json, weights: Transfer) -> Architecture:
    stages = range(weights.count(r"stages\.(\d+)"))
    fields = {
        "widths": [weights.shape(f"stages.{n}.blocks.0.conv_dw.weight")[0] for n in stages],
        "stage_blocks": [weights.count(rf"stages\.{n}\.blocks\.(\d+)") for n in stages],
        "layer_scale": "stages.0.blocks.0.gamma" in weights,
        "response_norm": "stages.0.blocks.0.mlp.grn.weight" in weights,
    }
    model = parse(ConvNeXtConfig, fields, f"{weights.origin}: model")
    names = _CONVNEXT_BLOCK | ({"scale": "gamma"} if model.layer_scale else {})
    names |= {"response_norm": "mlp.grn"} if model.response_norm else {}
    weights.conv("stem.0", "embedding", bias=True)
    weights.norm("stem.1", "norm0")
    for stage, count in enumerate(model.stage_blocks):
        if stage:
            weights.norm(f"stages.{stage}.downsample.0", f"norm{stage}")
            weights.conv(f"stages.{stage}.downsample.1", f"shrink{stage}", bias=True)
        weights.blocks(f"stages.{stage}.blocks", count, names, target=f"stage{stage}_")
    weights.norm("head.norm", "norm")
    return model, None


def mobilenet(config: Json, weights: Transfer) -> Architecture:
    """The first block of each stage halves the image, except in the last stage."""
    blocks, stages = list[Json](), weights.count(r"blocks\.(\d+)")
    for stage in range(stages):
        for index in range(weights.count(rf"blocks\.{stage}\.(\d+)")):
            shape = _mobile_block(weights, f"blocks.{stage}.{index}", f"block{len(blocks)}")
            blocks.append(shape | {"stride": 2 if index == 0 and stage < stages - 1 else 1})
    fields = {
        "stem_width": _conv_norm(weights, "conv_stem", "bn1", "stem")[0],
        "blocks": blocks,
        "last_width": _conv_norm(weights, "conv_head", "norm_head", "last")[0],
    }
    return parse(MobileNetConfig, fields, f"{weights.origin}: model"), None


def _mobile_block(weights: Transfer, source: str, target: str) -> Json:
    def unit(conv: str, norm: str, ours: str) -> tuple[int, int]:
        return _conv_norm(weights, f"{source}.{conv}", f"{source}.{norm}", f"{target}/{ours}")

    if f"{source}.conv.weight" in weights:
        width, size = unit("conv", "bn1", "main")
        return {"kind": "conv", "width": width, "size": size}
    if f"{source}.conv_exp.weight" in weights:
        (hidden, size), (width, _) = unit("conv_exp", "bn1", "up"), unit("conv_pwl", "bn2", "down")
        return {"kind": "fused", "width": width, "size": size, "hidden": hidden}
    first, up, middle, down = (
        unit(f"{name}.conv", f"{name}.bn", ours)
        if name.startswith("pw") or f"{source}.{name}.conv.weight" in weights
        else (0, 0)
        for ours, name in _UNIVERSAL.items()
    )
    sizes = {"size": middle[1], "first_size": first[1]}
    return {"kind": "universal", "width": down[0], "hidden": up[0], **sizes}


def _conv_norm(weights: Transfer, conv: str, norm: str, target: str) -> tuple[int, int]:
    """Returns the layer's width, and the size of its kernel."""
    width, _, size, _ = weights.shape(f"{conv}.weight")
    weights.conv(conv, f"{target}/conv")
    weights.batch_norm(norm, f"{target}/norm")
    return width, size
