"""SigLIP's towers. SigLIP 2 at a fixed resolution has the same."""

from vit_jax.config.parsing import parse
from vit_jax.models.siglip.family import SigLIPConfig
from vit_jax.models.siglip.model import TextTower
from vit_jax.models.transformer import TransformerConfig
from vit_jax.pretrained.from_transformers import vit
from vit_jax.pretrained.imported import Architecture, Json
from vit_jax.pretrained.tensors import Transfer

_BASE = {  # a config leaves out what equals these
    **{"hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12, "patch_size": 16},
    **{"intermediate_size": 3072, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6},
    "model_type": "siglip",
}
_BLOCK = {
    **{"attention_norm": "layer_norm1", "mlp_norm": "layer_norm2"},
    **{f"attention/{x}": f"self_attn.{x[0]}_proj" for x in ("query", "key", "value")},
    **{"attention/out": "self_attn.out_proj", "mlp/up": "mlp.fc1", "mlp/down": "mlp.fc2"},
}


def read(config: Json, weights: Transfer, has_head: bool) -> Architecture:
    """A classifier reads the mean token, and leaves the attention pooling unused."""
    config = _BASE | config.get("vision_config", config)
    weights.drop(r"text_model\..*|logit_(scale|bias)", report=False)
    weights.remove_prefix("vision_model.")
    pool = "attention" if "head.probe" in weights and not has_head else "average"
    fields = vit.block_fields(config) | {"patch_size": config["patch_size"], "pool": pool}
    model = parse(SigLIPConfig, fields, f"{weights.origin}: model")
    weights.conv("embeddings.patch_embedding", "embedding", bias=True)
    weights.put("positions", weights.take("embeddings.position_embedding.weight"))
    weights.blocks("encoder.layers", model.depth, _BLOCK)
    weights.norm("post_layernorm", "encoder/norm")
    if pool == "attention":
        weights.put("pooling/probe", weights.take("head.probe").ravel())
        weights.split("head.attention.in_proj_", "pooling/attention", ("query", "key", "value"))
        weights.linear("head.attention.out_proj", "pooling/attention/out")
        weights.norm("head.layernorm", "pooling/norm")
        weights.linear("head.mlp.fc1", "pooling/mlp/up")
        weights.linear("head.mlp.fc2", "pooling/mlp/down")
    weights.drop(r"head\..*", report=False)
    return model, vit.stored_size(config)


def read_text(config: Json, weights: Transfer) -> TextTower:
    weights.drop(r"(?!text_model\.).*", report=False)
    weights.remove_prefix("text_model.")
    fields = vit.block_fields(_BASE | config.get("text_config", {}))
    blocks = parse(TransformerConfig, fields, f"{weights.origin}: text model")
    words = weights.take("embeddings.token_embedding.weight")
    tower = TextTower(blocks, len(words), weights.shape("head.weight")[0])
    weights.put("words/embedding", words)
    weights.put("positions", weights.take("embeddings.position_embedding.weight"))
    weights.blocks("encoder.layers", blocks.depth, _BLOCK)
    weights.norm("final_layer_norm", "encoder/norm")
    weights.linear("head", "projection")
    return tower
