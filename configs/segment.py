"""A class for each pixel, from photos and their masks. Give them with --config.dataset=FOLDER.

(default)  a light decoder on a frozen DINOv2, in minutes on a laptop
:lora      that decoder on twice as many patches, then low-rank adapters in the last six blocks
"""

from ml_collections import ConfigDict

import vit_jax


def frozen(config: ConfigDict) -> None:
    config.finetune.layers = 0
    config.update(batch=16, total_steps=1500, base_lr=2e-3, progress_every=50)


def lora(config: ConfigDict) -> None:
    config.segment.update(window_scale=1.4, start_steps=2000)
    config.finetune.update(lora=True, lora_layers=6)
    config.augment.resized_crop = 0.7
    config.update(batch=4, total_steps=750, base_lr=5e-4, progress_every=5, checkpoint_every=50)


PRESETS = {"default": frozen, "lora": lora}


def get_config(preset: str = "default") -> ConfigDict:
    config = vit_jax.default_config()
    config.update(task="segmentation", dataset="", pretrained="hf:facebook/dinov2-small")
    config.update(weight_decay=0.05, grad_norm_clip=1.0, eval_every=0)
    PRESETS[preset](config)
    return config
