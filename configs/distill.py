"""A small, fast student learns from a trained model. Give it with --config.teacher=RUN.

The data is the teacher's own, unless --config.dataset names other data with the same classes.
--config.unlabelled=FOLDER adds photos that only the teacher labels.
"""

from ml_collections import ConfigDict

import vit_jax


def get_config() -> ConfigDict:
    config = vit_jax.default_config()
    config.update(teacher="", dataset="")
    config.pretrained = "hf:timm/mobilenetv4_conv_small.e2400_r224_in1k"
    config.augment.update(resized_crop=0.3, flip="random")
    config.update(batch=32, batch_eval=64, epochs=10, base_lr=1e-4, decay_type="linear")
    config.update(weight_decay=0.05, grad_norm_clip=1.0, eval_every=200, checkpoint_every=100)
    return config
