"""Exact data-parallel training: N ranks get the result that one process would get."""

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
from allstep._dist import callbacks as _callbacks
from allstep._dist.metrics import Metrics
from allstep._dist.spawn import spawn
from allstep._dist.stop_signal import StopSignal
from allstep._nn.sync_batch_norm import SyncBatchNorm
from allstep._optim.optimizers import SGD, Adam, AdamW, Optimizer
from allstep._replica.replica import LossScaling, Replica
from allstep._trainer.task import InputError, Outcome, Task, TaskContext
from allstep._verify import worker as _verified_worker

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
    "pad_collate",
    "read_checkpoint",
    "spawn",
    "start_trace",
    "tune_allocator",
    "write_trace",
]
