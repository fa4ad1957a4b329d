"""The built-in networks as nn.Modules. Those that train are in trainer/tasks, in C++."""

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Mlp(nn.Module):
    def __init__(self, widths: Sequence[int], batch_norm: bool, dropout: float) -> None:
        super().__init__()
        norm = nn.BatchNorm1d if batch_norm else nn.Identity
        self.norms = nn.ModuleList(norm(width) for width in widths[1:-1])
        self.layers = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(widths))
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Any:
        x = x.flatten(1)
        for layer, norm in zip(self.layers, self.norms, strict=False):
            x = self.dropout(norm(layer(x)).relu())
        return self.layers[-1](x)


class Cnn(nn.Module):
    def __init__(
        self, shape: Sequence[int], outputs: int, batch_norm: bool, dropout: float
    ) -> None:
        super().__init__()
        channels, height, width = shape
        self.conv1 = nn.Conv2d(channels, 32, 3, padding=1)
        self.bn1 = nn.BatchNorm2d(32) if batch_norm else nn.Identity()
        self.conv2 = nn.Conv2d(32, 64, 3, padding=1)
        self.bn2 = nn.BatchNorm2d(64) if batch_norm else nn.Identity()
        self.fc1 = nn.Linear(64 * (height // 4) * (width // 4), 128)
        self.bn3 = nn.BatchNorm1d(128) if batch_norm else nn.Identity()
        self.dropout = nn.Dropout(dropout)
        self.fc2 = nn.Linear(128, outputs)

    def forward(self, x: Tensor) -> Any:
        x = F.max_pool2d(self.bn1(self.conv1(x)), 2).relu()
        x = F.max_pool2d(self.bn2(self.conv2(x)), 2).relu()
        return self.fc2(self.dropout(self.bn3(self.fc1(x.flatten(1))).relu()))


def _convolution(before: int, after: int, side: int, stride: int) -> nn.Conv2d:
    return nn.Conv2d(before, after, side, stride, side // 2, bias=False)


class ResidualBlock(nn.Module):
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        stride = 1 if before == after else 2
        self.conv1, self.bn1 = _convolution(before, after, 3, stride), nn.BatchNorm2d(after)
        self.conv2, self.bn2 = _convolution(after, after, 3, 1), nn.BatchNorm2d(after)
        self.downsample = nn.Sequential()
        if before != after:
            self.downsample.extend([_convolution(before, after, 1, stride), nn.BatchNorm2d(after)])

    def forward(self, x: Tensor) -> Any:
        change = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
        return (change + self.downsample(x)).relu()


def _stage(before: int, after: int) -> nn.Sequential:
    return nn.Sequential(ResidualBlock(before, after), ResidualBlock(after, after))


class ResNet18(nn.Module):
    def __init__(self, channels: int, outputs: int, dropout: float) -> None:
        super().__init__()
        self.conv1, self.bn1 = _convolution(channels, 64, 7, 2), nn.BatchNorm2d(64)
        self.layer1, self.layer2 = _stage(64, 64), _stage(64, 128)
        self.layer3, self.layer4 = _stage(128, 256), _stage(256, 512)
        self.dropout = nn.Dropout(dropout)
        self.fc = nn.Linear(512, outputs)

    def forward(self, x: Tensor) -> Any:
        x = F.max_pool2d(self.bn1(self.conv1(x)).relu(), 3, 2, 1)
        x = self.layer4(self.layer3(self.layer2(self.layer1(x))))
        return self.fc(self.dropout(x.mean((2, 3))))


class Projection(nn.Module):
    """A linear layer whose weight is stored as GPT-2's are: [in, out]."""

    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(before, after))
        self.bias = nn.Parameter(torch.empty(after))

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.weight.T, self.bias)


class GptBlock(nn.Module):
    def __init__(self, width: int, heads: int, dropout: float) -> None:
        super().__init__()
        self.heads = heads
        self.ln_1, self.ln_2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.attn = nn.ModuleDict(
            {"c_attn": Projection(width, 3 * width), "c_proj": Projection(width, width)}
        )
        self.mlp = nn.ModuleDict(
            {"c_fc": Projection(width, 4 * width), "c_proj": Projection(4 * width, width)}
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor) -> Any:
        parts = self.attn["c_attn"](self.ln_1(x)).unflatten(2, (3, self.heads, -1))
        query, key, value = parts.permute(2, 0, 3, 1, 4)
        dropout = self.dropout.p if self.training else 0.0
        mixed = F.scaled_dot_product_attention(query, key, value, None, dropout, is_causal=True)
        x = x + self.dropout(self.attn["c_proj"](mixed.transpose(1, 2).flatten(2)))
        hidden = F.gelu(self.mlp["c_fc"](self.ln_2(x)), approximate="tanh")
        return x + self.dropout(self.mlp["c_proj"](hidden))


class GptBody(nn.Module):
    def __init__(self, config: Mapping[str, Any], vocabulary: int) -> None:
        super().__init__()
        width, heads, dropout = (config[f"model.{key}"] for key in ("width", "heads", "dropout"))
        self.wte = nn.Embedding(vocabulary, width)
        self.wpe = nn.Embedding(config["model.context"], width)
        self.dropout = nn.Dropout(dropout)
        self.h = nn.Sequential(
            *(GptBlock(width, heads, dropout) for _ in range(config["model.layers"]))
        )
        self.ln_f = nn.LayerNorm(width)

    def forward(self, tokens: Tensor) -> Any:
        positions = torch.arange(tokens.shape[1], device=tokens.device)
        return self.ln_f(self.h(self.dropout(self.wte(tokens) + self.wpe(positions))))


class Gpt(nn.Module):
    def __init__(self, config: Mapping[str, Any], vocabulary: int) -> None:
        super().__init__()
        self.transformer = GptBody(config, vocabulary)
        self.lm_head = nn.Linear(config["model.width"], vocabulary, bias=False)
        self.lm_head.weight = self.transformer.wte.weight

    def forward(self, tokens: Tensor) -> Any:
        return self.lm_head(self.transformer(tokens))


def build_network(config: Mapping[str, Any], shape: Sequence[int], outputs: int) -> nn.Module:
    """The network that model.name names, for inputs of this shape."""
    name, dropout = config["model.name"], config["model.dropout"]
    if name == "gpt":
        return Gpt(config, outputs)
    if name == "resnet18":
        return ResNet18(shape[0], outputs, dropout)
    if name == "cnn":
        return Cnn(shape, outputs, config["model.batch_norm"], dropout)
    widths = [math.prod(shape), *config["model.hidden"], outputs]
    return Mlp(widths, config["model.batch_norm"], dropout)
