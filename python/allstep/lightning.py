"""PyTorch Lightning on allstep: `Trainer(strategy=allstep.lightning.AllstepStrategy())`."""

import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.signature_utils import is_param_in_hook_signature
from torch import Tensor
from torchmetrics import Metric

from allstep import _core
from allstep._data.sources import sum_over_ranks
from allstep._integrations import bridge, lightning_data
from allstep._integrations.bridge import Bridge, replaced
from allstep._integrations.lightning_data import Loader, NoBatch
from allstep._integrations.lightning_logs import Results
from allstep._optim.optimizers import Optimizer

__all__ = ["AllstepStrategy"]

_STEPS = ("training_step", "validation_step", "test_step")


@contextmanager
def _variables(values: Mapping[str, object]) -> Iterator[None]:
    before = {name: os.environ.get(name) for name in values}
    os.environ.update({name: str(value) for name, value in values.items()})
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name) if value is None else os.environ.update({name: value})


@contextmanager
def _metrics_unchanged(module: LightningModule) -> Iterator[None]:
    metrics = [each for each in module.modules() if isinstance(each, Metric)]
    states = [metric._copy_state_dict() for metric in metrics]
    yield
    for metric, state in zip(metrics, states, strict=True):
        vars(metric).update(state)


class AllstepStrategy(DDPStrategy):
    """N ranks get the result of one process whose batches are N times the loader's.

    `training_step` may return `{"loss": loss, "weight": weight}`, where the weight is what the loss
    is the mean over. By default that is the batch's samples. It may return None on any rank.

    An IterableDataset is each rank's own, and may end at any step; with `split_stream` all ranks
    read the same one. Other keywords are DDPStrategy's, and a Replica's such as `bucket_mb`.
    """

    strategy_name = "allstep"
    parallel_devices: list[torch.device]
    num_nodes: int

    def __init__(self, *, split_stream: bool | None = None, **options: Any) -> None:
        for name in options:
            if name.startswith(("ddp_comm_", "model_averaging", "process_group_backend")):
                raise TypeError(f"allstep sends gradients by itself, so it takes no {name}")
        options.setdefault("timeout", None)
        super().__init__(**options)
        self._split_stream = split_stream
        self._running: _Run | None = None
        self._last_state: dict[str, Any] | None = None

    def set_world_ranks(self) -> None:
        # A launcher has chosen the number of processes, which Lightning would want repeated.
        if isinstance(self.cluster_environment, TorchElasticEnvironment):
            here = int(os.environ.get("LOCAL_WORLD_SIZE", 0)) or self.num_processes
            if self.parallel_devices == [torch.device("cpu")]:
                self.parallel_devices = [torch.device("cpu")] * here
            if self.num_nodes == 1 and self.num_processes == here:
                self.num_nodes = max(self.cluster_environment.world_size() // here, 1)
        super().set_world_ranks()

    def setup_distributed(self) -> None:
        self.set_world_ranks()
        self._process_group_backend = "allstep"
        cluster = self.cluster_environment
        assert cluster is not None
        variables: dict[str, object] = {}
        if not dist.is_initialized() and not isinstance(cluster, TorchElasticEnvironment):
            variables = {"RANK": self.global_rank, "WORLD_SIZE": self.world_size}
            variables |= {"LOCAL_RANK": self.local_rank, "LOCAL_WORLD_SIZE": self.num_processes}
            variables |= {"MASTER_ADDR": cluster.main_address, "MASTER_PORT": cluster.main_port}
        timeout = self._timeout.total_seconds() if isinstance(self._timeout, timedelta) else None
        with _variables(variables):
            group = bridge.join("cpu" if self.root_device.type == "cpu" else "cuda", timeout)
        group.init_process_group()
        if group.device != self.root_device:
            raise _core.Error(
                f"allstep gives rank {group.rank} {group.device}, but the Trainer's devices say "
                f"{self.root_device}: choose GPUs with CUDA_VISIBLE_DEVICES, and give their number"
            )
        self._group = group

    def setup(self, trainer: Trainer) -> None:
        module = self.lightning_module
        if is_overridden("backward", module):
            raise TypeError("allstep runs backward, so the LightningModule cannot override it")
        for name in _STEPS:
            if is_param_in_hook_signature(getattr(module, name), "dataloader_iter", explicit=True):
                raise TypeError(f"allstep must see each batch, so {name} takes no dataloader_iter")
        if trainer.state.fn != TrainerFn.PREDICTING:  # There Lightning repeats no sample either.
            self._running = _Run(trainer, Bridge(self._group), self._split_stream)
        super().setup(trainer)

    def teardown(self) -> None:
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
    def _run(self) -> "_Run":
        assert self._running is not None
        return self._running

    def configure_ddp(self) -> None:
        options = bridge.replica_options(self._ddp_kwargs)
        self._run.bridge.replicate(
            [self._run.trainer.lightning_module], self._scales_loss, **options
        )

    @property
    def _scales_loss(self) -> bool:
        return bridge.skips_overflows(getattr(self.precision_plugin, "scaler", None))

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        # Lightning averages its counts of samples, whose mean need not be whole.
        is_count = isinstance(tensor, Tensor) and not tensor.is_floating_point()
        if is_count and reduce_op in ("mean", "avg"):
            tensor = tensor.to(torch.get_default_dtype())
        return super().reduce(tensor, group, reduce_op)

    def process_dataloader(self, dataloader: Any) -> Any:
        return dataloader if self._running is None else self._running.adapt(dataloader)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        if batch_idx % self._run.trainer.accumulate_grad_batches == 0:
            self._run.bridge.finish()  # An epoch may have been cut short within a step.

    def training_step(self, *args: Any, **kwargs: Any) -> Any:
        run = self._run
        output = run.step(super().training_step, args, kwargs) if run.needs_step() else None
        if run.trainer.lightning_module.automatic_optimization:
            if output is None:
                output = {"loss": torch.zeros((), device=self.root_device), "weight": 0}
            run.weigh(output)
        run.bridge.serve_forward()
        run.results.join_step(run.weight)
        return output

    def validation_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.evaluate(super().validation_step, args, kwargs)

    def test_step(self, *args: Any, **kwargs: Any) -> Any:
        return self._run.evaluate(super().test_step, args, kwargs)

    def backward(self, closure_loss: Tensor, optimizer: Any, **kwargs: Any) -> Tensor:
        run, module = self._run, self._run.trainer.lightning_module
        given = kwargs.pop("weight", None)  # From manual_backward().
        weight = run.weight if given is None or run.size == 0 else float(given)
        to_come = 0
        if module.automatic_optimization and run.trainer.fit_loop._should_accumulate():
            window = run.trainer.accumulate_grad_batches
            to_come = window - run.trainer.fit_loop.epoch_loop.batch_progress.current.ready % window
        loss = self.precision_plugin.pre_backward(closure_loss, module)
        run.bridge.backward(loss, weight, to_come=to_come, **kwargs)
        result: Tensor = self.precision_plugin.post_backward(loss, module)
        return result

    def optimizer_step(
        self, optimizer: Any, closure: Callable[[], Any], model: Any = None, **kwargs: Any
    ) -> Any:
        def as_one_process() -> Any:
            loss = closure()
            if loss is not None and isinstance(optimizer, torch.optim.LBFGS):
                weight = self._run.weight
                own = [weight * float(loss) if weight else 0.0, weight]
                weighted, total = sum_over_ranks(self._group, own, "the loss for a line search")
                return torch.full_like(loss, weighted / (total or 1))
            # A GradScaler must be told that all ranks have returned None.
            parameters = (each for group in optimizer.param_groups for each in group["params"])
            skipped = self._scales_loss and all(each.grad is None for each in parameters)
            return None if skipped else loss

        return super().optimizer_step(optimizer, as_one_process, model, **kwargs)

    def _note_state(self) -> None:
        if self._running is not None and self._running.bridge.replica is not None:
            self._last_state = self._running.bridge.state_dict()

    def save_checkpoint(self, checkpoint: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        # Lightning's other strategies refuse the states of loaders that have none of their own.
        loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        loaders = loop.pop("combined_loader", [])
        self._note_state()
        if "optimizer_states" in checkpoint and self._last_state is not None:
            checkpoint["allstep"] = self._last_state | {"loaders": loaders}
        super().save_checkpoint(checkpoint, *args, **kwargs)

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        super().load_optimizer_state_dict(checkpoint)
        self._run.resume(checkpoint.get("allstep"))


class _Run:
    """One call of fit(), validate() or test(). Lightning has no hooks for what it replaces."""

    def __init__(self, trainer: Trainer, bridge: Bridge, split_stream: bool | None) -> None:
        self.trainer, self.bridge = trainer, bridge
        self.size = 1  # Of the batch at hand.
        self.weight = 1.0
        self._has_data, self._has_stepped = True, False
        self._split_stream = split_stream
        self._splits = trainer._accelerator_connector.use_distributed_sampler
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._batches_done = 0
        self._undo = ExitStack()
        self._undo.callback(bridge.release)

        training = trainer.fit_loop.epoch_loop
        evaluations = training.val_loop, trainer.validate_loop, trainer.test_loop
        self._replace(trainer._accelerator_connector, "use_distributed_sampler", False)
        for loop in (training, *evaluations):
            self._replace(loop, "_results", Results(loop is training, bridge.group))
        for loop in evaluations:
            self._wrap(loop, "_evaluation_step", self._evaluation_step)
        self._wrap(trainer.precision_plugin, "convert_input", self._convert_input)
        self._wrap(trainer.precision_plugin, "clip_grad_by_norm", self._clip_grad_by_norm)
        self._wrap(trainer._logger_connector, "epoch_end_reached", self._epoch_end_reached)
        self._wrap(trainer, "_run_sanity_check", self._run_sanity_check)

    def close(self) -> None:
        self._undo.close()

    def _replace(self, owner: object, name: str, value: object) -> None:
        self._undo.enter_context(replaced(owner, name, value))

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._replace(owner, name, functools.partial(wrapper, getattr(owner, name)))

    @property
    def results(self) -> Results:
        return cast(Results, self.trainer._results)

    def adapt(self, given: Any) -> Loader:
        if isinstance(given, Loader):  # A CombinedLoader keeps them from call to call.
            given = given._reader.loader
        loader = lightning_data.adapt(
            self.trainer, self.bridge, given, self._splits, self._split_stream
        )
        if self.trainer.training and self._batches_done:
            loader.skip_in_next_pass(self._batches_done)
        self._loaders.add(loader)
        return loader

    def resume(self, state: dict[str, Any] | None) -> None:
        loop = self.trainer.fit_loop
        loop._combined_loader_states_to_load = state["loaders"] if state else []
        if state is not None:
            self.bridge.load_state_dict(state)
        elif not loop.epoch_loop.batch_progress.is_last_batch:  # Another strategy has saved it.
            self._batches_done = vars(loop.epoch_loop.batch_progress.current)["processed"]

    def _notice(self, batch: Any) -> None:
        self.size = lightning_data.size_of(batch, self._loaders)
        self.weight, self._has_data = float(self.size), not isinstance(batch, NoBatch)
        self.results.is_on_filler = is_filler = self.size == 0
        self.bridge.is_on_filler = lambda: is_filler
        self._batches_done = 0

    def _convert_input(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        if self.trainer.training:
            self._notice(batch)
        return convert(batch)

    def _clip_grad_by_norm(
        self, clip: Callable[[Any, float], None], optimizer: Any, clip_val: float
    ) -> None:
        parameters = self.trainer.precision_plugin.main_params(optimizer)
        if self.bridge.clip_by_replica(parameters, clip_val) is None:
            clip(optimizer, clip_val)

    def _evaluation_step(
        self, step: Callable[..., None], batch: Any, batch_idx: int, *others: Any
    ) -> None:
        self._notice(batch)
        # A rank that never ran the step would lack the names that callbacks monitor.
        if self.size > 0 or (batch_idx == 0 and self._has_data):
            step(batch, batch_idx, *others)
        else:
            self.results.join_step(0)

    def _epoch_end_reached(self, reached: Callable[[], None]) -> None:
        reached()
        self.results.join_epoch()

    def _run_sanity_check(self, check: Callable[[], None]) -> None:
        states = self.bridge.random.states()  # Lightning puts the generators back afterwards.
        check()
        self.bridge.random.go_on_from(states)

    def needs_step(self) -> bool:
        """A filler is run only where something depends on that."""
        if self.size > 0 or not self._has_data:
            return self._has_data
        module = self.trainer.lightning_module
        hooks = [
            callback.on_train_batch_end
            for callback in self.trainer.callbacks  # type: ignore[attr-defined]
            if is_overridden("on_train_batch_end", callback, Callback)
        ]
        return (
            not module.automatic_optimization
            or not self._has_stepped  # It would lack the names that callbacks monitor.
            or is_overridden("on_train_batch_end", module)
            or any(not hook.__module__.startswith("lightning.") for hook in hooks)
        )

    def step(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self._has_stepped |= self.trainer.training
        if self.size > 0:
            return step(*args, **kwargs)
        with _metrics_unchanged(self.trainer.lightning_module):
            return step(*args, **kwargs)

    def weigh(self, output: Any) -> None:
        if self.size > 0 and isinstance(output, Mapping) and "weight" in output:
            self.weight = float(output["weight"])

    def evaluate(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        output = self.step(step, args, kwargs)
        self.weigh(output)
        self.results.join_step(self.weight)
        return output
