"""Hugging Face's Trainer on allstep: `from allstep.transformers import Trainer`."""

import functools
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, SupportsFloat

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LengthGroupedSampler

from allstep._data.batch import count_rows, without_rows
from allstep._data.fetch import Share
from allstep._data.sources import sum_over_ranks
from allstep._integrations import bridge
from allstep.accelerate import Accelerator

__all__ = ["Trainer"]

_IGNORED_LABEL = -100
_CAUSAL_MODELS = frozenset(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


@dataclass(frozen=True)
class _MicroBatch:
    weight: float
    total: float  # Of the ranks' weights.
    items: Tensor | None  # What to pass as num_items_in_batch.
    is_filler: bool


class Trainer(transformers.Trainer):
    """transformers' Trainer, whose N ranks get the result of one process.

    That process's batches are N times `per_device_train_batch_size` and its like. To use another
    subclass, list this one first: `class Mine(allstep.transformers.Trainer, Seq2SeqTrainer)`.
    `batch_norm` is a Replica's.
    """

    accelerator: Accelerator
    args: transformers.TrainingArguments
    _is_on_filler = False

    def __init__(
        self, *args: Any, batch_norm: Literal["sync", "local"] | None = None, **kwargs: Any
    ) -> None:
        self._batch_norm = batch_norm
        super().__init__(*args, **kwargs)
        self._micro_batches: deque[_MicroBatch] = deque()
        # From outside, so that a subclass may override these two as it likes.
        self.__dict__.update(
            training_step=functools.partial(self._weighted_training, self.training_step),
            prediction_step=functools.partial(self._weighted_prediction, self.prediction_step),
        )

    def loss_weight(self, inputs: Mapping[str, Any]) -> SupportsFloat | None:
        """What the loss of a batch is the mean over. None stands for its number of samples.

        That is the labels that are not -100, less the first of each row for a causal model.
        Override it for any other loss, such as one with class weights.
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

    def create_accelerator_and_postprocess(self) -> None:
        args = self.args
        if not dist.is_initialized():
            group = bridge.join("cpu" if args.use_cpu else "auto")
            if group.size > 1:  # The arguments have settled on one process.
                bridge.export_ranks(group)
                args.use_cpu = group.device.type == "cpu"
                vars(args).pop("_setup_devices", None)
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
        super().create_accelerator_and_postprocess()
        self.accelerator = Accelerator(**self._accelerator_arguments, batch_norm=self._batch_norm)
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
            sampler.batch_size *= self.accelerator.num_processes
        return sampler

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return self.accelerator.skip_first_batches(dataloader, num_batches)

    def _share_of(self, inputs: Any) -> Share:
        """Of the batch that was drawn last."""
        share: Share | None = getattr(
            self.accelerator.gradient_state.active_dataloader, "share", None
        )
        return share or Share(count_rows(inputs))

    def _weight_of(self, inputs: Any, share: Share) -> float:
        weight = self.loss_weight(inputs) if share.size else 0
        return float(share.size if weight is None else weight)

    def _as_if_alone(self) -> Any:
        """Makes each rank's loss the mean over its own share, and leaves the weighting to us."""
        return bridge.replaced(self.args, "average_tokens_across_devices", False)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], Any]:
        batches, shares = [], []
        for _, inputs in zip(range(num_batches), epoch_iterator, strict=False):
            batches.append(inputs)
            shares.append(self._share_of(inputs))
        self._micro_batches = deque(self._weigh(batches, shares, num_batches))
        return batches, None

    def _weigh(self, batches: list[Any], shares: list[Share], most: int) -> Iterator[_MicroBatch]:
        """Collective. For the batches of one step."""
        weights = list(map(self._weight_of, batches, shares))
        with self._as_if_alone():
            counts = [self._get_num_items_in_batch([each], self.args.device) for each in batches]
        own = sum(float(n or 0) for n, share in zip(counts, shares, strict=True) if share.size)
        sums = [own, *weights, *[0.0] * (most - len(batches))]
        items, *totals = sum_over_ranks(self.accelerator._bridge.group, sums, "a step's weights")
        for weight, total, count, share in zip(weights, totals, counts, shares, strict=False):
            # With this divisor a sum, once weighted, is its part of the step's sum over all items.
            # A loss that takes no notice of it is a mean, and is weighted correctly too.
            divisor = items * weight / total if weight and items else 1.0
            passed = torch.tensor(divisor, dtype=torch.float64).to(self.args.device)
            yield _MicroBatch(weight, total, None if count is None else passed, share.size == 0)

    def _weighted_training(
        self, step: Callable[..., Tensor], model: nn.Module, inputs: Any, items: Any = None
    ) -> Tensor:
        if not self._micro_batches:  # The user calls it.
            return step(model, inputs, items)
        micro = self._micro_batches.popleft()
        self._is_on_filler = micro.is_filler
        told = micro.weight, micro.total, len(self._micro_batches)
        filler = bridge.replaced(self.accelerator._bridge, "is_on_filler", lambda: micro.is_filler)
        with self._as_if_alone(), bridge.replaced(self.accelerator, "_told", told), filler:
            loss = step(model, inputs, micro.items)
        if micro.weight == 0:
            return torch.zeros_like(loss)
        # The loop logs the plain mean over the ranks.
        return loss * float(self.accelerator.num_processes * micro.weight / micro.total)

    def _weighted_prediction(
        self, step: Callable[..., Any], model: nn.Module, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        if not self.accelerator.gradient_state.in_dataloader:
            return step(model, inputs, *args, **kwargs)
        (batch,) = self._weigh([inputs], [self._share_of(inputs)], 1)
        counted = bridge.replaced(self, "_get_num_items_in_batch", lambda *_: batch.items)
        with self._as_if_alone(), counted:
            loss, *rest = step(model, inputs, *args, **kwargs)
        if loss is not None:
            own = batch.weight * float(loss) if batch.weight else 0.0
            (weighted,) = sum_over_ranks(self.accelerator._bridge.group, [own], "a batch's loss")
            mean = weighted / batch.total if batch.total else float("nan")
            loss = torch.tensor(mean, dtype=torch.float32, device=loss.device)
        return loss, *rest

    def floating_point_ops(self, inputs: Any) -> int:
        return 0 if self._is_on_filler else int(super().floating_point_ops(inputs))

    def _track_num_input_tokens(self, inputs: Any) -> None:
        if self._is_on_filler:
            inputs = without_rows(inputs, 1)
        super()._track_num_input_tokens(inputs)

    def train(self, *args: Any, **kwargs: Any) -> Any:
        output = super().train(*args, **kwargs)
        self.accelerator._bridge.catch_up()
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
