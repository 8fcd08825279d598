"""The usual claims about ViTs and ResNets, tested on CIFAR-10 at equal compute: `vit-jax study`.

(default)  1e13 FLOPs for most runs, for a CPU
:full      1e15 FLOPs and three seeds for all, for an accelerator. Unmeasured.
"""

from typing import Any

from ml_collections import ConfigDict

import vit_jax

PRESETS = {"default": 1e13, "full": 1e15}
TENTH = {"train_split": "train[:4800]", "val_split": "train[48000:]"}
PLAIN = {"augment.crop": 0, "augment.flip": "none"}
SIZES = {  # the recipes' own are shaped for ten times the FLOPs
    "vit_cifar": {"model.width": 96, "model.depth": 4, "model.mlp_dim": 192, "batch": 128},
    "resnet_cifar": {"model.widths": (32, 64, 128), "batch": 128},
}
STANDARD = {"model.init": "standard", "model.relative_bias": False, "model.local_init": 0.0}
RATE_SEARCH = {
    "factors": (0.5, 1.0, 2.0, 4.0),
    "share": {  # of a run's length; for the others it is a quarter
        "vit-short": 1.0,  # a quarter would be 40 steps
        "resnet-short": 1.0,
        "vit-tenth": 0.5,  # a quarter would end before the images have been seen four times
        "resnet-tenth": 0.5,
        "vit-tenth-plain": 0.5,
        "resnet-tenth-plain": 0.5,
    },
}
QUESTIONS = {
    "ViT against ResNet": ("vit", "resnet"),
    "Accuracy against compute": (
        "vit-short",
        "vit",
        "vit-long",
        "resnet-short",
        "resnet",
        "resnet-long",
    ),
    "Patch 4 against patch 8": ("vit", "vit-patch8"),
    "A tenth of the data": ("vit", "vit-tenth", "resnet", "resnet-tenth"),
    "Augmentation": ("vit-tenth", "vit-tenth-plain", "resnet-tenth", "resnet-tenth-plain"),
    "From scratch against transfer": (
        "vit-tenth",
        "vit-transfer",
        "resnet-tenth",
        "resnet-transfer",
    ),
    "LayerNorm placement": ("vit", "vit-post", "vit-mixed"),
    "Positions": ("vit", "vit-standard-init", "vit-no-positions"),
    "BatchNorm against LayerNorm at a batch of 2": ("resnet-batchnorm", "resnet-layernorm"),
}


def get_config(preset: str = "default") -> ConfigDict:
    budget = PRESETS[preset]

    def scratch(name: str, changes: dict[str, Any]) -> ConfigDict:
        config = vit_jax.load_config(name)
        config.update(train_split="train[:48000]", val_split="train[48000:]")
        config.update(total_flops=budget, eval_every=75, checkpoint_every=500, dtype="auto")
        config.augment.scales = (1.0,)  # so that the curves show the models, not the schedule
        config.update_from_flattened_dict((SIZES[name] if preset == "default" else {}) | changes)
        return config

    def transfer(model: str, image_size: int) -> ConfigDict:
        config = vit_jax.load_config("finetune")
        config.update(dataset="cifar10", pretrained=model, **TENTH)
        config.image_size = image_size if preset == "default" else 224
        return config

    # With a part of 2 images at a time, BatchNorm sees a tiny batch while the optimizer does not.
    tiny = {"accum_steps": 64 if preset == "default" else 128}
    short, long = {"total_flops": 0.3 * budget}, {"total_flops": 3 * budget}
    variants = {
        "vit": scratch("vit_cifar", {}),
        "resnet": scratch("resnet_cifar", {}),
        "vit-short": scratch("vit_cifar", short),
        "resnet-short": scratch("resnet_cifar", short),
        "vit-long": scratch("vit_cifar", long),
        "resnet-long": scratch("resnet_cifar", long),
        "vit-patch8": scratch("vit_cifar", {"model.patch_size": 8}),
        "vit-tenth": scratch("vit_cifar", TENTH),
        "resnet-tenth": scratch("resnet_cifar", TENTH),
        "vit-tenth-plain": scratch("vit_cifar", TENTH | PLAIN),
        "resnet-tenth-plain": scratch("resnet_cifar", TENTH | PLAIN),
        "vit-post": scratch("vit_cifar", {"model.norm_placement": "post"}),
        "vit-mixed": scratch("vit_cifar", {"model.norm_placement": "mixed"}),
        "vit-standard-init": scratch("vit_cifar", STANDARD),
        "vit-no-positions": scratch("vit_cifar", STANDARD | {"model.positions": "none"}),
        "resnet-batchnorm": scratch("resnet_cifar", tiny),
        "resnet-layernorm": scratch("resnet_cifar", tiny | {"model.norm": "layer"}),
        "vit-transfer": transfer("hf:facebook/dinov2-small", 112),
        "resnet-transfer": transfer("hf:timm/resnet18.a1_in1k", 160),
    }
    seeds = {"vit": 3, "resnet": 3} if preset == "default" else 3
    return ConfigDict(
        {"variants": variants, "seeds": seeds, "questions": QUESTIONS, "rate_search": RATE_SEARCH}
    )
