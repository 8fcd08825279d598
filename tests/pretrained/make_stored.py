"""Writes stored/: tiny random models saved by transformers and timm, with those libraries' outputs.

python -m tests.pretrained.make_stored  (needs torch, torchvision, transformers and timm)

It adds the models that are missing, and leaves the others as they are.
"""

import json
from pathlib import Path
from unittest import mock

import numpy as np
import sentencepiece
import timm
import torch
import transformers as hf
from PIL import Image
from timm.models import mobilenetv3

from benchmarks.source_worker import Source

STORED = Path(__file__).with_name("stored")
LABELS = {"id2label": {0: "ant", 1: "bee", 2: "cow"}}
STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
VIT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}
CAPTIONS = [f"this is a photo of {name}." for name in ("ant", "honey bee", "cow")]
CONVNEXT = {"depths": [1, 2], "hidden_sizes": [4, 6], "num_stages": 2}
TIMM_VIT = {"img_size": 32, "patch_size": 8, "embed_dim": 12, "depth": 2, "mlp_ratio": 1}
TIMM_CONVNEXT = {"depths": [1, 1, 2, 1], "dims": [4, 6, 6, 8]}
TIMM = {
    "vit": ("vit_tiny_patch16_224", TIMM_VIT),
    "resnet": ("resnet50", {"layers": [1, 2, 1, 1], "channels": [2, 2, 2, 4]}),
    "dinov2-registers": ("vit_small_patch14_reg4_dinov2", TIMM_VIT),
    "dinov3": ("vit_small_patch16_dinov3", TIMM_VIT | {"embed_dim": 16, "num_heads": 2}),
    "dinov3-plus": (
        "vit_small_plus_patch16_dinov3_qkvb",
        TIMM_VIT | {"num_heads": 3, "global_pool": "token"},
    ),
    "siglip": ("vit_base_patch16_siglip_224", TIMM_VIT | {"num_heads": 2}),
    "convnext": ("convnext_atto", TIMM_CONVNEXT),
    "convnextv2": ("convnextv2_tiny", TIMM_CONVNEXT),
    "mobilenet": ("mobilenetv4_conv_medium", {}),
}
MOBILE_BLOCKS = [  # one of each kind
    ["er_r1_k3_s2_e2_c8", "er_r1_k3_s1_e1_c8", "cn_r1_k1_s1_e1_c8"],
    ["uir_r1_a5_k3_s2_e2_c8", "uir_r1_a0_k5_s1_e2_c8", "uir_r1_a0_k0_s1_e2_c8"],
    ["uir_r1_a3_k0_s2_e2_c16"],
    ["cn_r1_k1_s1_c16"],
]


def randomized(model):
    for name, value in model.state_dict().items():
        if "running_var" in name or (value.ndim == 1 and name.endswith("weight")):
            value.uniform_(0.5, 1.5)
        elif value.is_floating_point() and value.numel():
            value.normal_(0, value[0].numel() ** -0.5 if name.endswith("weight") else 0.3)
    return model


def transformers_models():
    square = hf.ViTImageProcessor(size={"height": 32, "width": 32}, **STATISTICS)
    cropping = hf.BitImageProcessor(
        size={"shortest_edge": 37}, crop_size={"height": 32, "width": 32}, **STATISTICS
    )
    convnext = hf.ConvNextImageProcessor(
        size={"shortest_edge": 32}, crop_pct=0.875, resample=3, **STATISTICS
    )
    vit = {**VIT, "image_size": 32, "intermediate_size": 12}
    dino = hf.Dinov2Config(**VIT, image_size=56, mlp_ratio=2, **LABELS)
    resnet = {"embedding_size": 6, "hidden_sizes": [8, 16], "depths": [2, 1], **LABELS}
    registers = {**VIT, "image_size": 56, "num_register_tokens": 2, **LABELS}
    dinov3 = {**VIT, "hidden_size": 16, "image_size": 32, "intermediate_size": 12}
    gated = {"use_gated_mlp": True, "hidden_act": "silu", "num_register_tokens": 4}
    squeezing = hf.DINOv3ViTImageProcessor(size={"height": 32, "width": 32}, **STATISTICS)
    text = {k: v for k, v in vit.items() if k not in ("patch_size", "image_size")}
    text |= {"vocab_size": 30, "max_position_embeddings": 32, "bos_token_id": 0, "eos_token_id": 1}
    siglip = hf.SiglipConfig(vision_config=vit, text_config=text, **LABELS)
    bicubic = hf.SiglipImageProcessor(size={"height": 32, "width": 32})
    return {
        "dinov2-registers": (
            hf.Dinov2WithRegistersForImageClassification(hf.Dinov2WithRegistersConfig(**registers)),
            cropping,
        ),
        "dinov2-swiglu-headless": (
            hf.AutoModel.from_config(
                hf.Dinov2WithRegistersConfig(**registers, use_swiglu_ffn=True)
            ),
            cropping,
        ),
        "dinov3-headless": (hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**dinov3)), squeezing),
        "dinov3-plus-headless": (
            hf.DINOv3ViTModel(hf.DINOv3ViTConfig(**dinov3, **gated)),
            squeezing,
        ),
        "siglip": (hf.SiglipForImageClassification(siglip), bicubic),
        "siglip-headless": (hf.SiglipModel(siglip), bicubic),
        "siglip-vision-headless": (hf.SiglipVisionModel(siglip.vision_config), bicubic),
        "convnext": (
            hf.ConvNextForImageClassification(hf.ConvNextConfig(**CONVNEXT, **LABELS)),
            convnext,
        ),
        "convnextv2-headless": (hf.ConvNextV2Model(hf.ConvNextV2Config(**CONVNEXT)), convnext),
        "vit": (hf.ViTForImageClassification(hf.ViTConfig(**vit, **LABELS)), square),
        "vit-headless": (
            hf.ViTModel(
                hf.ViTConfig(**vit, qkv_bias=False, hidden_act="gelu_new", layer_norm_eps=0.1)
            ),
            square,
        ),
        "dinov2": (hf.Dinov2ForImageClassification(dino), cropping),
        "dinov2-headless": (hf.Dinov2Model(dino), cropping),
        "resnet": (hf.ResNetForImageClassification(hf.ResNetConfig(**resnet)), convnext),
        "resnet-basic": (
            hf.ResNetForImageClassification(hf.ResNetConfig(**resnet, layer_type="basic")),
            convnext,
        ),
    }


def save_timm(name, architecture, **arguments):
    overlay = {"input_size": (3, 32, 32), "crop_pct": 0.9}
    model = timm.create_model(
        architecture, num_classes=3, pretrained_cfg_overlay=overlay, **arguments
    )
    labels = {"label_names": ["ant", "bee", "cow"]}
    timm.models.save_for_hf(randomized(model), STORED / name, labels, arguments, True)


def save_tokenizer(folder):
    ids = {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1}
    with (folder / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(CAPTIONS * 9),
            model_writer=file,
            vocab_size=30,
            hard_vocab_limit=False,
            normalization_rule_name="identity",
            **ids,
        )
    hf.SiglipTokenizer(str(folder / "spiece.model")).save_pretrained(folder)


def tiny_mobilenet(variant, pretrained, create=mobilenetv3._create_mnv3, **options):
    """timm takes no arguments that would make one small enough to store."""
    tiny = {"block_args": mobilenetv3.decode_arch_def(MOBILE_BLOCKS), "stem_size": 8}
    return create(variant, pretrained, **options | tiny | {"num_features": 12})


def save_inputs():
    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
    coarse.resize((83, 57), Image.Resampling.BICUBIC).save(STORED / "photo.jpg")
    np.save(STORED / "pixels.npy", random.integers(0, 256, (2, 32, 32, 3), np.uint8))


def source_outputs(name):
    source, pixels = Source(str(STORED / name)), str(STORED / "pixels.npy")
    found = {
        "pixels": source.from_pixels(pixels),
        "photo": source.from_files([str(STORED / "photo.jpg")]),
    }
    if name == "siglip-headless":
        found["captions"] = source.from_captions(pixels, CAPTIONS)
    return found


@mock.patch.object(mobilenetv3, "_create_mnv3", tiny_mobilenet)
def main():
    torch.manual_seed(0)
    for name, (model, processor) in transformers_models().items():
        if not (STORED / name).exists():
            randomized(model).save_pretrained(STORED / name)
            processor.save_pretrained(STORED / name)
            if name == "siglip-headless":
                save_tokenizer(STORED / name)
    for name, (architecture, arguments) in TIMM.items():
        if not (STORED / f"timm-{name}").exists():
            save_timm(f"timm-{name}", architecture, **arguments)
    if not (STORED / "pixels.npy").exists():
        save_inputs()
    outputs = {x.name: source_outputs(x.name) for x in sorted(STORED.iterdir()) if x.is_dir()}
    (STORED / "outputs.json").write_text(json.dumps(outputs) + "\n")


if __name__ == "__main__":
    main()
