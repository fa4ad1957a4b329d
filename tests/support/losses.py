"""A loss on uneven shares, beside the same loss on the whole batch in one process."""

import copy
from dataclasses import dataclass, fields

import allstep
import torch
from torch import Tensor, nn

CLASSES = 5


@dataclass
class Batch:
    x: Tensor
    y: Tensor  # [rows, 3]
    labels: Tensor
    some_labels: Tensor  # -100 where a sample has none.
    mask: Tensor  # [rows, 3]
    has_box: Tensor

    def __len__(self):
        return len(self.x)

    def __getitem__(self, rows):
        return Batch(*(getattr(self, field.name)[rows] for field in fields(self)))

    def to(self, device):
        return Batch(*(getattr(self, field.name).to(device) for field in fields(self)))


def draw_batch(rows, seed=0):
    """The first sample has everything, so that no term of the whole batch is empty."""
    generator = torch.Generator().manual_seed(seed)

    def chance(odds, *shape):
        drawn = torch.rand(rows, *shape, generator=generator) < odds
        return drawn.index_fill(0, torch.tensor([0]), True)

    labels = torch.randint(CLASSES, (rows,), generator=generator)
    x = torch.randn(rows, 4, generator=generator, dtype=torch.float64)
    y = torch.rand(rows, 3, generator=generator, dtype=torch.float64)
    return Batch(x, y, labels, labels.where(chance(0.6), -100), chance(0.5, 3), chance(0.4))


class Heads(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Linear(4, 6)
        self.classes, self.values, self.boxes = (
            nn.Linear(6, CLASSES),
            nn.Linear(6, 3),
            nn.Linear(6, 3),
        )
        self.noise = nn.Parameter(torch.tensor([0.3, -0.2, 0.1]))
        self.register_buffer("anchor", torch.randn(6, 4))
        self.register_buffer("class_weights", torch.arange(1.0, CLASSES + 1) / 3)
        self.double()

    def logits(self, batch):
        return self.classes(self.body(batch.x).tanh())

    def guess(self, batch):
        return self.values(self.body(batch.x).tanh())

    def box(self, batch):
        return self.boxes(self.body(batch.x).tanh())


def cut(batch, sizes):
    ends = torch.tensor([0, *sizes]).cumsum(0).tolist()
    return [batch[first:last] for first, last in zip(ends, ends[1:], strict=False)]


def gradients(model):
    """Zeros for a parameter that was not used."""
    return {
        name: (torch.zeros_like(p) if p.grad is None else p.grad).cpu()
        for name, p in model.named_parameters()
    }


def total_of(losses):
    parts = losses.values() if isinstance(losses, dict) else losses
    return losses if isinstance(losses, Tensor) else sum(it for it in parts if it is not None)


class Pair:
    """A replica on the group's device, and its twin on the CPU."""

    def __init__(self, group, make=Heads, prepare=lambda group, model: model, **options):
        torch.manual_seed(0)
        self.group, self.twin = group, make()
        self.model = prepare(group, copy.deepcopy(self.twin))
        self.replica = allstep.Replica(group, self.model, **options)

    def own(self, batch, sizes):
        return cut(batch, sizes)[self.group.rank].to(self.group.device)

    def step(self, loss_of, batch, sizes, skips=False):
        self.model.zero_grad()
        share = self.own(batch, sizes)
        if skips and not len(share):
            self.replica.skip()
        else:
            self.replica.backward(loss_of(self.model, share))

    def assert_gradients(self, loss_of, batch, tolerance=1e-11):
        self.twin.zero_grad()
        loss = total_of(loss_of(self.twin, batch))
        loss.backward()
        torch.testing.assert_close(
            gradients(self.model), gradients(self.twin), rtol=tolerance, atol=tolerance
        )
        return loss.detach().double().reshape(())

    def assert_same(self, loss_of, batch, tolerance=1e-11):
        expected = self.assert_gradients(loss_of, batch, tolerance)
        found = self.replica.last_step.loss.cpu()
        torch.testing.assert_close(found, expected, rtol=tolerance, atol=tolerance)
        assert len(set(allstep.gather_each(self.group, found.item()))) == 1
