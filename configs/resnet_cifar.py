"""A ResNet on CIFAR-10, from scratch, within 1e14 FLOPs."""

from ml_collections import ConfigDict

import vit_jax


def get_config(preset: str = "") -> ConfigDict:
    config = vit_jax.default_config("resnet")
    config.val_fraction = 0.04
    if preset:
        config.model.depth = int(preset[6:])
        config.augment.update(crop=4, flip="random")
        config.update(weight_decay=0.05)
        return config
    config.model.update(design="pooled", depth=8, widths=(32, 96, 128), activation="gelu")
    config.augment.update(crop=2, flip="alternate")
    config.optimizer.update(name="muon", muon_lr=0.05, momentum=0.7, beta2=0.99, muon_steps=3)
    config.update(batch=256, epochs=2, base_lr=0.02, decay_type="linear", label_smoothing=0.2)
    return config
