"""ViT and DINOv2, and the parts that the other Transformers share with them."""

from collections.abc import Mapping

from vit_jax.config.parsing import parse
from vit_jax.models.family import Size
from vit_jax.models.vit.family import ViTConfig
from vit_jax.pretrained.from_transformers.processor import sides
from vit_jax.pretrained.imported import Architecture, Json
from vit_jax.pretrained.tensors import Transfer

_ACTIVATIONS = {"gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh", "gelu_fast": "gelu_tanh"}

# Our name for each layer of a block, and theirs.
_ATTENTION = {
    **{f"attention/{name}": f"attention.attention.{name}" for name in ("query", "key", "value")},
    "attention/out": "attention.output.dense",
}
_VIT = {
    **{"attention_norm": "layernorm_before", "mlp_norm": "layernorm_after", **_ATTENTION},
    **{"mlp/up": "intermediate.dense", "mlp/down": "output.dense"},
}
DINOV2 = {
    **{"attention_norm": "norm1", "mlp_norm": "norm2", **_ATTENTION},
    **{"mlp/up": "mlp.fc1", "mlp/down": "mlp.fc2"},
    **{"attention_scale": "layer_scale1.lambda1", "mlp_scale": "layer_scale2.lambda1"},
}


def read(config: Json, weights: Transfer, has_head: bool) -> Architecture:
    is_dino = config["model_type"] == "dinov2"
    fields = {
        **block_fields({"layer_norm_eps": 1e-6 if is_dino else 1e-12} | config),
        "patch_size": config["patch_size"],
        "layer_scale": is_dino,
        "pool": "both" if is_dino and has_head else "token",
    }
    model = parse(ViTConfig, fields, f"{weights.origin}: model")
    weights.drop(r"pooler\..*")
    read_encoder(config, weights, DINOV2 if is_dino else _VIT)
    return model, stored_size(config)


def block_fields(config: Json) -> Json:
    width, activation = config["hidden_size"], config.get("hidden_act", "gelu")
    by_ratio = int(width * config.get("mlp_ratio", 4))
    return {
        "width": width,
        "depth": config["num_hidden_layers"],
        "heads": config["num_attention_heads"],
        "mlp_dim": by_ratio if "dinov2" in config["model_type"] else config["intermediate_size"],
        "activation": _ACTIVATIONS.get(activation, activation),
        "epsilon": config["layer_norm_eps"],
    }


def read_encoder(config: Json, weights: Transfer, names: Mapping[str, str]) -> None:
    weights.drop(r"embeddings\.mask_token")
    weights.conv("embeddings.patch_embeddings.projection", "embedding", bias=True)
    weights.put("class_token", weights.take("embeddings.cls_token").ravel())
    weights.put("positions", weights.take("embeddings.position_embeddings")[0])
    unbiased = () if config.get("qkv_bias", True) else ("query", "key", "value")
    weights.blocks("encoder.layer", config["num_hidden_layers"], names, unbiased)
    weights.norm("layernorm", "encoder/norm")


def stored_size(config: Json) -> Size:
    return sides(config.get("image_size", 224))
