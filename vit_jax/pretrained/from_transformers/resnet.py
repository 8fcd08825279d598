"""ResNet."""

from vit_jax.config.parsing import parse
from vit_jax.models.resnet.family import ResNetConfig, depth_of
from vit_jax.pretrained.imported import Architecture, Json
from vit_jax.pretrained.tensors import Transfer


def read(config: Json, weights: Transfer, has_head: bool) -> Architecture:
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
    return model, None
