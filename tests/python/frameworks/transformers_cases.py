import itertools
import re
from pathlib import Path

import numpy as np
import torch
import transformers

from common import (
    GLOBAL_BATCH,
    Stream,
    ViewingNorm,
    adamw,
    gpt2,
    mlp,
    names_in,
    overflow_once,
    pad,
    points,
    poison,
    stops_at,
    texts,
    weights,
)


def trainer_class(job):
    if job.is_stock:
        return transformers.Trainer
    from allstep.transformers import Trainer

    return Trainer


def accuracy(prediction):
    labels, guesses = prediction.label_ids[:, 1:], prediction.predictions[:, :-1].argmax(-1)
    return {"accuracy": np.mean((labels == guesses)[labels != -100]), "rows": len(labels)}


def make_trainer(job, kind=None, dropout=0.0, samples=None, model=None, optimizer=None, **options):
    defaults = {
        "output_dir": job.folder / str(dropout),
        "per_device_train_batch_size": job.batch,
        "per_device_eval_batch_size": job.batch,
        "num_train_epochs": 2,
        "learning_rate": 3e-3,
        "adam_epsilon": 1e-4,
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
        "include_num_input_tokens_seen": "non_padding",
        # With it the arguments start Gloo, and without it they take each rank for a lone process.
        "use_cpu": job.device.type == "cpu" and job.ranks == 2,
    }
    trainer = (kind or trainer_class(job))(
        model or gpt2(dropout),
        transformers.TrainingArguments(**defaults | options),
        data_collator=pad,
        train_dataset=samples or texts(37),
        eval_dataset=texts(13, seed=1),
        compute_metrics=accuracy,
        optimizers=(optimizer, None),
    )
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def train(job, resume_from=None, **options):
    trainer = make_trainer(job, **options)
    trainer.train(resume_from and str(resume_from))
    names = ("loss", "grad_norm", "eval_loss", "eval_accuracy", "eval_rows")
    history = trainer.state.log_history
    logged = {name: [entry[name] for entry in history if name in entry] for name in names}
    return weights(trainer.model), logged, trainer.state.num_input_tokens_seen


def case_gpt2(job):
    return train(job, eval_strategy="steps", eval_steps=5)


def case_accumulation_grouped_by_length(job):
    return train(job, gradient_accumulation_steps=3, train_sampling_strategy="group_by_length")


def case_prediction(job):
    result = make_trainer(job).predict(texts(23, seed=2))
    counted = torch.tensor(result.label_ids) != -100
    return torch.tensor(result.predictions)[counted], result.metrics["test_loss"]


def case_a_loss_that_is_a_plain_mean(job):
    class Mine(trainer_class(job)):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(**inputs)
            return (outputs.loss, outputs) if return_outputs else outputs.loss

    return train(job, kind=Mine, gradient_accumulation_steps=2, num_train_epochs=1)


def case_a_stream(job):
    return train(job, samples=Stream(texts(19)), max_steps=6)


def case_resume(job):
    options = {"gradient_accumulation_steps": 2}
    saving = {"save_strategy": "steps", "save_steps": 2, **options}
    whole = train(job, **saving)
    if job.is_stock:
        return [whole] * 4
    with_dropout = train(job, dropout=0.3, **saving)
    torch.distributed.barrier()
    resumed = train(job, job.folder / "0.3/checkpoint-6", dropout=0.3, **options)
    torch.testing.assert_close(resumed[0], with_dropout[0], rtol=0, atol=1e-12)
    folders = [job.folder / "0.0/checkpoint-4", job.folder / "0.0/checkpoint-6"]
    folders.append(job.stock_folder / "0.0/checkpoint-2")
    return [whole, *(train(job, folder, **options) for folder in folders)]


def train_sharded(job, max_grad_norm):
    model = gpt2()
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, eps=1e-4)
    if not job.is_stock:
        import allstep

        replica = allstep.Replica(allstep.Group.from_process_group(), model)
        optimizer = allstep.AdamW(replica, lr=3e-3, eps=1e-4, sharding="on")
    model.activation_checkpointing_enable({"use_reentrant": True})
    options = {"gradient_accumulation_steps": 2, "save_strategy": "epoch", "num_train_epochs": 1}
    return train(job, model=model, optimizer=optimizer, max_grad_norm=max_grad_norm, **options)


def case_a_sharded_optimizer_and_reentrant_checkpointing(job):
    """Without clipping, the norm is still logged."""
    return [train_sharded(job, max_grad_norm) for max_grad_norm in (0.5, 0)]


def train_in_half(job, precision):
    model, types = gpt2().float(), set()
    model.lm_head.register_forward_hook(lambda _, __, output: types.add(str(output.dtype)))
    options = {precision: True, "use_cpu": job.device.type == "cpu", "num_train_epochs": 1}
    trainer = make_trainer(job, model=model, optim="sgd", learning_rate=0.05, **options)
    if scaler := trainer.accelerator.scaler:
        overflow_once(scaler)
    trainer.train()
    assert types == {"torch.float16" if precision == "fp16" else "torch.bfloat16"}
    assert precision == "bf16" or scaler.get_scale() == 2**8
    return weights(model)


def case_half_precision(job):
    return [train_in_half(job, precision) for precision in job.half_precisions]


def case_nothing_follows_a_non_finite_step(job):
    """The stock framework would go on, so it gives only the expected value."""
    if job.is_stock:
        return ["checkpoint-1"]
    for saving in ({"save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}, {}):
        model = gpt2()
        with stops_at(job, 2):
            train(job, model=model, optimizer=poison(job, model, 2), max_steps=2, **saving)
    return names_in(job.folder / "0.0")


def case_the_accumulation_loop_in_the_docs(job):
    def on_device(samples):
        return {name: tensor.to(job.device) for name, tensor in pad(samples).items()}

    model, samples = gpt2().to(job.device), texts(49)  # The last step has one sample.
    optimizer = adamw(model)
    if job.is_stock:
        for batch in torch.utils.data.DataLoader(samples, 4 * GLOBAL_BATCH, collate_fn=on_device):
            optimizer.zero_grad()
            model(**batch).loss.backward()
            optimizer.step()
        return weights(model)
    import allstep

    group = allstep.Group.from_process_group()
    names = {"itertools": itertools, "group": group, "model": model, "optimizer": optimizer}
    names["loader"] = allstep.DataLoader(group, samples, GLOBAL_BATCH, collate_fn=on_device)
    names["replica"] = allstep.Replica(group, model)
    page = (Path(__file__).parents[3] / "docs" / "migrating.md").read_text()
    (loop,) = re.findall(r"```python\n(batches = .*?)```", page, re.DOTALL)
    exec(loop, names)
    return weights(model)


def case_stock_batch_norm(job):
    class Regression(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = mlp(ViewingNorm)

        def forward(self, x):
            return {"loss": (self.net(x) - 1).square().mean()}

    options = {"gradient_accumulation_steps": 2, "include_num_input_tokens_seen": "no"}
    trainer = make_trainer(
        job, model=Regression(), samples=[{"x": x} for x in points(38)], **options
    )
    trainer.data_collator = transformers.default_data_collator
    trainer.train()
    return weights(trainer.model)
