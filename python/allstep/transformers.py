"""Hugging Face's Trainer on allstep: `from allstep.transformers import Trainer`."""

import functools
import os
from collections import deque
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat, TypeVar, cast

import torch
import transformers
from torch import Tensor, nn
from torch.utils import data
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LengthGroupedSampler

from allstep import _core
from allstep._data.batch import count_rows
from allstep._data.sources import sum_over_ranks
from allstep._integrations import job, private_names
from allstep._integrations.adapted_loader import for_one_process
from allstep._integrations.bridge import replaced
from allstep._integrations.figures import Figure, join_figures
from allstep._integrations.formulas import Formulas
from allstep._integrations.local_batch import LocalBatch
from allstep._util import verification
from allstep.accelerate import Accelerator

__all__ = ["Seq2SeqTrainer", "Trainer", "adapt"]

private_names.require("transformers", private_names.TRANSFORMERS, extra="transformers")

_Kind = TypeVar("_Kind", bound=type[transformers.Trainer])

_IGNORED_LABEL = -100
_CAUSAL_MODELS = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())
_CHECKED_STEPS = 3  # In which a replica compares a given weight with the loss's graph.


@dataclass
class _MicroBatch:
    batch: LocalBatch
    weight: float | None  # None if it is read from the loss.
    items: Tensor | None  # What to pass as num_items_in_batch.
    loss: Tensor | None = None  # What compute_loss() has returned.


class _Accelerator(Accelerator):
    _how_to_weigh = "In a Trainer a weight is given by overriding loss_weight(inputs)."
    micro_batch: _MicroBatch | None = None

    def backward(self, loss: Tensor, weight: SupportsFloat | None = None, **kwargs: Any) -> None:
        if (micro := self.micro_batch) is None:
            return super().backward(loss, weight, **kwargs)
        undivided = loss if micro.loss is None else _core.undivided_loss(micro.loss, loss)
        result = self._backward(
            undivided, loss, micro.weight if weight is None else weight, **kwargs
        )
        if self.num_processes > 1 and not kwargs.get("retain_graph"):
            result.put_into(loss)  # The Trainer logs it.


class Trainer(transformers.Trainer):
    """transformers' Trainer, whose N ranks get the result of one process.

    That process's batches are N times `per_device_train_batch_size` and its like. `adapt()` does
    the same for another subclass.

    Args:
        *args: The positional arguments of transformers' class.
        batch_norm: Whether BatchNorm layers see the global batch ("sync", the default) or this
            rank's share ("local").
        check_weights: Whether `loss_weight()` is compared with the loss's graph in the first three
            steps.
        **kwargs: The keywords of transformers' class, such as `model` and `args`.
    """

    accelerator: _Accelerator
    args: transformers.TrainingArguments
    gather_function: Callable[..., Any]

    def __init__(
        self,
        *args: Any,
        batch_norm: Literal["sync", "local"] | None = None,
        check_weights: bool = True,
        **kwargs: Any,
    ) -> None:
        self._replica_options: dict[str, Any] = {
            "batch_norm": batch_norm,
            "check_weights": check_weights,
        }
        for given in (*args, *kwargs.values()):
            if isinstance(given, transformers.TrainingArguments):
                _join(given)  # A subclass may have collectives before it makes the accelerator.
        super().__init__(*args, **kwargs)
        self._micro_batches: deque[_MicroBatch] = deque()
        self._steps_drawn = 0
        # From outside, so that a subclass may override these as it likes.
        wrappers: dict[str, Callable[..., Any]] = {
            "get_train_dataloader": self._prepared_loader,
            "get_eval_dataloader": self._prepared_loader,
            "get_test_dataloader": self._prepared_loader,
            "get_batch_samples": self._draw_step,
            "training_step": self._train_on_share,
            "compute_loss": self._note_loss,
            "prediction_step": self._predict_on_share,
        }
        for name, wrapper in wrappers.items():
            inner = getattr(self, name)
            setattr(self, name, functools.update_wrapper(functools.partial(wrapper, inner), inner))

    def loss_weight(self, inputs: Mapping[str, Any]) -> SupportsFloat | None:
        """Tells what the loss of a batch is the mean over, for a graph that does not show it.

        Unless it is overridden, training asks it only for a compiled model or with
        `use_liger_kernel`, and otherwise reads the count from the loss's graph.

        Args:
            inputs: This rank's batch, as the data collator has made it.

        Returns:
            The count, or None for the batch's number of samples. Here it is the number of labels
            that are not -100, less the first of each row for a causal model.
        """
        labels = inputs.get("shift_labels", inputs.get("labels"))
        if not isinstance(labels, Tensor) or labels.is_floating_point() or labels.ndim == 0:
            return None
        shifts = self._is_causal and "shift_labels" not in inputs
        return (labels[..., 1:] if shifts else labels).ne(_IGNORED_LABEL).sum()

    @property
    def _is_causal(self) -> bool:
        """The base class misses the models that are not named ForCausalLM, such as GPT-2."""
        model = getattr(self.model, "get_base_model", lambda: self.model)()
        names = {kind.__name__ for kind in type(getattr(model, "_orig_mod", model)).__mro__}
        return bool(self._loss_shifts_labels or names & _CAUSAL_MODELS)

    @property
    def _is_compiled(self) -> bool:
        is_wrapped = hasattr(self.model, "_orig_mod")
        return bool(
            self.args.torch_compile or is_wrapped or getattr(self.model, "_compiled_call_impl", 0)
        )

    @property
    def _overrides_weight(self) -> bool:
        return getattr(self.loss_weight, "__func__", None) is not Trainer.loss_weight

    def _weight_of(self, inputs: Any, batch: LocalBatch) -> float:
        weight = 0 if batch.is_filler else self.loss_weight(inputs)
        return float(batch.rows if weight is None else weight)

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        _join(args)
        if args.n_gpu > 1:
            raise ValueError(
                f"one process would drive {args.n_gpu} GPUs through DataParallel: start the script "
                "with `allstep run`, or choose one GPU with CUDA_VISIBLE_DEVICES"
            )
        if args.train_sampling_strategy == "batch_rebalance":
            raise ValueError(
                "the batches of train_sampling_strategy='batch_rebalance' depend on the number of "
                "ranks: use 'group_by_length'"
            )
        if args.auto_find_batch_size and args.world_size > 1:
            raise ValueError(
                "auto_find_batch_size would change the batch of only the rank that runs out of "
                "memory: set per_device_train_batch_size"
            )
        super().create_accelerator_and_postprocess()
        self.accelerator = _Accelerator(**self._accelerator_arguments, **self._replica_options)
        self.gather_function = functools.partial(
            self.accelerator.gather_for_metrics, use_gather_object=args.eval_use_gather_object
        )

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        self._accelerator_arguments = super()._build_accelerator_args(**kwargs)
        return dict(self._accelerator_arguments)

    def _get_train_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_global_batches(super()._get_train_sampler(*args, **kwargs))

    def _get_eval_sampler(self, *args: Any, **kwargs: Any) -> Any:
        return self._for_global_batches(super()._get_eval_sampler(*args, **kwargs))

    def _for_global_batches(self, sampler: Any) -> Any:
        if isinstance(sampler, LengthGroupedSampler) and not self.accelerator.split_batches:
            sampler.batch_size *= self.accelerator.num_processes * verification.batch_factor()
        return sampler

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self.accelerator.skip_first_batches(dataloader, num_batches)

    def _prepared_loader(self, get: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """A subclass may return a plain loader, which every rank would read whole."""
        loader = get(*args, **kwargs)
        is_plain = type(loader) is data.DataLoader and for_one_process(loader) is not None
        return self.accelerator.prepare(loader) if is_plain else loader

    def _as_if_alone(self) -> AbstractContextManager[None]:
        """Makes each rank's loss that of its own share, and leaves the weighting to the replica."""
        return replaced(self.args, "average_tokens_across_devices", False)

    def _draw_step(
        self, draw: Callable[..., Any], epoch_iterator: Any, num_batches: int, device: torch.device
    ) -> tuple[list[Any], None]:
        """Collective. Draws the micro-batches one by one, to learn each one's share and items."""
        loop, group = self.accelerator._loop, self.accelerator._bridge.group
        drawn: list[tuple[Any, LocalBatch, Any]] = []
        for _ in range(num_batches):
            loop.forget()
            with self._as_if_alone(), replaced(loop, "is_evaluating", bool):
                inputs, items = draw(epoch_iterator, 1, device)
            for each in inputs:
                batch = loop.scope if isinstance(loop.scope, LocalBatch) else None
                drawn.append((each, batch or LocalBatch(count_rows(each)), items))
        self._steps_drawn += 1

        gives_weights = self._overrides_weight or self._is_compiled or self.args.use_liger_kernel
        own = [[0.0] * 3 for _ in range(num_batches)]
        for sums, (inputs, batch, items) in zip(own, drawn, strict=False):
            if not batch.is_filler:
                count = 0.0 if items is None else float(items)
                sums[:] = count, self._weight_of(inputs, batch) if gives_weights else count, 1.0
        totals = sum_over_ranks(group, own, "the items of a step")
        all_items = sum(total[0] for total in totals)
        self._micro_batches.clear()
        for (_, batch, items), (_, weight, _), (_, total, ranks) in zip(
            drawn, own, totals, strict=False
        ):
            # The ranks' divisors add up to the step's items. So a sum that is divided by them is a
            # mean, and once weighted it is its part of the step's sum over all items. Where it can,
            # every rank gets a divisor above 1, which models that guard against 0 leave alone.
            if not gives_weights and all_items > ranks:
                divisor = all_items / max(ranks, 1)
            else:
                divisor = all_items * weight / total if total and batch.samples else 1.0
            passed = (
                None
                if items is None
                else torch.full((), divisor, dtype=torch.float64, device=device)
            )
            self._micro_batches.append(
                _MicroBatch(batch, weight if gives_weights else None, passed)
            )
        return [inputs for inputs, _, _ in drawn], None

    def _train_on_share(
        self,
        step: Callable[..., Tensor],
        model: nn.Module,
        inputs: Any,
        num_items_in_batch: Any = None,
    ) -> Tensor:
        if not self._micro_batches:  # The user calls it.
            return step(model, inputs, num_items_in_batch)
        micro = self._micro_batches.popleft()
        self.accelerator._loop.tell(micro.batch)
        # Only a graph that is not compiled can show that a weight is wrong.
        is_checked = self._steps_drawn <= _CHECKED_STEPS and self.accelerator.num_processes > 1
        is_plain = self._is_compiled and is_checked and not self._overrides_weight
        stance = torch.compiler.set_stance("force_eager") if is_plain else nullcontext()
        with self._as_if_alone(), replaced(self.accelerator, "micro_batch", micro), stance:
            return step(model, inputs, micro.items)

    def _note_loss(self, compute: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = compute(*args, **kwargs)
        if self.accelerator.micro_batch is not None and isinstance(loss, Tensor):
            self.accelerator.micro_batch.loss = loss
        return loss

    def _predict_on_share(
        self, step: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        loop, group = self.accelerator._loop, self.accelerator._bridge.group
        batch = loop.scope
        if group.size == 1 or loop.is_told or not isinstance(batch, LocalBatch):
            return step(model, inputs, *args, **kwargs)
        weight = self._weight_of(inputs, batch)
        with self._as_if_alone(), Formulas(batch.rows) as formulas:
            loss, *rest = step(model, inputs, *args, **kwargs)
        if loss is None:
            return loss, *rest
        formula = None if self._overrides_weight else formulas.of(loss)
        own = {} if batch.is_filler else {"loss": Figure(loss, weight, formula=formula)}
        loss = join_figures(group, own)["loss"].value.to(loss)
        self._gather_loss_as_one_process(loss, batch)
        return loss, *rest

    def _gather_loss_as_one_process(self, loss: Tensor, batch: LocalBatch) -> None:
        """The loop next gathers the loss, repeated for each sample that a full batch has."""
        accelerator, gather = self.accelerator, self.gather_function
        (rows,) = sum_over_ranks(accelerator._bridge.group, [batch.samples], "a batch's samples")
        if gather == accelerator.gather:  # Seq2SeqTrainer's choice counts a short batch in full.
            rows = accelerator.gradient_state.active_dataloader.total_batch_size or rows

        def gather_once(repeated: Any) -> Any:
            self.gather_function = gather
            is_loss = isinstance(repeated, Tensor) and repeated.shape == (
                self.args.eval_batch_size,
            )
            return loss.repeat(int(rows)) if is_loss else gather(repeated)

        self.gather_function = gather_once

    def floating_point_ops(self, inputs: Any) -> int:
        is_filler = getattr(self.accelerator._loop.scope, "is_filler", False)
        return 0 if is_filler else int(super().floating_point_ops(inputs))

    def _track_num_input_tokens(self, inputs: Any) -> None:
        super()._track_num_input_tokens(inputs)
        self.accelerator._loop.forget()  # The callbacks that come next know nothing of the batch.

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        output = super().evaluation_loop(*args, **kwargs)
        self.accelerator._loop.forget()
        return output

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        self._steps_drawn = 0
        resumes = None if verification.is_active() else resume_from_checkpoint
        output = super().train(resumes, *args, **kwargs)
        self.accelerator._bridge.catch_up()
        self.accelerator._loop.forget()
        return output

    def save_model(self, *args: Any, **kwargs: Any) -> None:
        # The base class makes a checkpoint's folder first, and reads the model only on rank 0.
        self.accelerator._bridge.catch_up()
        super().save_model(*args, **kwargs)

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        optimizer: Any = getattr(self.optimizer, "optimizer", self.optimizer)
        if hasattr(optimizer, "consolidate_state_dict"):
            optimizer.consolidate_state_dict()
        super()._save_optimizer_and_scheduler(output_dir)
        if self.args.should_save:
            self.accelerator._save_own_state(output_dir)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self.accelerator._load_own_state(checkpoint)


class Seq2SeqTrainer(Trainer, transformers.Seq2SeqTrainer):
    """transformers' Seq2SeqTrainer, whose N ranks get the result of one process.

    Args:
        *args: The positional arguments of transformers' class.
        batch_norm: Whether BatchNorm layers see the global batch, as for `Trainer`.
        check_weights: Whether `loss_weight()` is compared with the loss's graph, as for `Trainer`.
        **kwargs: The keywords of transformers' class, such as `model` and `args`.
    """


@functools.cache
def adapt(cls: _Kind) -> _Kind:
    """Makes any subclass of transformers' Trainer run on allstep: `adapt(trl.SFTTrainer)(...)`.

    Args:
        cls: The subclass itself, and not an instance of it.

    Returns:
        A class of the same name and arguments, which also takes the keywords of `Trainer`.
    """
    if not isinstance(cls, type) or not issubclass(cls, transformers.Trainer):
        raise TypeError(f"adapt() takes a subclass of transformers.Trainer, not {cls!r}")
    if issubclass(cls, Trainer):
        return cls
    return cast(_Kind, type(cls.__name__, (Trainer, cls), {"__doc__": cls.__doc__}))


def _join(args: transformers.TrainingArguments) -> None:
    """Collective."""
    has_default = args.ddp_timeout == transformers.TrainingArguments.ddp_timeout
    timeout = None if has_default and "ALLSTEP_TIMEOUT" in os.environ else args.ddp_timeout
    group = job.join("cpu" if args.use_cpu else "auto", timeout)
    job.check_backend(args.ddp_backend, group, "ddp_backend")
    if group.size != args.world_size:  # The arguments have settled on one process.
        job.export_ranks(group)
        args.use_cpu = group.device.type == "cpu"
        vars(args).pop("_setup_devices", None)
        _ = args.device
