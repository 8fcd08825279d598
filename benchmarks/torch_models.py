"""Our networks as a PyTorch user would write them, built from the fields of `config.model`.

Module names follow the Flax paths, so tests can copy weights across. This file imports no JAX.
"""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

ACTIVATIONS = {"relu": torch.relu_, "gelu": functional.gelu}


class Block(nn.Module):
    def __init__(self, width: int, heads: int, mlp_dim: int, epsilon: float) -> None:
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width, epsilon)
        self.qkv = nn.Linear(width, 3 * width)
        self.out = nn.Linear(width, width)
        self.mlp_norm = nn.LayerNorm(width, epsilon)
        self.up = nn.Linear(width, mlp_dim)
        self.down = nn.Linear(mlp_dim, width)

    def forward(self, x: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4).unbind()
        gathered = functional.scaled_dot_product_attention(query, key, value)
        x = x + self.out(gathered.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class LastBlock(Block):
    """Computes only the class token, which is all that the head reads."""

    def forward(self, x: Tensor) -> Tensor:
        y, weight, bias, width = self.attention_norm(x), self.qkv.weight, self.qkv.bias, x.shape[-1]
        query = functional.linear(y[:, :1], weight[:width], bias[:width])
        key, value = functional.linear(y, weight[width:], bias[width:]).chunk(2, dim=-1)
        heads = (z.unflatten(-1, (self.heads, -1)).transpose(1, 2) for z in (query, key, value))
        gathered = functional.scaled_dot_product_attention(*heads)
        x = x[:, :1] + self.out(gathered.transpose(1, 2).flatten(2))
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x))))


class ViT(nn.Module):
    """Pre-norm blocks, exact GELU and learned positions."""

    def __init__(self, model: dict[str, Any], shape: list[int], classes: int) -> None:
        super().__init__()
        width, patch = model["width"], model["patch_size"]
        self.has_token = model["pool"] == "token"
        tokens = shape[0] * shape[1] // patch**2 + self.has_token
        self.embedding = nn.Conv2d(shape[2], width, patch, patch)
        if self.has_token:
            self.class_token = nn.Parameter(torch.zeros(width))
        self.positions = nn.Parameter(0.02 * torch.randn(tokens, width))
        sizes = width, model["heads"], model["mlp_dim"] or 4 * width, model["epsilon"]
        kinds = [Block] * (model["depth"] - 1) + [LastBlock if self.has_token else Block]
        self.blocks = nn.Sequential(*(kind(*sizes) for kind in kinds))
        self.norm = nn.LayerNorm(width, model["epsilon"])
        self.head = nn.Linear(width, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.embedding(images).flatten(2).transpose(1, 2)
        if self.has_token:
            x = torch.cat([self.class_token.expand(len(x), 1, -1), x], dim=1)
        x = self.blocks(x + self.positions)
        return self.head(self.norm(x[:, 0]) if self.has_token else self.norm(x).mean(dim=1))


class BasicBlock(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, activation: str) -> None:
        super().__init__()
        self.activate = ACTIVATIONS[activation]
        self.conv1 = nn.Conv2d(inputs, width, 3, stride, 1, bias=False)
        self.norm1 = nn.BatchNorm2d(width)
        self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
        self.norm2 = nn.BatchNorm2d(width)
        self.projects = stride > 1
        if self.projects:
            self.conv_shortcut = nn.Conv2d(inputs, width, 1, stride, bias=False)
            self.norm_shortcut = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm2(self.conv2(self.activate(self.norm1(self.conv1(x)))))
        y += self.norm_shortcut(self.conv_shortcut(x)) if self.projects else x
        return self.activate(y)


class ResNet(nn.Module):
    """ResNet-18 or a CIFAR ResNet, with the CIFAR stem and projected shortcuts."""

    def __init__(self, model: dict[str, Any], shape: list[int], classes: int) -> None:
        super().__init__()
        is_18, self.activate = model["depth"] == 18, ACTIVATIONS[model["activation"]]
        widths = model["widths"] or ((64, 128, 256, 512) if is_18 else (16, 32, 64))
        self.embedding = nn.Conv2d(shape[2], widths[0], 3, 1, 1, bias=False)
        self.norm = nn.BatchNorm2d(widths[0])
        self.blocks, inputs = nn.Sequential(), widths[0]
        for stage, width in enumerate(widths):
            for index in range(2 if is_18 else model["depth"] // 6):
                stride = 2 if stage and not index else 1
                block = BasicBlock(inputs, width, stride, model["activation"])
                self.blocks.add_module(f"stage{stage}_{index}", block)
                inputs = width
        self.head = nn.Linear(inputs, classes)

    def forward(self, images: Tensor) -> Tensor:
        x = self.activate(self.norm(self.embedding(images)))
        return self.head(self.blocks(x).mean(dim=(2, 3)))


def build(model: dict[str, Any] | str, shape: list[int], classes: int) -> nn.Module:
    """`model` is our config's `model` group, or the name of a timm model."""
    if isinstance(model, str):
        import timm

        return timm.create_model(model, num_classes=classes)
    return {"vit": ViT, "resnet": ResNet}[model["kind"]](model, shape, classes)
