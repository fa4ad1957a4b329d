"""Exact data-parallel training: N ranks get the result that one process would get."""

import _allstep_installation
import torch

# With another torch, loading the binding would fail on some symbol, or crash later.
_allstep_installation.check_torch(torch.__version__)

from allstep import _core, _distributed, _rank_zero, _spawned, _torchmetrics  # noqa: E402
from allstep._checkpoints import Checkpoints  # noqa: E402
from allstep._core import (  # noqa: E402
    Error,
    Group,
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
from allstep._data.loader import DataLoader  # noqa: E402
from allstep._data.sampler import DistributedSampler, collate  # noqa: E402
from allstep._metrics import Metrics  # noqa: E402
from allstep._optimizers import SGD, Adam, AdamW, Optimizer  # noqa: E402
from allstep._replica import LossScaling, Replica  # noqa: E402
from allstep._spawn import spawn  # noqa: E402
from allstep._stop_signal import StopSignal  # noqa: E402
from allstep._sync_batch_norm import SyncBatchNorm  # noqa: E402
from allstep._trainer.task import InputError, Outcome, Task, TaskContext  # noqa: E402

_core.set_callbacks(
    _from_process_group=_distributed.from_process_group,
    _init_process_group=_distributed.init_process_group,
    _job_variables=_spawned.job_variables,
    _on_join=_torchmetrics.serve,
    _on_rank_zero=_rank_zero.on_rank_zero,
    _rank_zero_first=_rank_zero.RankZeroFirst,
)
_distributed.register()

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
    "LossScaling",
    "Mean",
    "Metrics",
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
