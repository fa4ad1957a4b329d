"""Trains three models on micro-batches of a fixed size, in every arrangement of four ranks.

Its argument is the folder for the results. With ALLSTEP_FULL_SIZE=1 the models are transformers'
GPT-2 and ResNet, and they take 50 steps.
"""

import os
import signal
import sys
from pathlib import Path

import allstep
import support.standin  # noqa: F401
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

IS_FULL_SIZE = os.environ.get("ALLSTEP_FULL_SIZE") == "1"
STEPS = 50 if IS_FULL_SIZE else 10
BATCH, MICRO_BATCH, SAMPLES, SYMBOLS, WIDTH = 14, 3, 47, 13, 8  # The last batch has 5 samples.


class Gpt(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(SYMBOLS, WIDTH), nn.Embedding(9, WIDTH)
        self.block = nn.TransformerEncoderLayer(
            WIDTH, 2, WIDTH, activation="gelu", batch_first=True, norm_first=True
        )

    def forward(self, ids):
        x = F.dropout(self.tokens(ids) + self.positions.weight[: ids.shape[1]], 0.1)
        future = torch.ones(ids.shape[1], ids.shape[1], dtype=torch.bool, device=ids.device).triu(1)
        return (F.linear(self.block(x, future, is_causal=True), self.tokens.weight),)


class ResNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 4, 3, 4), nn.BatchNorm2d(4), nn.ReLU())
        self.block = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))
        self.head = nn.Linear(4, SYMBOLS)

    def forward(self, x):
        x = self.stem(x)
        return (self.head((x + self.block(x)).relu().mean((2, 3))),)


def gpt():
    if not IS_FULL_SIZE:
        return Gpt()
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=SYMBOLS, n_embd=32, n_layer=2, n_head=2))


def resnet():
    if not IS_FULL_SIZE:
        return ResNet()
    from transformers import ResNetConfig, ResNetForImageClassification

    sizes = {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1], "layer_type": "basic"}
    return ResNetForImageClassification(ResNetConfig(num_labels=SYMBOLS, **sizes))


def lstm():
    recurrent = nn.LSTM(WIDTH, WIDTH, num_layers=2, dropout=0.3)
    return nn.ModuleList([nn.Embedding(SYMBOLS, WIDTH), recurrent, nn.Linear(WIDTH, SYMBOLS)])


def gpt_loss(model, texts):
    logits = model(texts.t()[:, :-1].clamp(min=0))[0]
    return F.cross_entropy(logits.flatten(0, 1), texts.t()[:, 1:].flatten())


def resnet_loss(model, batch):
    return F.cross_entropy(model(batch[0])[0], batch[1])


def lstm_loss(model, texts):
    """Its state goes through the padding, and the last one is in the loss."""
    outputs, _ = model[1](model[0](texts[:-1].clamp(min=0)))
    tokens = F.cross_entropy(model[2](outputs).flatten(0, 1), texts[1:].flatten())
    return {"tokens": tokens, "state": F.mse_loss(outputs[-1], torch.ones_like(outputs[-1]))}


def texts():
    data = [torch.randint(SYMBOLS, (2 + index % 8,)) for index in range(SAMPLES)]
    return {"dataset": data, "collate_fn": lambda rows: pad_sequence(rows, padding_value=-100)}


def images():
    x = torch.randn(SAMPLES, 3, 16, 16, dtype=torch.float64)
    return {"dataset": [*zip(x, torch.randint(SYMBOLS, (SAMPLES,)), strict=True)]}


MODELS = {
    "gpt": (gpt, gpt_loss, texts),
    "resnet": (resnet, resnet_loss, images),
    "lstm": (lstm, lstm_loss, texts),
}


def train(group, name, folder, steps=STEPS, dies_at=None, micro_batch_size=MICRO_BATCH, **options):
    """Goes on from the checkpoint in `folder`, if there is one."""
    make_model, loss_of, make_data = MODELS[name]
    torch.manual_seed(0)
    model, options = make_model().double(), options | make_data()
    replica = allstep.Replica(group, model)
    optimizer = allstep.SGD(replica, lr=0.02, momentum=0.5)
    loader = allstep.DataLoader(
        group, batch_size=BATCH, shuffle=True, micro_batch_size=micro_batch_size, **options
    )

    def compute_loss(batch):
        if replica.steps == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return factor * loss if torch.is_tensor(loss := loss_of(model, batch)) else loss

    def loop():
        nonlocal factor
        while replica.steps < steps:
            for batch in loader:
                factor = 1 + torch.rand(()).item()  # A draw for the whole batch.
                optimizer.zero_grad()
                replica.forward_backward(compute_loss, batch)
                optimizer.step()
                checkpoints.commit(replica.steps)
                if replica.steps == steps:
                    return checkpoints.save(steps) if steps < STEPS else None

    factor = 1
    with allstep.Checkpoints(group, folder / name) as checkpoints:
        for part, state in {"model": replica, "optimizer": optimizer, "loader": loader}.items():
            checkpoints.track(part, state)
        checkpoints.resume()
        checkpoints.run(loop)
    if group.rank == 0:
        torch.save({k: v.cpu() for k, v in model.state_dict().items()}, folder / f"{name}.pt")


def main(folder):
    world = allstep.Group.from_environment()
    one_or_three, two = world.split(min(world.rank, 1)), world.split(world.rank // 2)
    four = world.split(0)
    for name in MODELS:
        train(one_or_three, name, folder / str(one_or_three.size))
        if one_or_three.size == 3:
            train(one_or_three, name, folder / "resumed", steps=STEPS // 2)
        train(four, name, folder / "4")
        if world.rank < 2:
            train(two, name, folder / "2")
        else:
            train(two, name, folder / "resumed", shares=[3, 1], balance=True)
    train(one_or_three, "lstm", folder / f"whole {one_or_three.size}", micro_batch_size=None)
    world.barrier()
    for name in MODELS:  # Each of them costs a rank.
        dies_at = STEPS // 2 if world.rank == world.size // 2 else None
        train(world, name, folder / "killed", dies_at=dies_at)
    assert world.size == 1


if __name__ == "__main__":
    main(Path(sys.argv[1]))
