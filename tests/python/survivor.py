"""A usual training script, whose ranks die once at each of FAULTS. Its argument is a folder."""

import contextlib
import os
import signal
import sys
from pathlib import Path

import torch
from torch import nn
from torch.optim import lr_scheduler, swa_utils
from torch.utils.data import DataLoader, TensorDataset

EPOCHS, BATCH = 6, 8  # 5 steps in an epoch.
FAULTS = {(6, "forward", 0), (13, "update", 1), (20, "evaluation", 0)}


class Binned(nn.Embedding):
    def forward(self, x):
        return x + super().forward((x[:, 0].sigmoid() * self.num_embeddings).long())


class Parts:
    """All that needs no allstep."""

    def __init__(self, prepare=lambda model: model, sparse=True):
        torch.manual_seed(0)
        x = torch.randn(37, 4, dtype=torch.float64)
        self.data = TensorDataset(x, x.sum(1, keepdim=True).sin())
        layers = nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1)
        self.model = prepare(nn.Sequential(Binned(20, 4, sparse=sparse), *layers).double())
        self.average = swa_utils.AveragedModel(self.model)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 0.05, eps=1e-4)
        self.each_step = lr_scheduler.ExponentialLR(self.optimizer, 0.97)
        self.each_epoch = lr_scheduler.StepLR(self.optimizer, 1, 0.8)
        self.history = []

    def result(self):
        return {"history": torch.tensor(self.history, dtype=torch.float64)} | {
            f"{name}.{key}": tensor.cpu()
            for name in ("model", "average")
            for key, tensor in getattr(self, name).state_dict().items()
        }


def reference():
    parts = Parts(sparse=False)
    for epoch in range(EPOCHS):
        order = torch.randperm(37, generator=torch.Generator().manual_seed(epoch))
        total = 0
        for batch in order.split(BATCH):
            x, y = parts.data[batch]
            parts.optimizer.zero_grad()
            loss = (parts.model(x) - y).square().mean()
            loss.backward()
            total += loss.item() * len(x)
            parts.optimizer.step()
            parts.each_step.step()
            parts.average.update_parameters(parts.model)
        x, y = parts.data.tensors
        parts.history.append([total / 37, (parts.model.eval()(x) - y).square().mean().item()])
        parts.model.train()
        parts.each_epoch.step()
    return parts.result()


def main(folder):
    import allstep

    group = allstep.Group.from_environment()
    parts = Parts(lambda model: allstep.SyncBatchNorm.convert(group, model).to(group.device))
    model, optimizer = parts.model, parts.optimizer
    replica = allstep.Replica(group, model)
    sampler = allstep.DistributedSampler(group, parts.data, batch_size=BATCH, seed=0)
    loader = DataLoader(parts.data, batch_sampler=sampler)
    metrics = allstep.Metrics(group)
    checkpoints = allstep.Checkpoints(group, folder / "checkpoints")
    for name, state in {"model": replica, "sampler": sampler, "metrics": metrics}.items():
        checkpoints.track(name, state)
    for name in ("average", "optimizer", "each_step", "each_epoch"):
        checkpoints.track(name, getattr(parts, name))
    checkpoints.track("history", lambda: parts.history, lambda old: setattr(parts, "history", old))
    checkpoints.resume()

    def reach(step, place):
        with contextlib.suppress(FileExistsError):
            if (step, place, group.rank) in FAULTS:
                (folder / place).mkdir()
                os.kill(os.getpid(), signal.SIGKILL)

    def loss_on(x, y):
        return (model(x.to(group.device)) - y.to(group.device)).square().mean()

    def train():
        for _ in range(sampler.first_epoch, EPOCHS):
            for x, y in loader:
                optimizer.zero_grad()
                loss = loss_on(x, y)
                reach(replica.steps + 1, "forward")
                replica.backward(loss, len(x))
                metrics.add("loss", loss, len(x))
                optimizer.step()
                reach(replica.steps, "update")
                parts.each_step.step()
                parts.average.update_parameters(model)
                checkpoints.commit(replica.steps)
            model.eval()
            x, y = parts.data[group.rank :: group.size]
            metrics.add("held out", loss_on(x, y), len(x))
            reach(replica.steps, "evaluation")
            means = metrics.compute()
            metrics.reset()
            parts.history.append([means["loss"].value, means["held out"].value])
            model.train()
            parts.each_epoch.step()
        return parts.result()

    torch.save(checkpoints.run(train), folder / "result.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
