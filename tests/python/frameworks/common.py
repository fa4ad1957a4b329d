"""The data and models of all cases. They know nothing of allstep."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils import data
from transformers import GPT2Config, GPT2LMHeadModel

GLOBAL_BATCH = 6
VOCABULARY = 20


@dataclass
class Job:
    """One process of the stock framework, or a rank of an adapter's job."""

    is_stock: bool
    rank: int
    ranks: int
    device: torch.device
    folder: Path  # The case's own.
    stock_folder: Path  # What the same case of the stock framework has left.

    @property
    def batch(self):
        return GLOBAL_BATCH // self.ranks

    @property
    def half_precisions(self):
        """Accelerate and transformers have no float16 on CPUs."""
        return ["bf16"] if self.device.type == "cpu" else ["bf16", "fp16"]


def texts(count, seed=0):
    """37 of them end in a batch of one, and 23 in a batch of five."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(3, 13, (count,), generator=generator)
    return [
        {"input_ids": torch.randint(1, VOCABULARY, (length,), generator=generator)}
        for length in lengths
    ]


def pad(samples):
    ids = nn.utils.rnn.pad_sequence([each["input_ids"] for each in samples], batch_first=True)
    return {"input_ids": ids, "attention_mask": ids != 0, "labels": ids.masked_fill(ids == 0, -100)}


def tokens(batch):
    return int((batch["labels"][:, 1:] != -100).sum())


def gpt2(dropout=0.0):
    """In float64, or Adam would magnify the rounding of gradients that should be 0."""
    torch.manual_seed(0)
    sizes = {"vocab_size": VOCABULARY, "n_positions": 16, "n_embd": 8, "n_layer": 1, "n_head": 2}
    rates = {"resid_pdrop": dropout, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    model = GPT2LMHeadModel(GPT2Config(**sizes, **rates, bos_token_id=0, eos_token_id=0))
    model.unused = nn.Linear(2, 2)
    return model.double()


def points(count):
    return torch.randn(count, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


def mlp(norm=nn.Identity):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 5), norm(5), nn.Tanh(), nn.Linear(5, 1)).double()


class ViewingNorm(nn.BatchNorm1d):
    """It cannot take a batch of zero rows."""

    def forward(self, x):
        return super().forward(x.view(len(x), -1))


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4)


def weights(model):
    return {name: tensor.to("cpu", copy=True) for name, tensor in model.state_dict().items()}


def overflow_once(scaler):
    """The first step overflows on any number of ranks, and the next ones are far from it."""
    scaler._init_scale = 2.0**30
    scaler.set_backoff_factor(2.0**-22)


def poison(job, model, step):
    """Makes one gradient of the last rank NaN. Returns an optimizer that no rank waits in."""
    optimizer, updates = torch.optim.AdamW(model.to(job.device).parameters(), fused=True), []
    optimizer.register_step_post_hook(lambda *_: updates.append(None))
    factor = float("nan") if job.rank == job.ranks - 1 else 1.0
    next(model.parameters()).register_hook(
        lambda grad: grad * (factor if len(updates) == step - 1 else 1.0)
    )
    return optimizer


@contextlib.contextmanager
def stops_at(job, step):
    """Every rank must name the poisoned step."""
    message = f"step {step} .* not finite on rank {job.ranks - 1}"
    with pytest.raises(RuntimeError, match=message):
        yield
    torch.distributed.barrier()


def on_all_ranks(job, values):
    """The ranks' lists, end to end."""
    parts = [values] * job.ranks
    if job.ranks > 1:
        torch.distributed.all_gather_object(parts, values)
    return [value for part in parts for value in part]


@contextlib.contextmanager
def refused(message):
    with pytest.raises((RuntimeError, ValueError, TypeError), match=message):
        yield


def names_in(folder):
    return sorted(path.name for path in folder.glob("*"))


class Stream(data.IterableDataset):
    def __init__(self, samples):
        self.samples = samples

    def __iter__(self):
        return iter(self.samples)
