"""A small GPT-2 in the loops of Lightning, Accelerate and transformers, stock or with the adapter.

A step has two micro-batches of 4 rows of 32 tokens a rank, clipping, and torch's fused AdamW.
"""

import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import accelerate
import allstep.accelerate
import allstep.lightning
import allstep.transformers
import lightning
import torch
import transformers
from torch.utils.data import DataLoader

ROWS, TOKENS, SYMBOLS, MICRO_BATCHES = 4, 32, 2048, 2


@dataclass
class Job:
    model: Any
    optimizer: torch.optim.Optimizer
    samples: Any
    ranks: int
    is_adapted: bool

    def loader(self) -> DataLoader[Any]:
        return DataLoader(self.samples, batch_size=ROWS, shuffle=True)


def make_job(width: int, steps: int, ranks: int, is_adapted: bool) -> Job:
    torch.manual_seed(0)
    tokens = torch.randint(SYMBOLS, (steps * MICRO_BATCHES * ROWS * ranks, TOKENS))
    sizes: Any = {"vocab_size": SYMBOLS, "n_positions": TOKENS, "n_embd": width, "n_layer": 4}
    config = transformers.GPT2Config(**sizes, n_head=2, bos_token_id=0, eos_token_id=0)
    model: Any = transformers.AutoModelForCausalLM
    model = model.from_config(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    samples = [{"input_ids": row, "labels": row} for row in tokens]
    return Job(model, optimizer, samples, ranks, is_adapted)


class Module(lightning.LightningModule):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.model, self._optimizer = job.model, job.optimizer

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self._optimizer

    def training_step(self, batch: Any, _: int) -> Any:
        loss = self.model(**batch).loss
        self.log("loss", loss, on_epoch=True)
        return loss


def in_lightning(job: Job) -> None:
    stock = "ddp" if job.ranks > 1 else "auto"
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=job.ranks,
        strategy=allstep.lightning.AllstepStrategy() if job.is_adapted else stock,
        max_epochs=1,
        accumulate_grad_batches=MICRO_BATCHES,
        gradient_clip_val=1.0,
        logger=False,
        enable_progress_bar=False,
        enable_checkpointing=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(job), job.loader())


def in_accelerate(job: Job) -> None:
    kind: Any = allstep.accelerate.Accelerator if job.is_adapted else accelerate.Accelerator
    accelerator = kind(cpu=True, gradient_accumulation_steps=MICRO_BATCHES)
    model, optimizer, loader = accelerator.prepare(job.model, job.optimizer, job.loader())
    for batch in loader:
        with accelerator.accumulate(model):
            accelerator.backward(model(**batch).loss)
            if accelerator.sync_gradients:
                accelerator.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()


def in_transformers(job: Job) -> None:
    kind: Any = allstep.transformers.Trainer if job.is_adapted else transformers.Trainer
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            use_cpu=True,
            num_train_epochs=1,
            per_device_train_batch_size=ROWS,
            gradient_accumulation_steps=MICRO_BATCHES,
            ddp_find_unused_parameters=False,
            report_to=[],
            save_strategy="no",
            disable_tqdm=True,
        )
        optimizers = job.optimizer, None
        kind(job.model, arguments, train_dataset=job.samples, optimizers=optimizers).train()


LOOPS: dict[str, Callable[[Job], None]] = {
    "Lightning": in_lightning,
    "Accelerate": in_accelerate,
    "Trainer": in_transformers,
}
