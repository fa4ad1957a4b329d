"""Hugging Face Accelerate on allstep: `from allstep.accelerate import Accelerator`."""

import copy
import inspect
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import accelerate
import torch
from accelerate import utils
from accelerate.data_loader import SeedableRandomSampler
from accelerate.state import AcceleratorState, GradientState, PartialState
from torch import Tensor, nn
from torch.utils import data

from allstep import _core
from allstep._data.batch import leaves
from allstep._data.fetch import Share
from allstep._integrations import bridge
from allstep._integrations.adapted_loader import (
    AdaptedLoader,
    FrameworkReader,
    FrameworkSplit,
    for_one_process,
    sampler_of,
    with_sampler,
)

__all__ = ["Accelerator"]

_STATE_FILE = "allstep_state.bin"
_MOST_PASSES = 256
_SUPPORTED = ("NO", "MULTI_CPU", "MULTI_GPU")


class _Pass:
    """The shares that one pass over a loader has handed out, and that no backward() has used."""

    def __init__(self) -> None:
        self.is_running = True
        self.evaluates = False
        self._waiting: deque[tuple[Share, weakref.ref[Tensor]]] = deque(maxlen=4096)
        self._latest = Share(0)

    def add(self, share: Share, batch: Any) -> None:
        self._latest = share
        tensors = (leaf for leaf in leaves(batch) if isinstance(leaf, Tensor))
        if (first := next(tensors, None)) is not None:
            self._waiting.append((share, weakref.ref(first)))

    def peek(self) -> Share:
        """A loop may draw batches in advance. It has let go of those that it passed over."""
        while self._waiting and self._waiting[0][1]() is None:
            self._waiting.popleft()
        return self._waiting[0][0] if self._waiting else self._latest

    def take(self) -> Share:
        share = self.peek()
        if self._waiting:
            self._waiting.popleft()
        return share


class _Passes:
    """Tells which batch a backward() is for, although an evaluation may have come in between."""

    def __init__(self) -> None:
        self.trained: list[nn.Module] = []
        self._latest_first: list[_Pass] = []

    def note(self, this: _Pass) -> None:
        is_training = torch.is_grad_enabled() and any(model.training for model in self.trained)
        this.evaluates = not is_training
        others = [other for other in self._latest_first if other is not this]
        self._latest_first = [this, *others[:_MOST_PASSES]]

    def _current(self) -> _Pass:
        running = [each for each in self._latest_first if each.is_running]
        return min(running or self._latest_first, key=lambda each: each.evaluates)

    def is_on_filler(self) -> bool:
        return bool(self._latest_first) and self._current().peek().size == 0

    def take(self) -> Share | None:
        if not self._latest_first:
            return None
        self._latest_first = [self._current()]
        return self._latest_first[0].take()


class _NotForRebuilding:
    """accelerate.skip_first_batches() would make an unsplit loader from the batch sampler."""

    def __init__(self, batch_sampler: Any) -> None:
        self._batch_sampler = batch_sampler

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_batch_sampler"), name)

    def __len__(self) -> int:
        return len(self._batch_sampler)

    def __iter__(self) -> Iterator[Any]:
        raise _core.Error(
            "no other loader can be made from the batch sampler of a prepared one: to leave out "
            "batches, call accelerator.skip_first_batches(), and not the function of that name"
        )


class _Loader(AdaptedLoader):
    _reader: FrameworkReader
    _is_accelerate_prepared = True
    use_stateful_dataloader = False  # Its state is saved with allstep's.
    end_of_dataloader = False
    remainder = -1
    share = Share(0)  # Of the latest batch.

    def __init__(self, accelerator: "Accelerator", reader: FrameworkReader, moves: bool) -> None:
        super().__init__(accelerator._bridge, reader)
        self._passes = accelerator._passes
        self.device = accelerator.device if moves else None
        self._non_blocking = accelerator.non_blocking
        if reader.loader.batch_sampler is not None:
            self.batch_sampler = _NotForRebuilding(reader.loader.batch_sampler)

    @property
    def total_batch_size(self) -> int | None:
        return self._reader.split.global_batch_size

    @property
    def total_dataset_length(self) -> int:
        return len(self._reader.loader.dataset)

    def set_epoch(self, epoch: int) -> None:
        self._reader.tracker.set_epoch(epoch)

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        state = GradientState()
        self.end_of_dataloader = False
        this = _Pass()
        state._add_dataloader(self)
        try:
            with closing(self._batches(self._reader.read(self._skipped))) as batches:
                for batch in batches:
                    this.add(self.share, batch)
                    self._passes.note(this)
                    yield batch
        finally:
            this.is_running = False
            if state.initialized:
                state._remove_dataloader(self)

    def _deliver(self, share: Share, batch: Any) -> Any:
        if self.device is not None:
            batch = utils.send_to_device(batch, self.device, non_blocking=self._non_blocking)
        self.share, self.end_of_dataloader = share, share.last
        return batch


class Accelerator(accelerate.Accelerator):
    """accelerate's Accelerator, whose N ranks get the result of one process.

    That process's batches are N times the loader's. No batch is padded: a rank that the last one
    does not reach gets a filler, which backward() and gather_for_metrics() leave out.
    `batch_norm` is a Replica's.
    """

    _bridge: bridge.Bridge
    _passes: "_Passes"

    def __init__(
        self, *args: Any, batch_norm: Literal["sync", "local"] | None = None, **kwargs: Any
    ) -> None:
        arguments = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        on_cpu = arguments.get("cpu") or utils.parse_flag_from_env("ACCELERATE_USE_CPU")
        group = bridge.join("cpu" if on_cpu else "auto")
        bridge.export_ranks(group)
        # Without a GPU and unless it is told, Accelerate lets each process train alone.
        if group.size > 1 and group.device.type == "cpu":
            arguments["cpu"] = True
        if PartialState._shared_state and vars(PartialState())["num_processes"] != group.size:
            AcceleratorState._reset_state(reset_partial_state=True)
        super().__init__(**arguments)
        if self.distributed_type not in _SUPPORTED or self.parallelism_config:
            raise ValueError(
                "allstep's Accelerator is for data parallelism on CPUs and GPUs, not for FSDP, "
                "DeepSpeed, Megatron-LM or a parallelism_config: use accelerate's own"
            )
        self._bridge = bridge.Bridge(group)
        self._passes = _Passes()
        self._bridge.is_on_filler = self._passes.is_on_filler
        self._batch_norm = batch_norm
        self._is_holding_back = False
        self._was_restored = False
        # transformers' Trainer knows each micro-batch's weight, their total, and how many follow.
        self._told: tuple[float, float, int] | None = None
        self.register_save_state_pre_hook(lambda _, __, folder: self._save_own_state(folder))
        self.register_load_state_pre_hook(lambda _, folder: self._load_own_state(folder))

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Collective. The model is not wrapped, and gets rank 0's weights."""
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        model = getattr(model, "_orig_mod", model)
        trains = not evaluation_mode and any(each.requires_grad for each in model.parameters())
        if trains and model not in self._passes.trained:
            self._passes.trained.append(model)
            options: dict[str, Any] = self.ddp_handler.to_kwargs() if self.ddp_handler else {}
            if self.ddp_handler and self.ddp_handler.comm_hook.value != "no":
                raise ValueError("allstep sends gradients by itself, so it takes no comm_hook")
            options = bridge.replica_options({**options, "batch_norm": self._batch_norm})
            scales_loss = bridge.skips_overflows(self.scaler)
            self._bridge.replicate(self._passes.trained, scales_loss, **options)
        return prepared

    def prepare_data_loader(
        self,
        data_loader: data.DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Callable[..., Any] | None = None,
    ) -> Any:
        """Collective. Every rank reads its share of each global batch, of a stream's too."""
        if not getattr(data_loader, "_is_accelerate_prepared", False):
            moves = self.device_placement if device_placement is None else device_placement
            data_loader = _Loader(self, self._reader_of(data_loader), moves)
        if data_loader not in self._dataloaders:
            self._dataloaders.append(data_loader)
        return data_loader

    def _reader_of(self, given: data.DataLoader[Any]) -> FrameworkReader:
        loader = for_one_process(given)
        if loader is None:
            raise TypeError(
                "prepare() splits a loader among the ranks, but this one's sampler has done so "
                "already: give it the sampler of one process"
            )
        sampler = sampler_of(loader)
        is_seedable = self.use_seedable_sampler and isinstance(sampler, data.RandomSampler)
        if is_seedable:
            seed = self.dataloader_config.data_seed
            seed = (torch.initial_seed() if seed is None else seed) % 2**63
            sampler = SeedableRandomSampler(
                sampler.data_source,
                sampler.replacement,
                sampler._num_samples,
                data_seed=_core.broadcast(self._bridge.group, seed, label="a DataLoader's seed"),
            )
            loader = with_sampler(loader, sampler)
        split = FrameworkSplit(self._bridge, loader, is_global=self.split_batches)
        split.is_repeatable |= is_seedable and type(loader.batch_sampler) is data.BatchSampler
        return FrameworkReader(split)

    def prepare_optimizer(
        self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None
    ) -> Any:
        if not getattr(optimizer, "_is_accelerate_prepared", False):
            finish = weakref.WeakMethod(self._bridge.finish)
            optimizer.register_step_pre_hook(lambda *_: (finish() or (lambda: None))())
        return super().prepare_optimizer(optimizer, device_placement)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(dataloader, _Loader):
            return super().skip_first_batches(dataloader, num_batches)
        rest = copy.copy(dataloader)
        rest._skipped += num_batches
        return rest

    def free_memory(self, *objects: Any) -> Any:
        self._passes.trained = []
        self._bridge.release()
        return super().free_memory(*objects)

    def backward(self, loss: Tensor, weight: SupportsFloat | None = None, **kwargs: Any) -> None:
        """Collective. `weight` is what the loss is the mean over: by default the batch's samples.

        With a weight of 0 the loss is ignored, so that is how one rank leaves out a batch.
        """
        steps = self.gradient_accumulation_steps
        if self._told is not None:
            own, total, to_come = self._told
            kwargs["total"] = total
        else:
            own = self._weight(weight)
            to_come = 0 if self.sync_gradients else steps - self.step % steps
            to_come = max(to_come, self._is_holding_back)
        loss = loss / steps
        loss = loss if self.scaler is None else self.scaler.scale(loss)
        self._bridge.backward(loss, own, to_come=to_come, **kwargs)

    def _weight(self, given: SupportsFloat | None) -> float:
        share = self._passes.take()
        if share is not None:
            return float(share.size if given is None or share.size == 0 else given)
        if given is None and self.num_processes > 1:
            warnings.warn(
                "allstep: no prepared DataLoader has given a batch, so all ranks' losses count "
                "equally. Say what each is the mean over: accelerator.backward(loss, weight=...)",
                stacklevel=3,
            )
        return 1.0 if given is None else float(given)

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with bridge.replaced(self, "_is_holding_back", True):
            yield

    @contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: Any = None) -> Iterator[None]:
        """Not needed: all ranks get the same number of batches."""
        yield

    def unscale_gradients(self, optimizer: Any = None) -> None:
        # Clipping begins here, and one process would clip what it has accumulated so far.
        self._bridge.finish()
        super().unscale_gradients(optimizer)

    def clip_grad_norm_(
        self, parameters: Any, max_norm: float, norm_type: float = 2, *args: Any, **kwargs: Any
    ) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if norm_type == 2 and self.scaler is None:
            self._bridge.finish()
            if (norm := self._bridge.clip_by_replica(parameters, max_norm)) is not None:
                return norm
        return super().clip_grad_norm_(parameters, max_norm, norm_type, *args, **kwargs)

    def gather(self, tensor: Any) -> Any:
        """Collective. The ranks may have different numbers of rows."""
        return self._concatenate(tensor, lambda rows: rows)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Collective. Leaves out fillers, and has the samples in the order of one process."""
        loader = self.gradient_state.active_dataloader
        share = loader.share if isinstance(loader, _Loader) else None
        is_filler = share is not None and share.size == 0
        if use_gather_object or not all(map(torch.is_tensor, leaves(input_data))):
            return utils.gather_object([] if is_filler else input_data)

        def counted(rows: int) -> int:
            if share is None:
                return rows
            # `loss.repeat(batch_size)` has more rows than a short batch.
            is_full = rows * self.num_processes == loader.total_batch_size
            return share.size if is_filler or is_full else rows

        return self._concatenate(input_data, counted)

    def _concatenate(self, tensors: Any, counted: Callable[[int], int]) -> Any:
        group = self._bridge.group

        def concatenate(tensor: Tensor) -> Tensor:
            if group.size == 1:
                return tensor[: counted(len(tensor))] if tensor.ndim else tensor
            tensor = tensor.detach()[: counted(len(tensor))] if tensor.ndim else tensor.detach()
            tensor = tensor if tensor.ndim else tensor[None][: min(counted(1), 1)]
            shapes = _core.gather_each(group, tuple(tensor.shape), label="gather")
            rest = {shape[1:] for shape in shapes if shape[0]} or {shapes[0][1:]}
            if len(rest) > 1:
                raise _core.Error(
                    f"the ranks' tensors have the shapes {', '.join(map(str, shapes))}: call "
                    "accelerator.pad_across_processes() before gathering them"
                )
            padded = tensor.new_zeros(max(shape[0] for shape in shapes), *rest.pop())
            if len(tensor):
                padded[: len(tensor)] = tensor
            parts = zip(group.all_gather(padded, label="gather"), shapes, strict=True)
            return torch.cat([part[: shape[0]] for part, shape in parts])

        return utils.recursively_apply(concatenate, tensors, error_on_other_type=True)

    def save(self, *args: Any, **kwargs: Any) -> None:
        self._bridge.catch_up()
        super().save(*args, **kwargs)

    def save_state(self, *args: Any, **kwargs: Any) -> Any:
        self._bridge.catch_up()  # The base class deletes old checkpoints before it reads a model.
        return super().save_state(*args, **kwargs)

    def end_training(self) -> None:
        self._bridge.catch_up()
        super().end_training()

    def load_state(self, *args: Any, **kwargs: Any) -> None:
        super().load_state(*args, **kwargs)
        if not self._was_restored and self._bridge.random.is_detached:
            self._bridge.random.detach()  # Accelerate's own checkpoint has restored the generator.

    def _save_own_state(self, folder: str) -> None:
        loaders = [loader.state_dict() for loader in self._dataloaders]
        utils.save(
            self._bridge.state_dict() | {"loaders": loaders},
            Path(folder) / _STATE_FILE,
            save_on_each_node=self.project_configuration.save_on_each_node,
        )

    def _load_own_state(self, folder: str) -> None:
        file = Path(folder) / _STATE_FILE
        self._was_restored = file.exists()
        if not self._was_restored:
            return
        state = torch.load(file, map_location="cpu", weights_only=True)
        self._bridge.load_state_dict(state)
        # Unless the loaders are to be stateful, the user skips what was done of the epoch.
        for loader, saved in zip(self._dataloaders, state["loaders"], strict=False):
            loader._reader.load_state_dict(saved, not self.use_stateful_dataloader)
