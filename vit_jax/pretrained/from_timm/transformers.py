"""ViT, DINO and SigLIP."""

import re

import numpy as np

from vit_jax.config.parsing import parse
from vit_jax.models.dino.family import DinoConfig
from vit_jax.models.family import Size
from vit_jax.models.siglip.family import SigLIPConfig
from vit_jax.models.vit.family import ViTConfig
from vit_jax.pretrained.imported import Architecture, Json, square_size
from vit_jax.pretrained.tensors import Transfer

_HEADS = {  # by the second word of the name; `vit` is that of `test_vit`
    **{"vit": 2, "tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16, "giant": 24},
    **{"so400m": 16, "giantopt": 16, "7b": 32},
}
_TANH = re.compile("patch32|large_patch16_siglip_512|so400m_patch16|giantopt")  # SigLIP's GELU
_BLOCK = {
    **{"attention_norm": "norm1", "mlp_norm": "norm2", "attention/out": "attn.proj"},
    **{"mlp/up": "mlp.fc1", "mlp/down": "mlp.fc2"},
}


def vit(config: Json, weights: Transfer) -> Architecture:
    fields = _read_encoder(config, weights)
    weights.put("class_token", weights.take("cls_token").ravel())
    size = _read_positions(weights, weights.take("pos_embed")[0], 1, fields["patch_size"])
    return parse(ViTConfig, fields, f"{weights.origin}: model"), size


def dinov2(config: Json, weights: Transfer) -> Architecture:
    """timm has added the class token's position to that token."""
    fields = _read_encoder(config, weights) | _read_prefix(weights)
    table = np.pad(weights.take("pos_embed")[0], ((1, 0), (0, 0)))
    size = _read_positions(weights, table, 1, fields["patch_size"])
    fields |= {"positions": "learned", "epsilon": 1e-6}
    return parse(DinoConfig, fields, f"{weights.origin}: model"), size


def dinov3(config: Json, weights: Transfer) -> Architecture:
    weights.join("mlp.fc1_g", "mlp.fc1_x", into="mlp.fc1")
    for name in [name for name in weights.left if name.endswith(".q_bias")]:
        query, value = weights.take(name), weights.take(name.replace("q_bias", "v_bias"))
        weights.left[name.replace("q_bias", "qkv.bias")] = np.concatenate([query, 0 * query, value])
    fields = _read_encoder(config, weights) | _read_prefix(weights)
    fields["pool"] = "token" if config.get("global_pool") == "token" else "average"
    if "huge_plus" in config["architecture"]:
        fields["heads"] = config.get("num_heads", 20)
    return parse(DinoConfig, fields, f"{weights.origin}: model"), None


def siglip(config: Json, weights: Transfer) -> Architecture:
    fields = _read_encoder(config, weights)
    size = _read_positions(weights, weights.take("pos_embed")[0], 0, fields["patch_size"])
    weights.put("pooling/probe", weights.take("attn_pool.latent").ravel())
    weights.split("attn_pool.kv.", "pooling/attention", ("key", "value"))
    names = {
        "q": "attention/query",
        "proj": "attention/out",
        "mlp.fc1": "mlp/up",
        "mlp.fc2": "mlp/down",
    }
    for theirs, ours in names.items():
        weights.linear(f"attn_pool.{theirs}", f"pooling/{ours}")
    weights.norm("attn_pool.norm", "pooling/norm")
    fields["activation"] = "gelu_tanh" if _TANH.search(config["architecture"]) else "gelu"
    return parse(SigLIPConfig, fields, f"{weights.origin}: model"), size


def _read_encoder(config: Json, weights: Transfer) -> Json:
    """Moves the embedding and the blocks, and returns the fields that they show."""
    width, _, patch, _ = weights.shape("patch_embed.proj.weight")
    depth, hidden = weights.count(r"blocks\.(\d+)"), weights.shape("blocks.0.mlp.fc2.weight")[1]
    is_gated = weights.shape("blocks.0.mlp.fc1.weight")[0] == 2 * hidden
    scale = next(
        (x for x in ("ls{}.gamma", "gamma_{}") if f"blocks.0.{x.format(1)}" in weights), ""
    )
    scales = {"attention_scale": scale.format(1), "mlp_scale": scale.format(2)} if scale else {}
    weights.conv("patch_embed.proj", "embedding", bias=True)
    for index in range(depth):
        target = f"encoder/block{index}/attention"
        weights.split(f"blocks.{index}.attn.qkv.", target, ("query", "key", "value"))
    weights.blocks("blocks", depth, _BLOCK | scales)
    weights.norm("norm", "encoder/norm")
    return {
        "width": width,
        "depth": depth,
        "heads": config.get("num_heads", _HEADS[config["architecture"].split("_")[1]]),
        "mlp_dim": hidden,
        "patch_size": patch,
        "layer_scale": bool(scale),
        "activation": "swiglu" if is_gated else "gelu",
    }


def _read_prefix(weights: Transfer) -> Json:
    weights.put("class_token", weights.take("cls_token").ravel())
    weights.put("registers", registers := weights.take("reg_token")[0])
    return {"registers": len(registers)}


def _read_positions(weights: Transfer, table: np.ndarray, first: int, patch: int) -> Size:
    weights.put("positions", table)
    return square_size(len(table) - first, patch, weights.origin)
