"""A small ViT on the Fashion-MNIST sample that ships with the package. It needs no download."""

from ml_collections import ConfigDict

import vit_jax


def get_config() -> ConfigDict:
    config = vit_jax.default_config("vit")
    config.dataset = "fashion_mnist_sample"
    config.model.update(patch_size=7, width=64, depth=4, heads=4, mlp_dim=128)
    config.model.update(init="mimetic", local_init=8.0, whiten=True)
    config.augment.update(crop=1, flip="alternate")
    config.optimizer.update(name="muon", muon_lr=0.02, beta2=0.99)
    config.update(epochs=20, base_lr=2e-3, decay_type="linear", weight_decay=0.05)
    config.update(label_smoothing=0.1, eval_every=200)
    return config
