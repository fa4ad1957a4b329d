"""Seeded draws of the data's size, the batch, accumulation and the loss, for each adapter."""

import random
from dataclasses import dataclass

import lightning
import torch
import torch.nn.functional as F
import transformers
from accelerate_cases import make_accelerator
from lightning_cases import figures, make_trainer
from torch import nn
from torch.utils.data import DataLoader
from transformers_cases import trainer_class

from common import weights

CLASS_WEIGHTS = [0.5, 1.0, 3.0]


def smoothed_with_class_weights(model, logits, labels):
    weight = logits.new_tensor(CLASS_WEIGHTS)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), weight, label_smoothing=0.1)


def masked(model, logits, labels):
    mask = labels >= 0
    return (logits.square().sum(2) * mask).sum() / mask.sum()


def ignoring(model, logits, labels):
    return F.cross_entropy(logits.transpose(1, 2), labels)


def over_samples(model, logits, labels):
    return (logits - 1).square().mean()


def summed(model, logits, labels):
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction="sum")


def two_counts_and_a_penalty(model, logits, labels):
    penalty = model.layers[0].weight.square().sum()
    return ignoring(model, logits, labels) + 0.3 * over_samples(model, logits, labels) + penalty


LOSSES = [
    *(smoothed_with_class_weights, masked, ignoring),
    *(over_samples, summed, two_counts_and_a_penalty),
]


class Tagger(nn.Module):
    def __init__(self, loss):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 3)).double()
        self.loss = loss

    def forward(self, x, labels):
        logits = self.layers(x)
        return {"loss": self.loss(self, logits, labels), "logits": logits}

    def optimizer(self):
        return torch.optim.SGD(self.parameters(), 0.02, momentum=0.5)


@dataclass
class Draw:
    model: Tagger
    training: list
    held_out: list
    batch: int
    accumulation: int


def tagged(count, numbers):
    generator = torch.Generator().manual_seed(count)
    x = torch.randn(count, 7, 4, dtype=torch.float64, generator=generator)
    labels = torch.randint(3, (count, 7), generator=generator)
    for row in labels:
        row[numbers.randint(1, 7) :] = -100
    return [{"x": each, "labels": row} for each, row in zip(x, labels, strict=True)]


def draws(job, seed):
    """Each loss twice. Half of the last batches have no sample for some of three ranks."""
    numbers = random.Random(seed)
    for loss in LOSSES * 2:
        batch = numbers.choice([6, 12])
        sizes = [
            batch * numbers.randint(0, 3) + numbers.randint(1, numbers.choice([2, batch]))
            for _ in range(2)
        ]
        data = [tagged(size, numbers) for size in sizes]
        yield Draw(Tagger(loss), *data, batch // job.ranks, numbers.randint(1, 3))


def case_accelerate(job):
    results = []
    for draw in draws(job, 1):
        accelerator = make_accelerator(job, gradient_accumulation_steps=draw.accumulation)
        model, optimizer, training, held_out = accelerator.prepare(
            draw.model,
            draw.model.optimizer(),
            DataLoader(draw.training, draw.batch, shuffle=True),
            DataLoader(draw.held_out, draw.batch),
        )
        logged = []
        for batch in (batch for _ in range(2) for batch in training):
            with accelerator.accumulate(model):
                loss = model(**batch)["loss"]
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            is_sum = draw.model.loss is summed
            logged.append(float(accelerator.reduce(loss.detach(), "sum") if is_sum else loss))
        with torch.no_grad():
            within = [accelerator.gather_for_metrics(model(**it)["logits"]) for it in held_out]
            after = accelerator.gather(torch.cat([model(**it)["logits"] for it in held_out]))
        results.append((weights(model), logged, within, after))
    return results


class Tagging(lightning.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model, self.seen = model, []

    def training_step(self, batch):
        loss = self.model(**batch)["loss"]
        self.log("loss", loss, on_epoch=True)
        return loss

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.seen += [float(outputs["loss"]), float(self.trainer.callback_metrics["loss_step"])]

    def validation_step(self, batch):
        outputs, labels = self.model(**batch), batch["labels"]
        self.log("val_loss", outputs["loss"].item())
        self.log(
            "perplexity", ignoring(None, outputs["logits"], labels).exp(), batch_size=len(labels)
        )
        self.log("accuracy", (outputs["logits"].argmax(2) == labels)[labels >= 0].double().mean())

    def predict_step(self, batch):
        return {
            "logits": self.model(**batch)["logits"],
            "names": [*map(str, batch["labels"][:, 0].tolist())],
        }

    def configure_optimizers(self):
        return self.model.optimizer()


def case_lightning(job):
    results = []
    for draw in draws(job, 2):
        module = Tagging(draw.model)
        trainer = make_trainer(job, accumulate_grad_batches=draw.accumulation)
        held_out = DataLoader(draw.held_out, draw.batch)
        trainer.fit(module, DataLoader(draw.training, draw.batch, shuffle=True), held_out)
        logged = figures(trainer)
        results.append((weights(module), module.seen, logged, trainer.predict(module, held_out)))
    return results


def case_transformers(job):
    results = []
    for draw in draws(job, 3):
        arguments = transformers.TrainingArguments(
            job.folder,
            per_device_train_batch_size=draw.batch,
            per_device_eval_batch_size=draw.batch,
            gradient_accumulation_steps=draw.accumulation,
            num_train_epochs=2,
            logging_steps=2,
            save_strategy="no",
            disable_tqdm=True,
            dataloader_pin_memory=False,
        )
        optimizers = draw.model.to(job.device).optimizer(), None
        trainer = trainer_class(job)(
            draw.model, arguments, train_dataset=draw.training, optimizers=optimizers
        )
        trainer.remove_callback(transformers.PrinterCallback)
        loss = trainer.train().training_loss
        logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        predicted = trainer.predict(draw.held_out)
        predictions = torch.tensor(predicted.predictions), predicted.metrics["test_loss"]
        results.append((weights(draw.model), loss, logged, predictions))
    return results
