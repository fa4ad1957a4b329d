"""Hugging Face Accelerate on allstep: `from allstep.accelerate import Accelerator`."""

import copy
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import accelerate
import torch
from accelerate import utils
from accelerate.data_loader import SeedableRandomSampler
from accelerate.scheduler import AcceleratedScheduler
from accelerate.state import AcceleratorState, PartialState
from torch import Tensor, nn
from torch.utils import data

from allstep import _core
from allstep._data.batch import leaves
from allstep._integrations import bridge, job, private_names
from allstep._integrations.accelerate_loader import Loop, PreparedLoader
from allstep._integrations.adapted_loader import (
    FrameworkReader,
    FrameworkSplit,
    for_one_process,
    sampler_of,
    with_sampler,
)
from allstep._integrations.gathering import Gathering
from allstep._integrations.local_batch import LocalBatch
from allstep._integrations.prepared_model import original_of, view_of
from allstep._util import verification

__all__ = ["Accelerator"]

private_names.require("accelerate", private_names.ACCELERATE, extra="accelerate")

_STATE_FILE = "allstep_state.bin"
_SUPPORTED = ("NO", "MULTI_CPU", "MULTI_GPU")


class Accelerator(accelerate.Accelerator):
    """accelerate's Accelerator, whose N ranks get the result of one process.

    That process's batches are N times the loader's. What a loss is the mean over is read from its
    graph.

    Args:
        *args: The positional arguments of accelerate's class.
        batch_norm: Whether BatchNorm layers see the global batch ("sync", the default) or this
            rank's share ("local").
        check_weights: Whether a weight that you give to `backward()` is compared with the loss's
            graph in the first three steps.
        **kwargs: The keywords of accelerate's class, such as `mixed_precision`.
    """

    _bridge: bridge.Bridge
    _loop: Loop
    _how_to_weigh = "In Accelerate a weight is given as accelerator.backward(loss, weight=count)."

    def __init__(
        self,
        *args: Any,
        batch_norm: Literal["sync", "local"] | None = None,
        check_weights: bool = True,
        **kwargs: Any,
    ) -> None:
        arguments = inspect.signature(super().__init__).bind(*args, **kwargs).arguments
        group = _join(arguments)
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
        if self.dispatch_batches or self.rng_types != ["generator"]:
            raise ValueError(
                "each rank reads its own share, in the order that one process would draw, so "
                "allstep takes neither dispatch_batches=True nor rng_types"
            )
        self._loop = Loop(group)
        self._bridge = bridge.Bridge(group, self._loop.batch_in_training, self._how_to_weigh)
        self._replica_options = {"batch_norm": batch_norm, "check_weights": check_weights}
        self._is_holding_back = False
        self._was_restored = False
        self.register_save_state_pre_hook(lambda _, __, folder: self._save_own_state(folder))
        self.register_load_state_pre_hook(lambda _, folder: self._load_own_state(folder))
        _serve_functions(self)

    def prepare_model(
        self, model: nn.Module, device_placement: bool | None = None, evaluation_mode: bool = False
    ) -> Any:
        """Collective. Gives a model rank 0's weights. It keeps its attributes and their names.

        Args:
            model: The module to train on all ranks.
            device_placement: Whether to move it to the device. By default the accelerator decides.
            evaluation_mode: True prepares a model that is not trained, and gets no rank's weights.
        """
        model = original_of(model)
        prepared = super().prepare_model(model, device_placement, evaluation_mode=True)
        model = getattr(model, "_orig_mod", model)
        if evaluation_mode or not any(each.requires_grad for each in model.parameters()):
            return prepared
        if model not in self._loop.trained:
            self._loop.trained.append(model)
            options: dict[str, Any] = self.ddp_handler.to_kwargs() if self.ddp_handler else {}
            if self.ddp_handler and self.ddp_handler.comm_hook.value != "no":
                raise ValueError("allstep sends gradients by itself, so it takes no comm_hook")
            options = job.replica_options(options | self._replica_options)
            scales_loss = bridge.skips_overflows(self.scaler)
            self._bridge.replicate(self._loop.trained, scales_loss, **options)
        if self.num_processes == 1:
            return prepared
        return view_of(prepared, functools.partial(self.no_sync, prepared))

    def unwrap_model(self, model: nn.Module, *args: Any, **kwargs: Any) -> Any:
        return super().unwrap_model(original_of(model), *args, **kwargs)

    def prepare_data_loader(
        self,
        data_loader: data.DataLoader[Any],
        device_placement: bool | None = None,
        slice_fn_for_dispatch: Callable[..., Any] | None = None,
    ) -> Any:
        """Collective. Makes every rank read its share of each global batch, of a stream's too.

        Args:
            data_loader: The loader of one process, without a distributed sampler.
            device_placement: Whether to move its batches to the device. By default the accelerator
                decides.
            slice_fn_for_dispatch: Must be None, since no rank reads for another.
        """
        if slice_fn_for_dispatch is not None:
            raise ValueError("each rank reads its own share, so there is no slice_fn_for_dispatch")
        if not getattr(data_loader, "_is_accelerate_prepared", False):
            moves = self.device_placement if device_placement is None else device_placement
            device, reader = self.device if moves else None, self._reader_of(data_loader)
            data_loader = PreparedLoader(self._loop, reader, device, self.non_blocking)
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
        reader = FrameworkReader(split)
        reader.source.announces_to_data_set = True
        return reader

    def prepare_optimizer(
        self, optimizer: torch.optim.Optimizer, device_placement: bool | None = None
    ) -> Any:
        if not getattr(optimizer, "_is_accelerate_prepared", False):
            optimizer.register_step_pre_hook(
                functools.partial(_before_step, weakref.ref(self._bridge))
            )
        return super().prepare_optimizer(optimizer, device_placement)

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Ties a scheduler to the prepared optimizers.

        Args:
            scheduler: The scheduler. A ReduceLROnPlateau then steps once for each call, on a figure
                that covers all ranks.
        """
        prepared = super().prepare_scheduler(scheduler)
        if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
            prepared.split_batches = True
            prepared.step = functools.partial(self._step_on_plateau, prepared)
        elif prepared.step_with_optimizer and not self.split_batches:
            _step_for_absent_ranks(prepared)
        return prepared

    def _step_on_plateau(
        self, scheduler: AcceleratedScheduler, metrics: SupportsFloat, *args: Any
    ) -> None:
        own = torch.tensor(float(metrics), dtype=torch.float64, device="cpu")
        AcceleratedScheduler.step(scheduler, float(self._gathering().mean(own)), *args)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if not isinstance(dataloader, PreparedLoader):
            return super().skip_first_batches(dataloader, num_batches)
        rest = copy.copy(dataloader)
        rest._skipped += num_batches
        return rest

    def free_memory(self, *objects: Any) -> Any:
        self._loop.trained = []
        self._bridge.release()
        return super().free_memory(*objects)

    def backward(self, loss: Tensor, weight: SupportsFloat | None = None, **kwargs: Any) -> None:
        """Collective. Afterwards the gradients, and a loss that is a mean, are the global batch's.

        Args:
            loss: The loss of this rank's share.
            weight: What the loss is the mean over, for one whose graph does not show that. With a
                weight of 0 the loss is ignored, so that is how one rank leaves out a batch.
            **kwargs: Options of the backward pass, such as `retain_graph`.
        """
        self._loop.refuse_unprepared_loader("backward()")
        result = self._backward(loss, loss, weight, **kwargs)
        if self.num_processes > 1 and not result.has_sum and not kwargs.get("retain_graph"):
            result.put_into(loss)

    def _backward(
        self, loss: Tensor, scaled: Tensor, weight: SupportsFloat | None, **kwargs: Any
    ) -> _core.GlobalLoss:
        if self.gradient_accumulation_steps > 1:
            scaled = scaled / self.gradient_accumulation_steps
        scaled = scaled if self.scaler is None else self.scaler.scale(scaled)
        syncs = self.sync_gradients or self.gradient_state.plugin_kwargs.get("sync_each_batch")
        is_last = bool(syncs) and not self._is_holding_back
        result = self._bridge.backward(loss, scaled, weight, is_last=is_last, **kwargs)
        self._loop.note_backward()
        return result

    @contextmanager
    def no_sync(self, model: nn.Module) -> Iterator[None]:
        with bridge.replaced(self, "_is_holding_back", True):
            yield

    @contextmanager
    def join_uneven_inputs(self, joinables: Any, even_batches: Any = None) -> Iterator[None]:
        """Does nothing, since all ranks get the same number of batches.

        Args:
            joinables: The models that accelerate would join. They are ignored.
            even_batches: Whether accelerate would pad the batches. allstep never does.
        """
        yield

    def unscale_gradients(self, optimizer: Any = None) -> None:
        # Clipping begins here, and one process would clip what it has accumulated so far.
        self._bridge.finish()
        super().unscale_gradients(optimizer)

    def clip_grad_norm_(
        self, parameters: Any, max_norm: float, norm_type: float = 2, *args: Any, **kwargs: Any
    ) -> Any:
        """Collective. Clips the gradient of the global batch, and returns the norm that it had.

        Args:
            parameters: The parameters whose gradients are clipped together.
            max_norm: The limit for their norm.
            norm_type: The order of the norm.
            *args: Further arguments of accelerate's method.
            **kwargs: Further keywords of accelerate's method.
        """
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        if (
            norm_type == 2
            and max_norm > 0
            and self.scaler is None
            and not any((*args, *kwargs.values()))
        ):
            self._bridge.finish()
            if (norm := self._bridge.clip_by_replica(parameters, max_norm)) is not None:
                return norm
        return super().clip_grad_norm_(parameters, max_norm, norm_type, *args, **kwargs)

    def _gathering(self, rows: int | None = None) -> Gathering:
        scope = self._loop.scope if rows is None else self._loop.scope_of(rows)
        remedy = "call accelerate.utils.gather() or reduce()"
        return Gathering(self._bridge.group, scope, remedy)

    def gather(self, tensor: Any) -> Any:
        """Collective. Joins the ranks' rows, each sample once and in order, with gradients.

        Args:
            tensor: A tensor with this rank's rows, or a list, tuple or dict of such tensors.
        """
        return self._gather(tensor, passes_gradients=torch.is_grad_enabled())

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Collective. Joins the ranks' rows or items with each sample once, in order.

        Args:
            input_data: Tensors with this rank's rows, or a list of other objects.
            use_gather_object: Whether a list is joined item by item even if it holds tensors.
        """
        self._loop.refuse_unprepared_loader("gather_for_metrics()")
        is_list = use_gather_object and isinstance(input_data, list)
        if is_list or not all(map(torch.is_tensor, leaves(input_data))):
            return input_data if self.num_processes == 1 else self._gather_objects(input_data)
        # `loss.repeat(batch_size)` has more rows than a short batch.
        size = getattr(self.gradient_state.active_dataloader, "total_batch_size", None)
        return self._gather(input_data, full_rows=size and size // self.num_processes)

    def _gather_objects(self, own: Any) -> list[Any]:
        return self._gathering(len(own)).objects(own)

    def _gather(
        self, tensors: Any, passes_gradients: bool = False, full_rows: int | None = None
    ) -> Any:
        def gather(tensor: Tensor) -> Tensor:
            if self.num_processes == 1 and tensor.ndim == 0:
                return tensor
            with_grad = passes_gradients and tensor.requires_grad and tensor.ndim > 0
            gathering = self._gathering(len(tensor) if tensor.ndim else 1)
            rows, _ = gathering.tensor(tensor, with_grad=with_grad, full_rows=full_rows)
            if passes_gradients and isinstance(self._loop.scope, LocalBatch):
                self._bridge.uneven_gathers.note(tensor, rows, self.num_processes)
            return rows

        is_whole = not isinstance(self._loop.scope, LocalBatch) or full_rows is None
        if self.num_processes == 1 and is_whole:
            return tensors
        return utils.recursively_apply(gather, tensors, error_on_other_type=True)

    def reduce(self, tensor: Any, reduction: str = "sum", scale: float = 1.0) -> Any:
        """Collective. Combines the ranks' values.

        Args:
            tensor: A tensor, or a list, tuple or dict of tensors.
            reduction: A "sum" has each sample once, and in a "mean" each rank counts by its
                samples. "max" takes the largest.
            scale: A factor that accelerate uses only on XLA devices.
        """
        if self.num_processes == 1 or reduction == "max":
            return super().reduce(tensor, reduction, scale)
        gathering = self._gathering()
        join = gathering.mean if reduction == "mean" else gathering.sum
        return utils.recursively_apply(join, tensor, error_on_other_type=True)

    def split_between_processes(self, *args: Any, **kwargs: Any) -> Any:
        self._loop.forget()  # What is gathered next comes from these inputs, and from no loader.
        return super().split_between_processes(*args, **kwargs)

    def check_trigger(self) -> bool:
        with bridge.replaced(self, "reduce", super().reduce):  # Any rank may have set it.
            return bool(super().check_trigger())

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
        if verification.is_active():  # It compares a job's first steps.
            return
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


def _join(arguments: dict[str, Any]) -> _core.Group:
    """Collective. Takes the stock class's `arguments`."""
    handlers = arguments.get("kwargs_handlers") or ()
    start = next((it for it in handlers if isinstance(it, utils.InitProcessGroupKwargs)), None)
    if start and start.init_method:
        raise ValueError("allstep finds the ranks through its launcher, so it takes no init_method")
    on_cpu = arguments.get("cpu") or utils.parse_flag_from_env("ACCELERATE_USE_CPU")
    timeout = start.timeout.total_seconds() if start and start.timeout else None
    group = job.join("cpu" if on_cpu else "auto", timeout)
    if start and start.backend != "nccl":  # The default, even on CPUs.
        job.check_backend(start.backend, group, "backend")
    job.export_ranks(group)
    return group


def _before_step(reference: "weakref.ref[bridge.Bridge]", optimizer: Any, *_: Any) -> None:
    if (it := reference()) is not None:
        it.finish()
        it.require_backward(optimizer, "accelerator.backward(loss)")


def _step_for_absent_ranks(scheduler: Any) -> None:
    """A schedule steps once for each rank, and under `allstep verify` one stands for several."""

    def step(*args: Any, **kwargs: Any) -> None:
        for _ in range(verification.batch_factor()):
            AcceleratedScheduler.step(scheduler, *args, **kwargs)

    if verification.batch_factor() > 1:
        scheduler.step = step


def _serve_functions(accelerator: Accelerator) -> None:
    """accelerate.utils.gather_object() and gather() know of no Accelerator."""
    latest, operations = weakref.ref(accelerator), vars(utils.operations)
    objects, tensors = (
        inspect.unwrap(operations[it]) for it in ("_gpu_gather_object", "_gpu_gather")
    )

    @functools.wraps(objects)
    def gather_objects(own: Any) -> Any:
        it = latest()
        return objects(own) if it is None else it._gather_objects(own)

    @functools.wraps(tensors)
    def gather_tensors(own: Any) -> Any:
        it = latest()
        return it._gather(own) if it and isinstance(it._loop.scope, LocalBatch) else tensors(own)

    operations.update(_gpu_gather_object=gather_objects, _gpu_gather=gather_tensors)
