"""MobileNetV4 (Qin et al., 2024), in its sizes without attention."""

from typing import TYPE_CHECKING

import flax.linen as nn
from jaxtyping import Array, Float

from vit_jax.models.layers import FeatureMap, feature_norm

if TYPE_CHECKING:
    from vit_jax.models.mobilenet.family import BlockShape, MobileNetConfig

_EPSILON = 1e-5


class ConvNorm(nn.Module):
    width: int
    size: int = 1
    stride: int = 1
    groups: int = 1

    @nn.compact
    def __call__(self, x: FeatureMap, train: bool) -> FeatureMap:
        geometry = (self.size, self.size), self.stride, self.size // 2
        options = {"feature_group_count": self.groups, "use_bias": False, "name": "conv"}
        x = nn.Conv(self.width, *geometry, **options)(x)  # type: ignore[arg-type]
        return feature_norm(x, "batch", _EPSILON, train, name="norm")


class MobileBlock(nn.Module):
    """A `conv` alone; or an inverted bottleneck, which widens, narrows again, and adds its input.

    A `fused` one widens with a full convolution. A `universal` one widens each pixel alone, and may
    have a depthwise convolution before that, after it, or both.
    """

    shape: "BlockShape"

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> FeatureMap:
        shape, inputs = self.shape, x.shape[-1]
        if shape.kind == "conv":
            return nn.relu(ConvNorm(shape.width, shape.size, shape.stride, name="main")(x, train))
        if shape.kind == "fused":
            y = nn.relu(ConvNorm(shape.hidden, shape.size, shape.stride, name="up")(x, train))
        else:
            y, stride = x, 1 if shape.size else shape.stride
            if shape.first_size:
                y = ConvNorm(inputs, shape.first_size, stride, inputs, name="first")(y, train)
            y = nn.relu(ConvNorm(shape.hidden, name="up")(y, train))
            if shape.size:
                middle = ConvNorm(
                    shape.hidden, shape.size, shape.stride, shape.hidden, name="middle"
                )
                y = nn.relu(middle(y, train))
        y = ConvNorm(shape.width, name="down")(y, train)
        return x + y if shape.stride == 1 and inputs == shape.width else y


class MobileNet(nn.Module):
    config: "MobileNetConfig"

    @nn.compact
    def __call__(self, x: FeatureMap, *, train: bool) -> Float[Array, "batch features"]:
        x = nn.relu(ConvNorm(self.config.stem_width, 3, 2, name="stem")(x, train))
        for index, shape in enumerate(self.config.blocks):
            x = MobileBlock(shape, name=f"block{index}")(x, train=train)
        x = x.mean(axis=(1, 2), keepdims=True)
        return nn.relu(ConvNorm(self.config.last_width, name="last")(x, train))[:, 0, 0]
