"""A script for each adapter. Each would resume from a checkpoint that cannot be read."""

import torch
from parts import classify, sentences, vectors
from torch.utils.data import DataLoader

ABSENT = "a-checkpoint-that-must-not-be-read"


def with_lightning(model):
    import lightning
    from allstep.lightning import AllstepStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return classify(self.model, *batch)

        validation_step = training_step

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters())
            steps = self.trainer.estimated_stepping_batches
            schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=steps)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        strategy=AllstepStrategy(), max_epochs=9, accumulate_grad_batches=2, **quiet
    )
    loaders = DataLoader(vectors(), 12, shuffle=True), DataLoader(vectors(), 50)
    trainer.fit(Module(), *loaders, ckpt_path=ABSENT)


def with_accelerate(model, loss=classify):
    from allstep.accelerate import Accelerator

    accelerator = Accelerator(gradient_accumulation_steps=2)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 30)
    loader = DataLoader(vectors(), 12, shuffle=True)
    model, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    accelerator.load_state(ABSENT)
    for _ in range(9):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss(model, *batch))
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()


def with_transformers(label_of_padding):
    import tempfile

    import transformers
    from allstep.transformers import Trainer

    def collate(batch):
        ids = torch.nn.utils.rnn.pad_sequence([it["input_ids"] for it in batch], batch_first=True)
        labels = ids.masked_fill(ids == 0, label_of_padding)
        return {"input_ids": ids, "attention_mask": ids != 0, "labels": labels}

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=30, n_positions=40, n_embd=8, n_layer=1, n_head=2)
    arguments = transformers.TrainingArguments(
        tempfile.gettempdir(), per_device_train_batch_size=6, gradient_accumulation_steps=2
    )
    data = [{"input_ids": sentence} for sentence in sentences()]
    model = transformers.GPT2LMHeadModel(config)
    Trainer(model, arguments, collate, data).train(resume_from_checkpoint=ABSENT)
