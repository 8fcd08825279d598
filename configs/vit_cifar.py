"""Vision Transformers for CIFAR-10, from scratch.

(default)  a plain ViT, which trains in minutes on a CPU
:conv      with a convolutional stem, which is more accurate
:textbook  patch 4, mixed LayerNorm placement, ReLU and Adam
:bench     the network that benchmarks/step_speed.py times
:full      for an accelerator. It aims at 96% and is unmeasured.
"""

from ml_collections import ConfigDict

import vit_jax


def plain(config: ConfigDict) -> None:
    config.model.update(patch_size=4, width=128, depth=5, heads=4, mlp_dim=256, pool="average")
    config.model.update(init="mimetic", whiten=True, relative_bias=True, local_init=4.0)
    config.augment.update(crop=2, flip="alternate", scales=(0.5, 0.75, 0.75, 1.0))
    config.optimizer.update(name="muon", muon_lr=0.04, beta2=0.99, muon_steps=4)
    config.update(batch=256, epochs=11.8, base_lr=4e-3, decay_type="linear")
    config.update(weight_decay=0.05, label_smoothing=0.1, dtype="int8")


def conv(config: ConfigDict) -> None:
    plain(config)
    config.model.update(stem="conv", stem_widths=(64, 128, 128), depth=2, mlp_dim=128)
    config.model.update(relative_bias=False, local_init=0.0)
    config.optimizer.update(muon_lr=0.07, momentum=0.8, muon_steps=3)
    config.update(epochs=23, base_lr=0.01, label_smoothing=0.2)


def textbook(config: ConfigDict) -> None:
    config.model.update(patch_size=4, width=96, depth=4, heads=4)
    config.model.update(norm_placement="mixed", activation="relu")
    config.augment.update(crop=2, flip="random")
    config.optimizer.name = "adam"
    config.update(epochs=10, base_lr=1e-3, warmup_fraction=0.1, grad_norm_clip=1.0)


def bench(config: ConfigDict) -> None:
    config.model.update(patch_size=4, width=192, depth=6, heads=3, mlp_dim=768)
    config.augment.update(crop=4, flip="random")
    config.update(batch=128, base_lr=1e-3, weight_decay=0.05)


def full(config: ConfigDict) -> None:
    config.model.update(stem="conv", stem_widths=(64,), patch_size=2, pool="average")
    config.model.update(width=256, depth=7, heads=4, mlp_dim=512, init="mimetic")
    config.model.stochastic_depth = 0.1
    config.augment.update(
        crop=4, flip="alternate", randaugment=2, erase=0.25, mixup=0.8, cutmix=1.0
    )
    config.optimizer.update(name="muon", muon_lr=0.01, beta2=0.99)
    config.update(batch=512, epochs=300, base_lr=1e-3, weight_decay=0.05, label_smoothing=0.1)
    config.update(progress_every=100, eval_every=1000, checkpoint_every=2000)


PRESETS = {"default": plain, "conv": conv, "textbook": textbook, "bench": bench, "full": full}


def get_config(preset: str = "default") -> ConfigDict:
    config = vit_jax.default_config("vit")
    config.update(dataset="cifar10", image_size=32, val_fraction=0.04)
    PRESETS[preset](config)
    return config
