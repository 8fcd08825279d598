"""A class for each pixel, from photos and their masks. Give them with --config.dataset=FOLDER.

(default)  a light decoder on a frozen DINOv2, in minutes on a laptop
:lora      low-rank adapters in the last six blocks, then that decoder, on a larger window
"""

from ml_collections import ConfigDict

import vit_jax


def frozen(config: ConfigDict) -> None:
    config.finetune.layers = 0
    config.update(batch=16, total_steps=1500, base_lr=2e-3, progress_every=50)


def lora(config: ConfigDict) -> None:
    frozen(config)
    config.segment.update(window_scale=1.6, start_steps=1000)
    config.finetune.update(lora_first=True, lora_layers=6, lora_rank=16, lora_alpha=32.0)
    config.augment.resized_crop = 0.7  # for the adapters, since the decoder reads cached tokens
    config.total_steps = 2000


PRESETS = {"default": frozen, "lora": lora}


def get_config(preset: str = "default") -> ConfigDict:
    config = vit_jax.default_config()
    config.update(task="segmentation", dataset="", pretrained="hf:facebook/dinov2-small")
    config.update(weight_decay=0.05, grad_norm_clip=1.0, eval_every=0)
    PRESETS[preset](config)
    return config
