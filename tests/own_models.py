"""Models as a user would write them, on stock Flax layers alone."""

import flax.linen as nn
import jax


class Unit(nn.Module):
    groups: int

    @nn.compact
    def __call__(self, x, train):
        x = nn.Conv(8, (3, 3), feature_group_count=self.groups, use_bias=False)(x)
        return nn.gelu(nn.BatchNorm(use_running_average=not train, momentum=0.5)(x))


class Small(nn.Module):
    classes: int
    dropout: float = 0.2

    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(8, (2, 2), 2)(images)
        x = Unit(groups=8)(Unit(groups=2)(x, train), train=train).mean((1, 2))
        x = nn.BatchNorm(use_running_average=not train, momentum=0.5)(x)
        return nn.Dense(self.classes)(nn.Dropout(self.dropout, deterministic=not train)(x))


class Wide(nn.Module):
    """Wide enough for bfloat16 products."""

    classes: int

    @nn.compact
    def __call__(self, images, train):
        x = nn.Conv(32, (2, 2), 2)(nn.gelu(nn.Conv(16, (3, 3))(images))).reshape(
            len(images), -1, 32
        )
        return nn.Dense(self.classes)(nn.DenseGeneral((2, 16))(x).mean((1, 2)))


class Linear(nn.Module):
    classes: int
    habit: str = ""  # something that the parts of a batch cannot do apart

    @nn.compact
    def __call__(self, images, train):
        x = images.reshape(len(images), -1)
        if train and self.habit == "centres":
            x = x - x.mean(axis=0)
        if train and self.habit == "draws":
            x = x + jax.random.normal(self.make_rng("noise"), x.shape)
        if self.habit == "shares a mask":
            x = nn.Dropout(0.5, broadcast_dims=(0,))(x, not train)
        return nn.Dense(self.classes)(x)
