"""Your own photos, on a pretrained model. Give them with --config.dataset=FOLDER.

(default)  a linear probe: the model stays frozen and only a head is fitted, in minutes on a laptop
:best      the same on SigLIP, which tells similar things apart better, at three times the compute
:small     the same on MobileNetV4, at a thirtieth of the compute: the quick choice
:lora      the probe, and then low-rank adapters in the last six blocks
:full      the probe, LoRA, and then every layer, the earlier ones more slowly.
           With --config.finetune.layers=2, only the last two blocks do.
"""

from ml_collections import ConfigDict

import vit_jax


def probe(config: ConfigDict) -> None:
    config.finetune.probe = True


def best(config: ConfigDict) -> None:
    probe(config)
    config.pretrained = "hf:google/siglip-base-patch16-224"


def small(config: ConfigDict) -> None:
    probe(config)
    config.pretrained = "hf:timm/mobilenetv4_conv_small.e2400_r224_in1k"


def lora(config: ConfigDict) -> None:
    config.finetune.update(lora=True, lora_layers=6, head="refit")
    config.augment.update(resized_crop=0.5, flip="random", turn=True)
    config.update(batch=16, batch_eval=64, total_steps=600, base_lr=5e-4, warmup_fraction=0.1)
    config.update(weight_decay=0.05, grad_norm_clip=1.0)
    config.update(progress_every=5, eval_every=0, checkpoint_every=100)


def full(config: ConfigDict) -> None:
    lora(config)
    config.finetune.update(lora=False, lora_first=True, layer_decay=0.75)
    config.base_lr = 2e-5


PRESETS = {"default": probe, "best": best, "small": small, "lora": lora, "full": full}


def get_config(preset: str = "default") -> ConfigDict:
    config = vit_jax.default_config()
    config.update(dataset="", pretrained="hf:facebook/dinov2-small")
    PRESETS[preset](config)
    return config
