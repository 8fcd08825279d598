"""Residual networks for CIFAR-10, from scratch.

(default)  a shallow, wide network, which reaches 92% in minutes on a CPU
:record    a deeper one, trained for longer
:resnet18, :resnet20, ..., :resnet110  He et al.'s networks, with AdamW
:full      for an accelerator. It aims at 96% and is unmeasured.
"""

import functools

from ml_collections import ConfigDict

import vit_jax


def budget(config: ConfigDict) -> None:
    config.model.update(design="pooled", depth=8, widths=(48, 128, 192), activation="gelu")
    config.augment.update(crop=2, flip="alternate", scales=(0.5, 0.75, 0.75, 1.0))
    config.optimizer.update(name="muon", muon_lr=0.1, momentum=0.7, beta2=0.99, muon_steps=3)
    config.update(batch=256, epochs=15, base_lr=0.04, decay_type="linear")
    config.update(weight_decay=0.05, label_smoothing=0.2)


def record(config: ConfigDict) -> None:
    budget(config)
    config.model.update(depth=11, widths=(64, 192, 256))
    config.augment.update(crop=3, cutout=8)
    config.update(batch=512, epochs=50, val_fraction=0.01, eval_every=1000, checkpoint_every=500)


def classic(config: ConfigDict, depth: int) -> None:
    config.model.depth = depth
    config.augment.update(crop=4, flip="random")
    config.update(batch=128, epochs=30, base_lr=5e-3, weight_decay=0.05)


def full(config: ConfigDict) -> None:
    budget(config)
    config.model.update(depth=11, widths=(128, 384, 512))
    config.augment.update(crop=4, cutout=12, scales=(1.0,))
    config.update(batch=1024, epochs=60, progress_every=50, eval_every=1000, checkpoint_every=1000)


PRESETS = {
    "default": budget,
    "record": record,
    "full": full,
    **{
        f"resnet{n}": functools.partial(classic, depth=n) for n in (18, 20, 32, 34, 44, 50, 56, 110)
    },
}


def get_config(preset: str = "default") -> ConfigDict:
    config = vit_jax.default_config("resnet")
    config.update(dataset="cifar10", image_size=32, val_fraction=0.04)
    PRESETS[preset](config)
    return config
