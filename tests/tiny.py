"""A config that trains in a second. 90 training images make an epoch of 5.6 steps."""

import vit_jax


def get_config(kind="vit"):
    config = vit_jax.default_config(kind)
    config.update(dataset="fashion_mnist_sample", train_split="train[:100]", test_split="test[:37]")
    config.update(batch=16, total_steps=12, base_lr=3e-3, dtype="float32")  # the same on every CPU
    config.update(progress_every=3, eval_every=6, checkpoint_every=4, report=False)
    config.augment.update(crop=2, flip="random")
    if kind == "vit":
        config.model.update(patch_size=7, width=16, depth=1, heads=2, mlp_dim=16)
    else:
        config.model.update(design="pooled", depth=8, widths=(8, 8, 8))
        config.image_size = 8
    return config
