"""One call of fit(), validate(), test() or predict().

Lightning has no hooks for what is replaced here.
"""

import functools
import itertools
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from allstep import _core
from allstep._integrations import lightning_data, uneven_gathers
from allstep._integrations.bridge import Bridge, replaced
from allstep._integrations.gathering import Gathering, concatenate, gather_pickled
from allstep._integrations.lightning_data import Loader, NoBatch
from allstep._integrations.lightning_logs import Logs
from allstep._integrations.lightning_metrics import KeptMetrics
from allstep._integrations.local_batch import LocalBatch, Pass
from allstep._util import verification

_HOW_TO_WEIGH = (
    'In Lightning a weight is given as `return {"loss": loss, "weight": count}` or '
    "manual_backward(loss, weight=count), and self.all_gather(rows, sync_grads=True) gathers with "
    "gradients."
)
_BATCH_ENDS = ("on_train_batch_end", "on_validation_batch_end", "on_test_batch_end")
_EPOCH_ENDS = ("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end")


class Run:
    def __init__(
        self, package: Any, trainer: Any, group: _core.Group, split_stream: bool | None
    ) -> None:
        self.trainer, self._group, self._split_stream = trainer, group, split_stream
        this = weakref.proxy(self)
        self.bridge = Bridge(group, lambda: this._batch or LocalBatch(1), _HOW_TO_WEIGH)
        self._logs = Logs(group, trainer._logger_connector)
        self._splits = trainer._accelerator_connector.use_distributed_sampler
        self._loaders: weakref.WeakSet[Loader] = weakref.WeakSet()
        self._batches_done = 0
        # By whether they train: the passes of the current epoch, or of the latest evaluation.
        self._passes: dict[bool, dict[int, Pass]] = {True: {}, False: {}}
        self._has_collectives = False  # Whether a step of the current evaluation has had one.

        # Of the batch at hand.
        self._batch: LocalBatch | None = None
        self._has_data = True
        self._loss: Tensor | None = None
        self._weight: SupportsFloat | None = None
        self._shown_loss: Tensor | None = None
        self._metrics: KeptMetrics | None = None  # On a filler.

        self._undo = ExitStack()
        self._undo.callback(self.bridge.release)
        self._replace(trainer._accelerator_connector, "use_distributed_sampler", False)
        training = trainer.fit_loop.epoch_loop
        evaluations = training.val_loop, trainer.validate_loop, trainer.test_loop
        for loop in (training, *evaluations) if group.size > 1 else ():
            self._wrap(loop._results, "log", functools.partial(self._logs.log, loop._results))
        for loop in evaluations:
            self._wrap(loop, "_evaluation_step", self._evaluate)
        for loop in (training.automatic_optimization, training.manual_optimization):
            self._wrap(loop, "run", self._optimize)
        self._wrap(trainer.predict_loop, "run", self._predict_all)
        self._wrap(trainer.predict_loop, "_predict_step", self._predict)
        self._wrap(trainer.predict_loop, "_get_batch_indices", lightning_data.batch_indices)
        self._wrap(trainer.precision_plugin, "convert_input", self._convert_input)
        self._wrap(trainer.precision_plugin, "clip_grad_by_norm", self._clip_grad_by_norm)
        self._wrap(trainer, "_run_sanity_check", self._run_sanity_check)
        if verification.is_active() and trainer.state.fn == "fit":  # It compares the first steps.
            connector = trainer._checkpoint_connector
            self._wrap(connector, "_restore_modules_and_callbacks", lambda load, *_: load(None))
        self._wrap(package.trainer.call, "_call_lightning_module_hook", self._call_hook)

    def close(self) -> None:
        self._undo.close()

    def _replace(self, owner: object, name: str, value: object) -> None:
        self._undo.enter_context(replaced(owner, name, value))

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._replace(owner, name, functools.partial(wrapper, getattr(owner, name)))

    # ---- Data

    def adapt(self, given: Any) -> Any:
        if isinstance(given, Loader):  # A CombinedLoader keeps them from call to call.
            given = given._reader.loader
        loader = lightning_data.adapt(
            self.trainer, self.bridge, given, self._splits, self._split_stream
        )
        if isinstance(loader, Loader):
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
        if loop._combined_loader is not None:  # Whoever asked for the number of steps has made it.
            for loader in loop._combined_loader.flattened if self._batches_done else ():
                loader.skip_in_next_pass(self._batches_done)
            loop._combined_loader._load_state_dicts(loop._combined_loader_states_to_load)
            loop._combined_loader_states_to_load = []
            iter(loop._data_fetcher)

    def _take(self, batch: Any, is_first: bool, loader: int) -> tuple[LocalBatch, Pass]:
        """Makes it the batch at hand. Also returns the pass that must note it if it is run."""
        local = lightning_data.claim(batch, self._loaders, self._group.size)
        self._batch, self._has_data, self._batches_done = local, not isinstance(batch, NoBatch), 0
        self._loss = self._weight = self._shown_loss = None
        self._logs.begin_batch(local)
        owners = self.trainer.lightning_module, *self.trainer.callbacks
        self._metrics = KeptMetrics(owners) if local.is_filler else None
        passes = self._passes[self.trainer.training]
        if is_first and loader <= max(passes, default=0):
            passes.clear()
            self._has_collectives &= self.trainer.training
        return local, passes.setdefault(loader, [])

    def _convert_input(self, convert: Callable[[Any], Any], batch: Any) -> Any:
        if self.trainer.training:
            is_first = self.trainer.fit_loop.epoch_loop.batch_progress.current.ready == 0
            local, batches = self._take(batch, is_first, 0)
            if self._has_data:
                batches.append(local)
        return convert(batch)

    # ---- Steps

    def step(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        with self._logs.watching(self.trainer.training):
            output = step(*args, **kwargs)
        if self._metrics is not None:
            self._metrics.undo_updates()
        if isinstance(output, Mapping) and "weight" in output:
            self._weight = self._logs.weight = float(output["weight"])
        return output

    def train(self, step: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        self.bridge.uneven_gathers.clear()
        try:
            output = self.step(step, args, kwargs) if self._has_data else None
        except IndexError as error:
            if self.bridge.uneven_gathers:
                raise uneven_gathers.refusal() from error
            raise
        if not self.trainer.lightning_module.automatic_optimization:
            return output
        if output is None:  # This rank must still send its buckets.
            output, self._weight = torch.zeros((), device=self._group.device), 0
        self._loss = output.get("loss") if isinstance(output, Mapping) else output
        return output

    def backward(
        self, loss: Tensor, scaled: Tensor, weight: SupportsFloat | None = None, **options: Any
    ) -> None:
        """Collective. `loss` has the factor for accumulation, and `scaled` also float16's."""
        is_automatic = self.trainer.lightning_module.automatic_optimization
        is_last = not (is_automatic and self.trainer.fit_loop._should_accumulate())
        own = loss if self._loss is None else self._loss
        weight = self._weight if weight is None else weight
        result = self.bridge.backward(own, scaled, weight, is_last=is_last, **options)
        if self._group.size > 1:
            self._logs.losses.append(result)
            self._shown_loss = result.like(loss)
            if not result.has_sum and not options.get("retain_graph"):
                result.put_into(own)
        if is_automatic:  # The hooks around the update may read what the step has logged.
            self._logs.join(self.trainer._results)

    def _optimize(self, run: Callable[..., dict[str, Any]], *args: Any) -> dict[str, Any]:
        outputs = run(*args)
        if self._loss is not None and self._shown_loss is not None:
            outputs["loss"] = self._shown_loss
        self._logs.join(self.trainer._results)
        return outputs

    def _evaluate(
        self, step: Callable[..., None], batch: Any, index: int, loader: int, *others: Any
    ) -> None:
        # Only a later batch can know that the steps have no collective.
        if not self._run_if_needed(step, batch, index, loader, others, needs_first=True):
            self._logs.join(self.trainer._results)
        self._end_batch()

    def _run_if_needed(
        self, step: Any, batch: Any, index: int, loader: int, others: Any, needs_first: bool
    ) -> bool:
        """A filler is left out if no rank waits for it, since the module may keep its outputs."""
        local, batches = self._take(batch, index == 0, loader)
        is_needed = self._has_collectives or (needs_first and index == 0)
        if not self._has_data or (local.is_filler and not is_needed):
            return False
        batches.append(local)
        before = self._group._calls - self._logs.calls
        step(batch, index, loader, *others)
        self._has_collectives |= self._group._calls - self._logs.calls != before
        return True

    def _end_batch(self) -> None:
        if self._metrics is not None:
            self._metrics.undo_updates()
        self._batch = self._metrics = None
        self._logs.end_batch()

    def _call_hook(
        self, call: Callable[..., Any], trainer: Any, name: str, *args: Any, **kwargs: Any
    ) -> Any:
        output = call(trainer, name, *args, **kwargs)
        if trainer is self.trainer and name in _BATCH_ENDS:
            self._logs.join(trainer._results)
            self._end_batch()
        elif trainer is self.trainer and name in _EPOCH_ENDS:
            self._logs.join_epoch(trainer._results, [*self._passes[trainer.training].values()])
        return output

    # ---- What leaves a rank

    def all_gather(self, tensor: Tensor, with_grad: bool) -> Tensor:
        scope = self._batch or [*self._passes[self.trainer.training].values()]
        gathering = Gathering(self._group, scope, "call torch.distributed.all_gather()")
        rows, counts = gathering.tensor(tensor, with_grad=with_grad)
        if self.trainer.training and self._batch is not None:
            self.bridge.uneven_gathers.note(tensor, rows, self._group.size)
        if tensor.ndim == 0:
            return rows
        is_even = len(rows) == sum(counts) and len(set(counts)) == 1
        return rows.view(len(counts), counts[0], *rows.shape[1:]) if is_even else rows[None]

    def _predict(
        self, step: Callable[..., None], batch: Any, index: int, loader: int, *others: Any
    ) -> None:
        loop = self.trainer.predict_loop
        if not isinstance(loop._combined_loader.flattened[loader], Loader):
            return step(batch, index, loader, *others)
        kept = loop._predictions[loader], loop.epoch_batch_indices[loader]
        lengths = [*map(len, kept)]
        self._run_if_needed(step, batch, index, loader, others, needs_first=False)
        if self._batch is not None and self._batch.is_filler:
            for results, length in zip(kept, lengths, strict=True):
                del results[length:]
        self._end_batch()

    def _predict_all(self, run: Callable[[], list[Any] | None]) -> list[Any] | None:
        """Callbacks see each rank's own predictions, but predict() returns those of all."""
        returned, loop = run(), self.trainer.predict_loop
        if returned is None or self._group.size == 1:
            return returned
        results = [*loop._predictions]
        for number, loader in enumerate(loop._combined_loader.flattened):
            if isinstance(loader, Loader):
                batches = self._passes[False].get(number, [])
                rows = [batch.rows for batch in batches if not batch.is_filler]
                own = [*zip(results[number], rows, strict=True)]
                results[number] = _in_global_batches(gather_pickled(self._group, own))
        return results[0] if len(results) == 1 else results

    # ---- The rest

    def _clip_grad_by_norm(
        self, clip: Callable[[Any, float], None], optimizer: Any, clip_val: float
    ) -> None:
        parameters = self.trainer.precision_plugin.main_params(optimizer)
        if self.bridge.clip_by_replica(parameters, clip_val) is None:
            clip(optimizer, clip_val)

    def _run_sanity_check(self, check: Callable[[], None]) -> None:
        states = self.bridge.random.states()  # Lightning puts the generators back afterwards.
        check()
        self.bridge.random.go_on_from(states)


def _in_global_batches(ranks: list[list[tuple[Any, int]]]) -> list[Any]:
    """From each rank's predictions with their rows. Shares that cannot be joined stay apart."""
    batches = []
    for shares in itertools.zip_longest(*ranks):
        parts, rows = zip(*filter(None, shares), strict=True)
        try:
            batches.append(concatenate(parts, rows))
        except ValueError:
            batches += parts
    return batches
