"""Your own model, data, optimizer, loss and callback: an MLP-Mixer (Tolstikhin et al., 2021).

python examples/mlp_mixer.py [WORKDIR] [STEPS]
"""

import sys

import flax.linen as nn
import numpy as np
import optax

import vit_jax


def mlp(x, hidden):
    return nn.Dense(x.shape[-1])(nn.gelu(nn.Dense(hidden)(x)))


class MixerBlock(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = x + mlp(nn.LayerNorm()(x).swapaxes(1, 2), 32).swapaxes(1, 2)  # across the patches
        y = mlp(nn.LayerNorm()(x), 64)  # across the channels
        return x + nn.Dropout(0.1, deterministic=not train)(y)


class Mixer(nn.Module):
    classes: int

    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(32, (4, 4), strides=4)(images).reshape(len(images), -1, 32)
        for _ in range(2):
            x = MixerBlock()(x, train)
        return nn.Dense(self.classes)(nn.LayerNorm()(x).mean(axis=1))


def stripes(count, seed):
    """Noisy 16x16 images of stripes, whose direction is the class: uint8 images, integer labels."""
    random = np.random.default_rng(seed)
    labels, (y, x) = random.integers(4, size=count), np.mgrid[:16, :16]
    waves = np.sin(np.stack([x, y, x + y, x - y])[labels] + random.uniform(0, 7, (count, 1, 1)))
    return (128 + 40 * waves + random.uniform(-80, 80, waves.shape)).astype(np.uint8), labels


def main(workdir="runs/mixer", steps=300):
    config = vit_jax.default_config()
    config.update(batch=32, total_steps=int(steps), progress_every=50)
    test_images, test_labels = stripes(200, seed=1)

    vit_jax.train(
        config,
        workdir,
        model=Mixer(classes=4),
        data={"train": stripes(2000, seed=0), "test": (test_images, test_labels)},
        optimizer=optax.lion(1e-3),
        loss=optax.softmax_cross_entropy,
        callbacks=[lambda step, metrics: print(f"step {step}: loss {metrics['train_loss']:.3f}")],
    )

    probabilities = vit_jax.load(workdir, model=Mixer(classes=4)).predict(test_images)
    print(f"accuracy {np.mean(probabilities.argmax(axis=1) == test_labels):.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
