"""A config for `vit-jax plan`: ViT-L/16 at 224 pixels with AdamW, sharded."""

from ml_collections import ConfigDict

import vit_jax


def get_config() -> ConfigDict:
    config = vit_jax.default_config("ViT-L/16")
    config.update(dataset="cifar10", image_size=224, batch=8, sharding="fsdp")
    return config
