"""What allstep's strategy adds to DDPStrategy, in either of Lightning's two packages."""

import importlib
import inspect
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor

from allstep import _core
from allstep._integrations import job
from allstep._integrations.bridge import replaced, skips_overflows
from allstep._integrations.lightning_run import Run
from allstep._optim.optimizers import Optimizer

if TYPE_CHECKING:
    from lightning.pytorch.strategies import DDPStrategy as _Base
else:
    _Base = object

_STEPS = ("training_step", "validation_step", "test_step", "predict_step")


@contextmanager
def _variables(values: Mapping[str, object]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


class StrategyMixin(_Base):
    _package: Any
    strategy_name = "allstep"
    parallel_devices: list[torch.device]
    num_nodes: int

    def __init__(self, *, split_stream: bool | None = None, **options: Any) -> None:
        for name in options:
            if name.startswith(("ddp_comm_", "model_averaging", "process_group_backend")):
                raise TypeError(f"allstep sends gradients by itself, so it takes no {name}")
        options.setdefault("timeout", None)
        self._running: Run | None = None
        super().__init__(**options)
        self._split_stream = split_stream
        self._last_state: dict[str, Any] | None = None

    @property
    def _has_launcher(self) -> bool:
        kinds = importlib.import_module(f"{self._package.__name__}.plugins.environments")
        return isinstance(self.cluster_environment, kinds.TorchElasticEnvironment)

    def set_world_ranks(self) -> None:
        """Takes the number of processes from the launcher, if one has started the job."""
        # A launcher has chosen the number of processes, which Lightning would want repeated.
        if self.cluster_environment is not None and self._has_launcher:
            here = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or self.num_processes
            if self.parallel_devices == [torch.device("cpu")]:
                self.parallel_devices = [torch.device("cpu")] * here
            if self.num_nodes == 1 and self.num_processes == here:
                self.num_nodes = max(self.cluster_environment.world_size() // here, 1)
        super().set_world_ranks()

    def setup_distributed(self) -> None:
        """Collective. Joins the job, and makes allstep the backend of `torch.distributed`."""
        self.set_world_ranks()
        self._process_group_backend = "allstep"
        cluster = self.cluster_environment
        assert cluster is not None
        variables: dict[str, object] = {}
        if not dist.is_initialized() and not self._has_launcher:
            variables = {"RANK": self.global_rank, "WORLD_SIZE": self.world_size}
            variables |= {"LOCAL_RANK": self.local_rank, "LOCAL_WORLD_SIZE": self.num_processes}
            variables |= {"MASTER_ADDR": cluster.main_address, "MASTER_PORT": cluster.main_port}
        timeout = self._timeout.total_seconds() if isinstance(self._timeout, timedelta) else None
        with _variables(variables):
            group = job.join("cpu" if self.root_device.type == "cpu" else "cuda", timeout)
        group.init_process_group()
        if group.device != self.root_device:
            raise _core.Error(
                f"allstep gives rank {group.rank} {group.device}, but the Trainer's devices say "
                f"{self.root_device}: choose GPUs with CUDA_VISIBLE_DEVICES, and give their number"
            )
        self._group = group

    def setup_environment(self) -> None:
        """Collective. Joins the job, and begins to follow this run of the trainer."""
        super().setup_environment()
        # The module's setup() comes next, and may already ask for the number of steps.
        assert self.lightning_module is not None
        trainer = self.lightning_module.trainer
        self._running = Run(self._package, trainer, self._group, self._split_stream)

    def setup(self, trainer: Any) -> None:
        """Sets the module up for a run, or refuses one whose steps allstep cannot follow.

        Args:
            trainer: The trainer that runs the module.
        """
        stock = self._package.LightningModule, self._package.plugins.Precision
        for owner, base in zip((self.lightning_module, self.precision_plugin), stock, strict=True):
            if getattr(owner.backward, "__func__", None) is not base.backward:  # type: ignore[union-attr]
                raise TypeError(
                    f"allstep runs backward, so {type(owner).__name__} cannot override it"
                )
        for name in _STEPS:
            if (
                "dataloader_iter"
                in inspect.signature(getattr(self.lightning_module, name)).parameters
            ):
                raise TypeError(f"allstep must see each batch, so {name} takes no dataloader_iter")
        super().setup(trainer)

    def teardown(self) -> None:
        """Ends the run, and keeps what a later `save_checkpoint()` needs."""
        try:
            self._note_state()  # For a save_checkpoint() after fit().
        finally:
            running, self._running = self._running, None
            if running is not None:
                running.close()
            # Lightning moves optimizers' state to the CPU. allstep's keep theirs where it is.
            stock = [each for each in self.optimizers if not isinstance(each, Optimizer)]
            with replaced(self, "_optimizers", stock):
                super().teardown()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_running": None, "_group": None}

    @property
    def _run(self) -> Run:
        assert self._running is not None
        return self._running

    def configure_ddp(self) -> None:
        """Collective. Makes a replica of the module, in place of DistributedDataParallel."""
        options = job.replica_options(self._ddp_kwargs)
        self._run.bridge.replicate(
            [self._run.trainer.lightning_module], self._scales_loss, **options
        )

    @property
    def _scales_loss(self) -> bool:
        return skips_overflows(getattr(self.precision_plugin, "scaler", None))

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Collective. Combines one value from each rank.

        Args:
            tensor: This rank's value. Anything but a tensor is returned as it is.
            group: The process group. By default it has all ranks.
            reduce_op: How to combine the values, such as "mean" or "sum".
        """
        # Lightning averages its counts of samples, whose mean need not be whole.
        is_count = isinstance(tensor, Tensor) and not tensor.is_floating_point()
        if is_count and reduce_op in ("mean", "avg"):
            tensor = tensor.to(torch.get_default_dtype())
        return super().reduce(tensor, group, reduce_op)

    def all_gather(self, tensor: Tensor, group: Any = None, sync_grads: bool = False) -> Tensor:
        """Collective. Joins the ranks' rows with each sample once, in order.

        Args:
            tensor: This rank's rows.
            group: The process group. By default it has all ranks.
            sync_grads: Whether gradients pass back through the result.

        Returns:
            A tensor `[ranks, rows, ...]`, or `[1, rows, ...]` if the ranks' rows differ in number.
        """
        if self._running is None or self._group.size == 1 or group not in (None, dist.group.WORLD):
            return super().all_gather(tensor, group, sync_grads)
        return self._running.all_gather(tensor, sync_grads and torch.is_grad_enabled())

    def process_dataloader(self, dataloader: Any) -> Any:
        """Returns a loader that gives this rank its share of each global batch.

        Args:
            dataloader: One of the script's loaders.
        """
        return dataloader if self._running is None else self._running.adapt(dataloader)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Ends a step that was left open, if this batch begins the next one.

        Args:
            batch: This rank's share.
            batch_idx: The batch's number in the epoch.
        """
        if batch_idx % self._run.trainer.accumulate_grad_batches == 0:
            self._run.bridge.finish()  # An epoch may have been cut short within a step.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the module's `training_step` on this rank's share.

        Args:
            *args: The step's arguments, such as the batch.
            **kwargs: The step's keywords.
        """
        return self._run.train(super().training_step, args, kwargs)

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the module's `validation_step` on this rank's share.

        Args:
            *args: The step's arguments, such as the batch.
            **kwargs: The step's keywords.
        """
        return self._run.step(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the module's `test_step` on this rank's share.

        Args:
            *args: The step's arguments, such as the batch.
            **kwargs: The step's keywords.
        """
        return self._run.step(super().test_step, args, kwargs)

    def backward(self, closure_loss: Tensor, optimizer: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Collective. Gives the parameters the gradients of the global batch.

        Args:
            closure_loss: The loss of this rank's share.
            optimizer: The optimizer that will step. It is not used.
            *args: Positional options raise an error, so give them by name.
            **kwargs: The options of `manual_backward()`, such as `weight` and `retain_graph`.
        """
        if args:
            raise TypeError("allstep's manual_backward() takes its options by name")
        module = self._run.trainer.lightning_module
        scaled = self.precision_plugin.pre_backward(closure_loss, module)
        self._run.backward(closure_loss, scaled, **kwargs)
        result: Tensor = self.precision_plugin.post_backward(scaled, module)
        return result

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        """Runs a training step and the update that follows it.

        Args:
            optimizer: The optimizer that steps.
            closure: A function that runs forward and backward.
            model: The module. By default it is the trainer's.
            **kwargs: The keywords of the optimizer's `step()`.
        """

        def none_if_skipped() -> Any:
            """A GradScaler must be told that all ranks have returned None."""
            loss = closure()
            self._run.bridge.require_backward(optimizer, "self.manual_backward(loss)")
            parameters = (each for group in optimizer.param_groups for each in group["params"])
            skipped = self._scales_loss and all(each.grad is None for each in parameters)
            return None if skipped else loss

        return super().optimizer_step(optimizer, none_if_skipped, model, **kwargs)

    def _note_state(self) -> None:
        if self._running is not None and self._running.bridge.replica is not None:
            self._last_state = self._running.bridge.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        """Writes Lightning's checkpoint, with what allstep needs to resume in mid-epoch.

        Args:
            checkpoint: What the trainer has collected.
            *args: The further arguments of Lightning's method, such as the file's path.
            **kwargs: The keywords of Lightning's method.
        """
        # Lightning's other strategies refuse the states of loaders that have none of their own.
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        loaders = loop.pop("combined_loader", [])
        self._note_state()
        if "optimizer_states" in checkpoint and self._last_state is not None:
            checkpoint["allstep"] = self._last_state | {"loaders": loaders}
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Restores the optimizers, and the state that allstep has added to the checkpoint.

        Args:
            checkpoint: The checkpoint that the trainer resumes from.
        """
        super().load_optimizer_state_dict(checkpoint)
        self._run.resume(checkpoint.get("allstep"))
