"""The models of step.py. As a program: MODEL RANKS FILE writes weights, and a batch per rank."""

import sys
from itertools import pairwise

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional as F

BATCH = 64


class Mlp(nn.Module):
    def __init__(self, *widths: int, residual: bool = False) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in pairwise(widths))
        self.residual = residual
        self.input_shape = (BATCH, widths[0])

    def forward(self, x: Tensor) -> Tensor:
        *hidden, last = self.layers
        for layer in hidden:
            y = layer(x).relu()
            x = x.add(y, alpha=0.01) if self.residual else y
        logits: Tensor = last(x)
        return logits


class Cnn(nn.Module):
    input_shape = (BATCH, 1, 28, 28)

    def __init__(self) -> None:
        super().__init__()
        convolutions = [nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 64, 3, padding=1)]
        self.layers = nn.ModuleList([*convolutions, nn.Linear(64 * 7 * 7, 128), nn.Linear(128, 10)])

    def forward(self, x: Tensor) -> Tensor:
        first, second, hidden, last = self.layers
        x = F.max_pool2d(second(F.max_pool2d(first(x).relu(), 2)).relu(), 2)
        logits: Tensor = last(hidden(x.flatten(1)).relu())
        return logits


class Transformer(nn.Module):
    input_shape = (4, 64)

    def __init__(self, width: int = 384, inner: int = 1536, symbols: int = 256) -> None:
        super().__init__()
        self.layers = nn.ModuleList([nn.Embedding(symbols, width), nn.Embedding(64, width)])
        for _ in range(6):
            self.layers += [nn.LayerNorm(width), nn.Linear(width, 3 * width)]
            self.layers += [nn.Linear(width, width), nn.LayerNorm(width)]
            self.layers += [nn.Linear(width, inner), nn.Linear(inner, width)]
        self.layers += [nn.LayerNorm(width), nn.Linear(width, symbols)]

    def forward(self, tokens: Tensor) -> Tensor:
        symbols, positions, *blocks, last_norm, head = self.layers
        x = symbols(tokens) + positions.weight
        for first in range(0, len(blocks), 6):
            norm, mix, join, second_norm, widen, narrow = blocks[first : first + 6]
            q, k, v = mix(norm(x)).unflatten(2, (3, 6, -1)).permute(2, 0, 3, 1, 4)
            heads = F.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + join(heads.transpose(1, 2).flatten(2))
            x = x + narrow(F.gelu(widen(second_norm(x))))
        logits: Tensor = head(last_norm(x))
        return logits.flatten(0, 1)


def make_model(name: str) -> Mlp | Cnn | Transformer:
    if name == "cnn":
        return Cnn()
    if name == "transformer":
        return Transformer()
    if name == "many-tensors":
        return Mlp(*[64] * 500, 10, residual=True)
    width = {"mlp-small": 256, "mlp-large": 2048, "mlp-huge": 7232}[name]
    return Mlp(784, width, width, 10)


def write_case(name: str, ranks: int, file: str) -> None:
    torch.manual_seed(0)
    model = make_model(name)
    if name == "transformer":
        inputs = torch.randint(256, (ranks, *model.input_shape))
        targets = inputs.roll(-1, 2).flatten(1)
    else:
        inputs = torch.rand(ranks, *model.input_shape)
        targets = torch.randint(10, (ranks, BATCH))
    save_file({**model.state_dict(), "inputs": inputs, "targets": targets}, file)


if __name__ == "__main__":
    write_case(sys.argv[1], int(sys.argv[2]), sys.argv[3])
