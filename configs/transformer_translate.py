"""The original Transformer, German to English. Give the pairs with --config.dataset=FOLDER.

(default)  a small one, sized for Multi30k and two cores
:base      the base model and schedule of Vaswani et al., for an accelerator. Unmeasured.
"""

from ml_collections import ConfigDict

import vit_jax


def small(config: ConfigDict) -> None:
    config.model.update(width=192, depth=3, heads=4, mlp_dim=384, norm_placement="pre")
    config.model.update(vocabulary=6000, dropout=0.15)
    config.optimizer.update(name="muon", muon_lr=0.01, beta2=0.98, muon_steps=4)
    config.update(batch=192, epochs=13, base_lr=4e-3, decay_type="linear", weight_decay=0.1)
    config.update(eval_every=400, grad_norm_clip=1.0)


def base(config: ConfigDict) -> None:
    config.model.dropout = 0.1
    config.optimizer.update(name="adam", beta2=0.98)
    config.update(batch=1024, total_steps=100_000, decay_type="rsqrt", warmup_steps=4000)
    config.base_lr = (config.model.width * config.warmup_steps) ** -0.5
    config.update(progress_every=100, eval_every=2000, checkpoint_every=2000)


PRESETS = {"default": small, "base": base}


def get_config(preset: str = "default") -> ConfigDict:
    config = vit_jax.default_config("translator")
    config.update(dataset="", label_smoothing=0.1, val_fraction=0.03)
    PRESETS[preset](config)
    return config
