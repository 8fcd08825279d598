"""Writes stored/: tiny random models saved by transformers and timm, with those libraries' outputs.

python -m tests.pretrained.make_stored  (needs torch, torchvision, transformers and timm)
"""

import json
from pathlib import Path

import numpy as np
import timm
import torch
import transformers as hf
from PIL import Image

from benchmarks.source_worker import Source

STORED = Path(__file__).with_name("stored")
LABELS = {"id2label": {0: "ant", 1: "bee", 2: "cow"}}
STATISTICS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.25]}
VIT = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "patch_size": 8}


def randomized(model):
    for name, value in model.state_dict().items():
        if "running_var" in name or (value.ndim == 1 and name.endswith("weight")):
            value.uniform_(0.5, 1.5)
        elif value.is_floating_point():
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
    return {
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


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, (model, processor) in transformers_models().items():
        randomized(model).save_pretrained(STORED / name)
        processor.save_pretrained(STORED / name)
    save_timm(
        "timm-vit",
        "vit_tiny_patch16_224",
        img_size=32,
        patch_size=8,
        embed_dim=12,
        depth=2,
        mlp_ratio=1,
    )
    save_timm("timm-resnet", "resnet50", layers=[1, 2, 1, 1], channels=[2, 2, 2, 4])

    random = np.random.default_rng(0)
    coarse = Image.fromarray(random.integers(0, 256, (6, 8, 3), np.uint8))
    coarse.resize((83, 57), Image.Resampling.BICUBIC).save(STORED / "photo.jpg")
    np.save(STORED / "pixels.npy", random.integers(0, 256, (2, 32, 32, 3), np.uint8))
    outputs = {}
    for folder in sorted(path for path in STORED.iterdir() if path.is_dir()):
        source = Source(str(folder))
        outputs[folder.name] = {
            "pixels": source.from_pixels(str(STORED / "pixels.npy")),
            "photo": source.from_files([str(STORED / "photo.jpg")]),
        }
    (STORED / "outputs.json").write_text(json.dumps(outputs) + "\n")
