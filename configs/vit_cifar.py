"""A plain ViT on CIFAR-10, from scratch, within 1e14 FLOPs."""

from ml_collections import ConfigDict

import vit_jax


def get_config(preset: str = "") -> ConfigDict:
    config = vit_jax.default_config("vit")
    config.val_fraction = 0.04
    if preset == "bench":
        config.model.update(patch_size=4, width=192, depth=6, heads=3, mlp_dim=768)
        config.augment.update(crop=4, flip="random")
        config.update(weight_decay=0.05)
        return config
    config.model.update(width=96, depth=4, heads=4, mlp_dim=192, pool="average")
    config.model.update(init="mimetic", local_init=8.0, whiten=True)
    config.augment.update(crop=1, flip="alternate")
    config.optimizer.update(name="muon", muon_lr=0.02, beta2=0.99, muon_steps=4)
    config.update(epochs=1.55, base_lr=2e-3, decay_type="linear", label_smoothing=0.1)
    return config
