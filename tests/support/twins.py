"""A model under a replica beside its twin under plain PyTorch."""

import copy

import allstep
import torch
from torch import nn

MODES = ["stock", "off", "on"]
ROWS = 7


def batch(step, device):
    seeded = torch.Generator().manual_seed(step)
    return torch.randn(ROWS, 4, dtype=torch.float64, generator=seeded).to(device)


class Net(nn.Module):
    """`rare` is used in every third step."""

    def __init__(self):
        super().__init__()
        self.body, self.head, self.rare = nn.Linear(4, 9), nn.Linear(9, 3), nn.Linear(4, 3)
        self.double()

    def forward(self, x, step=1):
        y = self.head(self.body(x).tanh())
        return (y + self.rare(x) if step % 3 == 0 else y).square().mean()


class Twins:
    def __init__(self, group, mode, make=Net, **options):
        torch.manual_seed(0)
        self.group, self.mode, self.step = group, mode, 0
        self.model = make().to(group.device)
        self.twin = copy.deepcopy(self.model)
        self.replica = allstep.Replica(group, self.model, bucket_mb=2e-4, **options)
        self.make_optimizers()

    def make_optimizers(self):
        settings = {"lr": 0.02, "eps": 1e-3}
        self.plain = torch.optim.AdamW(self.twin.parameters(), **settings)
        if self.mode == "stock":
            self.optimizer = torch.optim.AdamW(self.model.parameters(), **settings)
        else:
            self.optimizer = allstep.AdamW(self.replica, sharding=self.mode, **settings)

    def both(self, habit):
        return [habit(self.model), habit(self.twin)]

    def share(self):
        """In every fourth step the first rank has nothing."""
        x, rank, size = batch(self.step, self.group.device), self.group.rank, self.group.size
        if self.step % 4 == 2 and size > 1:
            return x[rank - 1 :: size - 1] if rank else x[:0]
        return x[rank::size]

    def backward(self):
        x = self.share()
        self.replica.backward(self.model(x, self.step), len(x)) if len(x) else self.replica.skip()
        self.twin(batch(self.step, self.group.device), self.step).backward()
        self.step += 1

    def update(self):
        self.optimizer.step()
        self.plain.step()

    def train(self, steps):
        for _ in range(steps):
            self.both(nn.Module.zero_grad)
            self.backward()
            self.update()

    def assert_same(self):
        ours, theirs = ({k: v.cpu() for k, v in s.items()} for s in self.both(nn.Module.state_dict))
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-9)
