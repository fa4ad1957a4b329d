"""Exact data-parallel training: N ranks get the result that one process would get.

Save this as train.py, and start it on four GPUs, or as four CPU processes, with
`allstep run -n 4 train.py`:

    import allstep
    import torch
    import torch.nn.functional as F

    group = allstep.Group.from_environment()
    torch.manual_seed(0)
    x = torch.randn(1000, 8)
    dataset = torch.utils.data.TensorDataset(x, x.sum(1, keepdim=True))
    loader = allstep.DataLoader(group, dataset, batch_size=64, shuffle=True)

    model = torch.nn.Linear(8, 1)
    replica = allstep.Replica(group, model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    def compute_loss(batch):
        x, y = batch
        return F.mse_loss(model(x), y)

    for batch in loader:
        optimizer.zero_grad()
        loss = replica.forward_backward(compute_loss, batch)
        optimizer.step()
    if group.rank == 0:
        print(f"loss {loss:.6f}")

Each process is a rank of the `Group`. The `DataLoader` splits every global batch of 64 samples
into a share for each rank, and the `Replica` gives the model the gradients of the whole batch.
`Checkpoints` saves and resumes a job, and `allstep verify train.py` checks it against one process.
A function whose description begins with "Collective" must be called by all ranks, in the same
order. Adapters for frameworks are in `allstep.lightning`, `allstep.accelerate` and
`allstep.transformers`.
"""

# ruff: noqa: E402
import _allstep_installation
import torch

# With another torch, loading the binding would fail on some symbol, or crash later.
_allstep_installation.check_torch(torch.__version__)

from allstep._checkpoint.checkpoints import Checkpoints
from allstep._core import (
    Error,
    Group,
    LoopTimer,
    Mean,
    MismatchError,
    PeerError,
    PerSample,
    Span,
    StepResult,
    __version__,
    broadcast,
    gather,
    gather_each,
    gather_with_grad,
    pad_collate,
    read_checkpoint,
    start_trace,
    tune_allocator,
    write_trace,
)
from allstep._data.loader import DataLoader
from allstep._data.micro_batches import MicroBatches
from allstep._data.sampler import DistributedSampler, collate
from allstep._data.split_loaders import split_loaders
from allstep._dist import callbacks as _callbacks
from allstep._dist.metrics import Metrics
from allstep._dist.spawn import spawn
from allstep._dist.stop_signal import StopSignal
from allstep._nn.sync_batch_norm import SyncBatchNorm
from allstep._optim.optimizers import SGD, Adam, AdamW, Optimizer
from allstep._replica.replica import LossScaling, Replica
from allstep._trainer.loading import load_model
from allstep._trainer.task import InputError, Outcome, Task, TaskContext
from allstep._util import docstrings as _docstrings
from allstep._verify import worker as _verified_worker

_docstrings.attach()
_callbacks.install()
_verified_worker.prepare()

__all__ = [
    "SGD",
    "Adam",
    "AdamW",
    "Checkpoints",
    "DataLoader",
    "DistributedSampler",
    "Error",
    "Group",
    "InputError",
    "LoopTimer",
    "LossScaling",
    "Mean",
    "Metrics",
    "MicroBatches",
    "MismatchError",
    "Optimizer",
    "Outcome",
    "PeerError",
    "PerSample",
    "Replica",
    "Span",
    "StepResult",
    "StopSignal",
    "SyncBatchNorm",
    "Task",
    "TaskContext",
    "__version__",
    "broadcast",
    "collate",
    "gather",
    "gather_each",
    "gather_with_grad",
    "load_model",
    "pad_collate",
    "read_checkpoint",
    "spawn",
    "split_loaders",
    "start_trace",
    "tune_allocator",
    "write_trace",
]
