"""DINOv2 with registers, and DINOv3."""

from vit_jax.config.parsing import parse
from vit_jax.models.dino.family import DinoConfig
from vit_jax.pretrained.from_transformers import vit
from vit_jax.pretrained.imported import Architecture, Json
from vit_jax.pretrained.tensors import Transfer
from vit_jax.system.errors import UserError

_SWIGLU = {"mlp/up": "mlp.weights_in", "mlp/down": "mlp.weights_out"}
_V3 = {
    **vit.DINOV2,
    **{f"attention/{x}": f"attention.{x[0]}_proj" for x in ("query", "key", "value", "out")},
    **{"mlp/up": "mlp.up_proj", "mlp/down": "mlp.down_proj"},
}
_V3_BIASES = {
    **{f"{name}_bias": (name,) for name in ("query", "key", "value")},
    **{"proj_bias": ("out",), "mlp_bias": ("up", "down")},
}


def read_v2(config: Json, weights: Transfer, has_head: bool) -> Architecture:
    names, fields = vit.DINOV2, vit.block_fields({"layer_norm_eps": 1e-6} | config)
    if config.get("use_swiglu_ffn"):
        hidden = weights.shape("encoder.layer.0.mlp.weights_out.weight")[1]
        names, fields = names | _SWIGLU, fields | {"activation": "swiglu", "mlp_dim": hidden}
    fields |= {"positions": "learned", "pool": "both" if has_head else "token"}
    model = _model(config, weights, fields)
    vit.read_encoder(config, weights, names)
    return model, vit.stored_size(config)


def read_v3(config: Json, weights: Transfer, has_head: bool) -> Architecture:
    config = {"layer_norm_eps": 1e-5, "key_bias": False} | config
    fields = vit.block_fields(config) | {"rotary_base": config.get("rope_theta", 100)}
    weights.remove_prefix("model.")
    if config.get("use_gated_mlp"):
        if fields["activation"] not in ("silu", "swish"):
            raise UserError(
                f"{weights.origin} gates with {fields['activation']}. Only silu is supported."
            )
        fields["activation"] = "swiglu"
        weights.join("mlp.gate_proj", "mlp.up_proj")
    model = _model(config, weights, fields)
    weights.drop(r"embeddings\.mask_token")
    weights.conv("embeddings.patch_embeddings", "embedding", bias=True)
    weights.put("class_token", weights.take("embeddings.cls_token").ravel())
    unbiased = [x for key, names in _V3_BIASES.items() if not config.get(key, True) for x in names]
    weights.blocks("layer", model.depth, _V3, unbiased)
    weights.norm("norm", "encoder/norm")
    return model, None


def _model(config: Json, weights: Transfer, fields: Json) -> DinoConfig:
    registers = weights.take("embeddings.register_tokens")[0]
    if len(registers):
        weights.put("registers", registers)
    fields = fields | {"registers": len(registers), "patch_size": config["patch_size"]}
    return parse(DinoConfig, fields, f"{weights.origin}: model")
