"""The C++ binding. Its public docstrings are written here alone, and attached to it on import."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from os import PathLike
from pathlib import Path
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch._C._distributed_c10d import Backend, Store
from torch.distributed import ProcessGroup

_P = ParamSpec("_P")
_T = TypeVar("_T")

__version__: str

class Error(RuntimeError):
    """The base of allstep's errors. Its message names the cause, and the line of your code."""

class MismatchError(Error):
    """The ranks have made different collective calls, or the same call with different shapes.

    Attributes:
        calls: A description of each rank's call, by rank.
    """

    calls: dict[int, str]

class PeerError(Error):
    """Another rank has failed, died, left or timed out, so this rank's call cannot complete.

    Attributes:
        rank: The rank that caused the error.
        cause: What happened to that rank.
    """

    rank: int
    cause: Literal["failed", "died", "left", "timed out"]

class Group:
    """The processes of one job, or some of them. Each process is called a rank.

    `Group.from_environment()` makes one. A function whose description begins with "Collective" must
    be called by all ranks of the group, in the same order.
    """
    @staticmethod
    def from_environment(
        *,
        backend: Literal["auto", "shm", "nccl", "mpi"] = "auto",
        device: Literal["auto", "cpu", "cuda"] = "auto",
        timeout: float | None = None,
        pin: bool = False,
    ) -> Group:
        """Collective. Joins the job that `allstep run`, torchrun, mpirun or srun has started.

        A script that is started without a launcher gets a group of one rank.

        Args:
            backend: What carries the tensors: shared memory, NCCL or MPI. "auto" chooses by the
                device and by whether the ranks are on one host.
            device: The kind of device to train on. "auto" takes a GPU if there is one.
            timeout: How many seconds a rank waits for the others before it raises. The default is
                `ALLSTEP_TIMEOUT` from the environment, or else 600.
            pin: Whether to pin this rank to its part of the host's cores.
        """
    @staticmethod
    def from_process_group(
        process_group: ProcessGroup | None = None,
        *,
        device: Literal["auto", "cpu", "cuda"] = "auto",
        timeout: float | None = None,
    ) -> Group:
        """Collective. Makes a group of the ranks of a process group of `torch.distributed`.

        Args:
            process_group: The process group. By default it is the one of all ranks.
            device: The kind of device to train on. "auto" takes a GPU if there is one.
            timeout: How many seconds a rank waits for the others before it raises. The default is
                `ALLSTEP_TIMEOUT` from the environment, or else the process group's timeout.
        """
    def init_process_group(self) -> None:
        """Collective. Initialises `torch.distributed` with these ranks, unless it has them already.

        Until then, code that asks `torch.distributed` sees a single process.
        """
    def rank_zero_first(self) -> AbstractContextManager[None, None]:
        """Collective. Lets rank 0 run a `with` block before the other ranks run it.

        Use it for a download or a cache that one rank fills and all read. If the block raises on
        any rank, all ranks raise.
        """
    def on_rank_zero(
        self, function: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs
    ) -> _T:
        """Collective. Calls a function on rank 0 alone, while the other ranks wait for it.

        Use it to print or to write a file once. If the function raises, the other ranks raise a
        `PeerError` with its message.

        Args:
            function: What rank 0 calls. It must make no collective call itself.
            *args: The function's positional arguments.
            **kwargs: The function's keyword arguments.

        Returns:
            The function's result. The other ranks get a pickled copy.
        """
    def _part(self, name: str, ranks: Sequence[int], timeout: float | None) -> Group: ...
    def _share_failure(self, failure: str | None, label: str) -> None: ...
    @property
    def rank(self) -> int:
        """The number of this process in the group, from 0 to `size - 1`."""
    @property
    def size(self) -> int:
        """The number of ranks in the group."""
    @property
    def local_rank(self) -> int:
        """The number of this process among the ranks on its host."""
    @property
    def local_size(self) -> int:
        """The number of ranks on this host."""
    @property
    def device(self) -> torch.device:
        """The device on which this rank trains."""
    @property
    def backend(self) -> str:
        """The name of what carries the tensors between ranks, such as "shm" or "nccl"."""
    @property
    def joining(self) -> bool:
        """Whether this process was started to replace a rank of a running job with `--min-ranks`.

        Until it joins the job in `Checkpoints.run()`, such a process is rank 0 of a group of one,
        and must leave the job's files alone.
        """
    @property
    def _is_elastic(self) -> bool: ...
    def _describe(self, facts: dict[str, str] | dict[str, list[int]]) -> None: ...
    @property
    def _calls(self) -> int: ...
    @property
    def time_waited(self) -> float:
        """How many seconds this rank has been blocked in collectives.

        A GPU's streams wait without blocking the process, so their waits are not included.
        """
    def all_reduce(
        self, tensor: Tensor, op: Literal["sum", "mean", "min", "max"] = "sum", *, label: str = ""
    ) -> None:
        """Collective. Combines the ranks' tensors element by element, in place.

        Args:
            tensor: This rank's values, which the result overwrites. It has the same shape and type
                on all ranks.
            op: How to combine them. In a "mean" each rank counts equally, so use `Metrics` for a
                mean over samples.
            label: A name for this call. Errors show it, and all ranks must give the same one.
        """
    def broadcast(self, tensor: Tensor, root: int = 0, *, label: str = "") -> None:
        """Collective. Overwrites a tensor on every rank with the values that one rank has.

        Args:
            tensor: The source on the root, and the destination on the other ranks. It has the same
                shape and type on all ranks.
            root: The rank whose values all get.
            label: A name for this call. Errors show it, and all ranks must give the same one.
        """
    def all_gather(self, tensor: Tensor, *, label: str = "") -> Tensor:
        """Collective. Stacks one tensor from each rank along a new first dimension.

        Args:
            tensor: This rank's values. It has the same shape and type on all ranks. For different
                numbers of rows, use `allstep.gather()`.
            label: A name for this call. Errors show it, and all ranks must give the same one.
        """
    def barrier(self, *, label: str = "") -> None:
        """Collective. Waits until all ranks have made this call.

        Args:
            label: A name for this call. Errors show it, and all ranks must give the same one.
        """
    def any(self, flag: bool, *, label: str = "") -> bool:
        """Collective. Tells all ranks whether any has set a flag, so that they decide alike.

        Args:
            flag: This rank's answer.
            label: A name for this call. Errors show it, and all ranks must give the same one.
        """
    def split(self, color: int | None) -> Group | None:
        """Collective. Divides the ranks into smaller groups, in which they keep their order.

        Args:
            color: The ranks that give the same number form a group. A rank that gives None joins no
                group.

        Returns:
            This rank's new group, or None.
        """
    def extend_timeout(self, seconds: float) -> None:
        """Announces long work that this rank does alone, so that the others do not time out.

        Args:
            seconds: How much longer they wait for this rank's next collective.
        """

def keep_freed_memory() -> None: ...
def fingerprint(tensor: Tensor) -> str: ...
def launched_size() -> int: ...
def join(variables: dict[str, str] | None, device: str, timeout: float | None) -> Group: ...

class TorchStoreServer:
    def __init__(self, host: str, ranks: int, /) -> None: ...
    @property
    def secret(self) -> str: ...
    @property
    def port(self) -> int: ...
    def stop_listening(self) -> None: ...

class TorchStore(Store):
    def __init__(self, host: str, port: int, secret: str, /) -> None: ...

class TorchBackend(Backend):
    def __init__(self, group: Group) -> None: ...
    @property
    def group(self) -> Group: ...

def gather(
    group: Group,
    value: Any,
    *,
    to: int | None = None,
    dim: int = 0,
    dims: Mapping[str, int] = ...,
    ragged: Literal["refuse", "pad", "keep"] = "refuse",
    padding: float = 0.0,
    indices: Sequence[int] | Tensor | None = None,
    label: str = "",
) -> Any:
    """Collective. Joins the ranks' values into what one process would have got.

    Tensors are concatenated, on the CPU and without gradients. A list is taken to have one item for
    each sample, and is concatenated too. Tuples, dicts and dataclasses are joined field by field. A
    number or a string gives a list with an entry for each rank.

    Args:
        group: The ranks of the job.
        value: Tensors, NumPy arrays, numbers and strings, nested in any way. A rank that has no
            samples gives None.
        to: The rank that gets the result. By default all ranks get it.
        dim: The dimension along which the samples of a tensor lie.
        dims: That dimension for the fields that have another, by key path, as in `{"state": 1}` or
            `{"state/0": 1}`.
        ragged: What to do with tensors whose other dimensions differ between ranks: raise an error,
            pad them to the largest, or keep a list with a tensor for each sample.
        padding: The value with which `ragged="pad"` fills.
        indices: The data set's indices of this rank's samples, by which the result is sorted.
            Without them it has rank 0's samples first, then rank 1's, and so on.
        label: A name for this call. Errors show it, and all ranks must give the same one.

    Returns:
        The joined value, or None on a rank that `to` leaves out.
    """

def gather_each(group: Group, value: Any, *, label: str = "") -> list[Any]:
    """Collective. Lists every rank's value as it is, in the order of the ranks.

    Args:
        group: The ranks of the job.
        value: This rank's value, of the types that `gather()` takes.
        label: A name for this call. Errors show it, and all ranks must give the same one.
    """

def broadcast(group: Group, value: Any, root: int = 0, *, label: str = "") -> Any:
    """Collective. Returns one rank's value on all ranks.

    Args:
        group: The ranks of the job.
        value: What the root sends, of the types that `gather()` takes. It is ignored on the other
            ranks.
        root: The rank whose value all get.
        label: A name for this call. Errors show it, and all ranks must give the same one.
    """

def gather_with_grad(group: Group, rows: Tensor) -> tuple[Tensor, int]:
    """Collective, in backward too. Concatenates the ranks' rows, and passes gradients back to them.

    Use it for a loss that needs the whole batch, such as a contrastive one.

    Args:
        group: The ranks of the job.
        rows: This rank's tensor, with its samples along dimension 0. The ranks may have different
            numbers of rows, or none.

    Returns:
        The rows of all ranks, and the index at which this rank's rows begin.
    """

def pad_collate(sequences: Sequence[Tensor], padding: float = 0.0) -> tuple[Tensor, Tensor]:
    """Pads sequences to the length of the longest, and stacks them.

    Args:
        sequences: Tensors that differ only in the size of their first dimension.
        padding: The value that follows the end of a shorter sequence.

    Returns:
        The batch, with one row for each sequence, and the lengths that `pack_padded_sequence()`
        takes.
    """

def start_trace(group: Group) -> None:
    """Collective. Starts to record when each rank computes, communicates and waits.

    `write_trace()` ends the recording, and a `Span` adds a part of your own code to it.

    Args:
        group: The ranks to record.
    """

def write_trace(group: Group, file: str | PathLike[str]) -> None:
    """Collective. Writes what all ranks have recorded since `start_trace()`.

    Args:
        group: The group that `start_trace()` was given.
        file: Where rank 0 writes the trace, as JSON in Chrome's trace format.
    """

def set_callbacks(**functions: Callable[..., object]) -> None: ...
def append_docstring(function: Callable[..., object], text: str) -> None: ...
def tune_allocator() -> None:
    """Makes this process keep the memory that one step frees, for the next step to use.

    That saves page faults in training on CPUs. Call it before you build the model. It cannot be
    undone.
    """

class Span:
    """Marks a `with` block in the trace that `start_trace()` records, and in torch's profiler.

    Args:
        group: The group that is being traced.
        name: What the trace calls the block.
    """
    def __init__(self, group: Group, name: str) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(self, *details: object) -> None: ...

class LoopTimer:
    """Measures how long each rank waits for its data and for the others, from when it is made.

    Args:
        group: The ranks to measure.
    """
    def __init__(self, group: Group) -> None: ...
    def pause(self) -> None:
        """Leaves out the time until `resume()`, such as that of an evaluation."""
    def resume(self) -> None:
        """Goes on measuring after `pause()`."""
    def summary(self) -> str:
        """Collective. Says in a few lines who has waited for what, and what would shorten that."""

class Stateful: ...

class StepResult:
    """What all ranks know of a step once it has ended. `Replica.last_step` gives it."""
    @property
    def weights(self) -> list[float]:
        """What each term of the loss was a mean or a sum over, on all ranks together.

        The list is empty if all ranks have called `skip()`.
        """
    @property
    def non_finite_ranks(self) -> list[int]:
        """The ranks whose gradients were not finite. If there are any, the step was skipped."""
    @property
    def loss(self) -> Tensor:
        """The loss of the global batch, as a float64 tensor on the device.

        Reading it raises an error if the loss added up terms whose values its graph has not kept.
        Give `backward()` those terms in a list or a dict then.
        """

class Replica(Stateful):
    def __init__(
        self,
        group: Group,
        parameters: Sequence[tuple[str, Tensor]],
        sparse: Sequence[str],
        changed_parameters: Callable[[], list[tuple[str, Tensor]] | None],
        buffers: Callable[[], list[tuple[str, Tensor]]],
        is_trained: Callable[[Tensor], bool],
        bucket_mb: float,
        seed: int | None,
        non_finite: str,
        loss_scaling: tuple[float, int] | None,
        sync_buffers: bool,
        verify_replicas: bool,
        reseed: bool,
        wire: str | None,
        batch_norm: str | None,
        sync_layers: Callable[[Group, int, bool], list[SyncedLayer]],
        check_weights: bool,
        sharded: object,
    ) -> None: ...
    def _request_shards(self, request: int) -> None: ...
    def _serve_evaluation(self, has_ended: bool) -> None: ...
    @property
    def _batch_norm(self) -> Literal["sync", "local"]: ...
    def _resume_batch_norm(self, saved: str) -> None: ...
    def _overlapping_bucket_bytes(self) -> list[int]: ...
    def _begin_step(self, weights: Sequence[float] | None, micro_batches: int) -> None: ...
    def _backward_one(self, loss: Tensor, weight: float | None, retain_graph: bool) -> None: ...
    def _record_losses(self) -> None: ...
    def _take_recorded_losses(self) -> list[Tensor]: ...
    def skip(self) -> None:
        """Collective. Takes the place of forward and backward on a rank that has no samples.

        The rank then clips and steps its optimizer like the others.
        """
    def _clip_grad_norm(self, max_norm: float) -> Tensor: ...
    def _before_stock_update(self) -> None: ...
    def _has_sparse_gradients(self) -> bool: ...
    def _guard_stock_update(self, takes_found_inf: bool) -> Tensor | None: ...
    def _leave_out(self, fingerprints: dict[str, str]) -> None: ...
    def _catch_up(self) -> None: ...
    def _finish_step(self) -> None: ...
    def _continue_at(self, steps: int) -> None: ...
    def _share_random_numbers(self, share: bool) -> None: ...
    @property
    def skipped_steps(self) -> int:
        """How many steps were skipped because their gradients were not finite."""
    @property
    def group(self) -> Group:
        """The ranks that train this model."""
    @property
    def steps(self) -> int:
        """How many steps have ended, including skipped ones and those before a resume."""
    @property
    def last_step(self) -> StepResult:
        """The global loss and the counts of the latest step. They are the same on all ranks."""
    @property
    def loss_scale(self) -> float:
        """The factor by which `loss_scaling` now multiplies the loss."""
    @property
    def shared_generator(self) -> torch.Generator:
        """A generator that gives all ranks the same numbers, for a choice about the whole batch.

        It starts again for each micro-batch, from the replica's seed and the step.
        """

class GlobalLoss:
    """The `value` over all ranks of a micro-batch's loss, which is `own` on this rank."""

    own: Tensor
    value: Tensor
    has_sum: bool
    def like(self, multiple: Tensor) -> Tensor:
        """The global value of a multiple of the loss."""
    def put_into(self, multiple: Tensor) -> None:
        """Gives a multiple of the loss its global value, for whoever logs it after backward."""

def undivided_loss(loss: Tensor, scaled: Tensor) -> Tensor: ...
def backward_for_adapter(
    replica: Replica,
    loss: Tensor,
    scaled: Tensor,
    weight: float | None,
    retain_graph: bool,
    first: bool,
    last: bool,
) -> GlobalLoss: ...
def table_contents(modules: list[Any], tables: tuple[str, ...]) -> list[object]: ...
def tables_hold(modules: list[Any], tables: tuple[str, ...], contents: list[object]) -> bool: ...

class ParameterState:
    def __init__(self, parameter: Tensor, steps: int, kinds: dict[str, Tensor]) -> None: ...
    @property
    def parameter(self) -> Tensor: ...
    @property
    def steps(self) -> int: ...
    @property
    def kinds(self) -> dict[str, Tensor]: ...

class Optimizer(Stateful):
    def __init__(
        self, replica: Replica, algorithm: str, groups: list[dict[str, Any]], sharding: str
    ) -> None: ...
    def set_groups(self, groups: list[dict[str, Any]]) -> None: ...
    def step(self, groups: list[dict[str, Any]]) -> None: ...
    def read_whole(self) -> list[ParameterState]: ...
    def parameters_with_state(self) -> list[Tensor]: ...
    def consolidate(self, want: bool) -> None: ...
    def load_whole(self, state: list[ParameterState]) -> None: ...
    @property
    def sharded(self) -> bool: ...
    @property
    def state_bytes(self) -> int: ...

class DistributedSampler(Stateful):
    def __init__(
        self,
        group: Group,
        size: int,
        *,
        batch_size: int,
        shuffle: bool,
        seed: int | None,
        drop_last: bool,
        min_batch: int,
        shares: list[float],
        costs: Tensor | None,
        balance: bool,
        check_read_ahead: bool,
        micro_batch_size: int,
    ) -> None: ...
    def _list(self, epoch: int) -> list[list[int]]: ...
    def _order(self, epoch: int) -> EpochOrder: ...
    def _share(self, order: EpochOrder, batch: int) -> list[int]: ...
    def _state(self) -> dict[str, Any]: ...
    def _restore(self, state: dict[str, Any]) -> None: ...
    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch of the next pass, from which later passes count on.

        Args:
            epoch: The epoch's number, from 0. Together with the seed it decides the order.
        """
    def seek(self, steps: int) -> None:
        """Moves the sampler to a later place in the job, from its next pass on.

        Args:
            steps: How many of the job's first batches to leave out, counted over all epochs.
        """
    @property
    def _tracker(self) -> CursorTracker: ...
    @property
    def steps_per_epoch(self) -> int:
        """The number of batches in a whole epoch. It is the same on all ranks."""
    @property
    def first_epoch(self) -> int:
        """Where the loop over epochs starts: 0, or the epoch that a resumed job goes on with."""
    @property
    def shares(self) -> list[float]:
        """Each rank's part of the batches to come. The parts add up to 1."""

class EpochOrder: ...

class Cursor:
    batch: int
    checksum: int | None
    @property
    def epoch(self) -> int: ...
    @property
    def at_end(self) -> bool: ...

AUTO_MICRO_BATCH_SIZE: int

class MicroBatcher:
    def __init__(self, micro_batch_size: int, least: int) -> None: ...
    def cut(self, samples: int) -> list[tuple[int, int]]: ...
    def warn_of_idle_ranks(self, group: Group, batch_size: int) -> None: ...
    @property
    def is_fixed(self) -> bool: ...

def backward_several(
    replica: Replica,
    losses: Sequence[tuple[Tensor | None, float | None]],
    names: Sequence[str] | None,
    retain_graph: bool,
) -> None: ...
def forward_backward(
    replica: Replica,
    ranges: Sequence[tuple[int, int]],
    batcher: MicroBatcher | None,
    keys: Sequence[int],
    compute: Callable[
        [int, int, int | None],
        tuple[Sequence[tuple[Tensor | None, float | None]], Sequence[str] | None],
    ],
) -> Tensor: ...
def add_share(
    metrics: Metrics,
    group: Group,
    ranges: Sequence[tuple[int, int]],
    batcher: MicroBatcher | None,
    measure: Callable[[int, int], dict[str, tuple[Tensor | None, float | None]]],
) -> None: ...

class CursorTracker:
    def __init__(
        self,
        group: Group,
        *,
        follows_steps: bool,
        checks_read_ahead: bool,
        has_seed: bool,
        has_fixed_micro_batches: bool = False,
    ) -> None: ...
    def default_seed(self) -> int | None: ...
    def set_default_seed(self, seed: int) -> None: ...
    def set_epoch(self, epoch: int) -> None: ...
    def first_epoch(self) -> int: ...
    def start_of(self, epoch: int) -> Cursor: ...
    def repeats_an_order(self) -> bool: ...
    def track(self) -> None: ...
    def state(self) -> dict[str, Any]: ...
    def load_state(self, state: dict[str, Any]) -> None: ...

class EpochIterator:
    random_state: str
    def __init__(self, tracker: CursorTracker) -> None: ...
    def begin(self) -> Cursor: ...
    def begin_at(self, cursor: Cursor) -> None: ...
    def begin_load(self) -> None: ...
    def end_load(self) -> None: ...
    def advance_to(self, batch: int, at_end: bool, checksum: int | None = None) -> None: ...
    def end(self) -> None: ...
    def close(self) -> None: ...
    def has_used_up_epoch(self) -> bool: ...

class Mean:
    """A figure from `Metrics.compute()`. It can be formatted like a float, and converted to one."""
    def __float__(self) -> float: ...
    @property
    def value(self) -> float:
        """The weighted mean over all batches and ranks."""
    @property
    def weight(self) -> float:
        """The sum of the weights that were added, such as the number of samples."""

class Metrics(Stateful):
    def __init__(self, group: Group | None) -> None: ...
    def _add(self, name: str, mean: Tensor | float, weight: float) -> None: ...
    def compute(self) -> dict[str, Mean]:
        """Collective. Returns the mean of each name that any rank has added since `reset()`."""
    def reset(self) -> None:
        """Forgets what this rank has added. Call it on every rank."""

class SyncedLayer:
    def __init__(
        self,
        name: str,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        batches_tracked: Tensor | None,
        is_late: bool,
    ) -> None: ...

def sync_batch_norm(
    group: Group,
    name: str,
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    batches_tracked: Tensor | None,
    momentum: float | None,
    eps: float,
) -> Tensor: ...
def declare_checksums(
    group: Group, topic: str, checksums: dict[str, list[int]], remedy: str
) -> None: ...
def forget_checksums(group: Group, topic: str) -> None: ...
def name_new_layer(group: Group) -> str: ...
def broadcast_matching(group: Group, buffers: Sequence[tuple[str, Tensor]]) -> None: ...

class PerSample:
    """Holds the tensor that `Checkpoints.track_per_sample()` saves and restores."""
    @property
    def value(self) -> Tensor | None:
        """The state, with an entry for each sample of the share, or None until it is set."""
    @value.setter
    def value(self, value: Tensor | None) -> None: ...

class Checkpoints:
    def __init__(
        self,
        group: Group,
        directory: str | PathLike[str],
        *,
        keep: int = 3,
        commit_copies: bool | None = None,
    ) -> None: ...
    def _run(self, attempt: Callable[[], object]) -> int: ...
    def commit(self, step: int) -> None:
        """Collective. Marks the state to which `run()` goes back if a rank is lost.

        Make it the last line of each iteration. Without `--min-ranks` it does nothing.

        Args:
            step: The number that `save()` would be given now.
        """
    def _track_object(self, name: str, state: Stateful) -> None: ...
    def _finish_writing(self) -> None: ...
    def _track_value(
        self,
        name: str,
        tracked: object,
        regroups: bool,
        per_rank: bool,
        optional: bool,
    ) -> None: ...
    def track_per_sample(self, name: str, dim: int) -> PerSample:
        """Tracks a tensor with an entry for each sample of the share, such as an RNN's state.

        A job that resumes on another number of ranks splits it anew, as the sampler splits a batch.

        Args:
            name: What the checkpoint calls the tensor.
            dim: The dimension along which its samples lie.

        Returns:
            An object in whose `value` you keep the tensor.
        """
    def resume(self) -> int | None:
        """Collective. Restores all that is tracked from the latest checkpoint that is not damaged.

        Returns:
            The checkpoint's step, or None if the directory has no checkpoint yet.
        """
    def _save(self, step: int, score: float | None) -> None: ...
    def wait(self) -> None:
        """Collective. Waits until the last save is on disk. All ranks raise if it has failed."""
    def clear(self) -> None:
        """Collective. Deletes the checkpoints in the directory, and no other file."""
    @property
    def best(self) -> Path | None:
        """The folder of the checkpoint with the lowest score, or None if none has a score."""

def read_checkpoint(folder: str | PathLike[str], name: str) -> dict[str, Tensor]:
    """Reads the tensors of one tracked object from a checkpoint. It needs no group.

    Args:
        folder: One checkpoint's folder, such as `checkpoints/step-000000500`.
        name: The name under which the object was tracked.

    Returns:
        The whole tensors by name. For a model that is its state dict, even if it was sharded.
    """

class StopSignal:
    def __init__(self, group: Group) -> None: ...
    def requested(self) -> bool:
        """Collective. Tells whether any rank has had a signal, so that all stop together."""
    def __enter__(self) -> StopSignal: ...
    def __exit__(self, *details: object) -> None: ...

class Verifier:
    def seed_if_unseeded(self) -> int | None: ...
    def batch_factor(self) -> int: ...
    def split(self, samples: int, rank: int, ranks: int, by_turns: bool, /) -> list[int]: ...
    def give_up(self, reason: str, /) -> None: ...
    def doubt(self, what: str, /) -> None: ...
    def set_collating(self, on: bool, /) -> None: ...
    def add_tensor(self, name: str, source: str, tensor: Tensor, /) -> None: ...
    def set_attribute(self, name: str, value: float, /) -> None: ...
    def set_generator(self, name: str, checksum: float, /) -> None: ...

def active_verifier() -> Verifier | None: ...

class TaskSettings:
    def has(self, key: str) -> bool: ...
    def read(self, key: str, kind: str) -> Any: ...

class FinishedJob:
    def __init__(self, folder: Path) -> None: ...
    def config_json(self) -> str: ...
    def signature_json(self) -> str: ...
    def folders(self) -> dict[str, Path]: ...
    def weights(self) -> list[tuple[str, Tensor]]: ...
    def read(self, input: Path, convert_table: object) -> tuple[Tensor, list[str]]: ...

def run_trainer(arguments: Sequence[bytes], callbacks: object) -> int: ...
