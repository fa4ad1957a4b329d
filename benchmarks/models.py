"""The models that the benchmarks train, each with one rank's batch."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Case:
    model: nn.Module
    inputs: Tensor
    labels: Tensor

    def loss(self, model: nn.Module) -> Tensor:
        """`model` is this case's, or a copy or wrapper of it."""
        return nn.functional.cross_entropy(model(self.inputs).flatten(0, -2), self.labels)


def mlp_layers(width: int) -> nn.Module:
    hidden = nn.Linear(784, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(width, 10))


def image_mlp(width: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), mlp_layers(width))


def mlp(width: int, rows: int = 64) -> Case:
    return Case(mlp_layers(width), torch.randn(rows, 784), torch.randint(10, (rows,)))


def resnet() -> Case:
    from torchvision.models import resnet18  # type: ignore[import-untyped]

    return Case(resnet18(num_classes=10), torch.randn(8, 3, 32, 32), torch.randint(10, (8,)))


def transformer(width: int = 384, layers: int = 6, rows: int = 4) -> Case:
    blocks = [
        nn.TransformerEncoderLayer(width, 6, 4 * width, dropout=0, batch_first=True)
        for _ in range(layers)
    ]
    model = nn.Sequential(nn.Embedding(256, width), *blocks, nn.Linear(width, 256))
    return Case(model, torch.randint(256, (rows, 64)), torch.randint(256, (rows * 64,)))
