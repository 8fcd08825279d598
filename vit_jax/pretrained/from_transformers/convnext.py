"""ConvNeXt and ConvNeXt V2."""

from vit_jax.config.parsing import parse
from vit_jax.models.convnext.family import ConvNeXtConfig
from vit_jax.pretrained.imported import Architecture, Json
from vit_jax.pretrained.tensors import Transfer
from vit_jax.system.errors import UserError

_BLOCK = {"depthwise": "dwconv", "norm": "layernorm", "up": "pwconv1", "down": "pwconv2"}


def read(config: Json, weights: Transfer, has_head: bool) -> Architecture:
    if (activation := config.get("hidden_act", "gelu")) != "gelu":
        raise UserError(
            f"{weights.origin} uses {activation}. Only gelu is supported in a ConvNeXt."
        )
    fields = {
        "widths": config["hidden_sizes"],
        "stage_blocks": config["depths"],
        "layer_scale": "encoder.stages.0.layers.0.layer_scale_parameter" in weights,
        "response_norm": config["model_type"] == "convnextv2",
        "last_epsilon": config.get("layer_norm_eps", 1e-12),
    }
    model = parse(ConvNeXtConfig, fields, f"{weights.origin}: model")
    names = _BLOCK | ({"scale": "layer_scale_parameter"} if model.layer_scale else {})
    names |= {"response_norm": "grn"} if model.response_norm else {}
    weights.conv("embeddings.patch_embeddings", "embedding", bias=True)
    weights.norm("embeddings.layernorm", "norm0")
    for stage, count in enumerate(model.stage_blocks):
        source = f"encoder.stages.{stage}"
        if stage:
            weights.norm(f"{source}.downsampling_layer.0", f"norm{stage}")
            weights.conv(f"{source}.downsampling_layer.1", f"shrink{stage}", bias=True)
        weights.blocks(f"{source}.layers", count, names, target=f"stage{stage}_")
    weights.norm("layernorm", "norm")
    return model, None
