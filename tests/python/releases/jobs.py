"""Small jobs whose checkpoints were saved by each release, on two ranks, into its folder.

`jobs.py save FOLDER` runs each job unbroken, and leaves a checkpoint and the final weights.
`jobs.py resume FOLDER [PART OF A NAME...]` resumes from a copy of that, and compares the weights.
"""

import functools
import json
import logging
import random
import sys
import warnings
from pathlib import Path

import allstep
import torch
from torch import nn
from torch.utils import data

EPOCHS, BATCH = 3, 6  # An epoch has 4 batches.
POINTS = torch.randn(22, 3, dtype=torch.float64, generator=torch.Generator().manual_seed(1))


class Noisy(data.Dataset):
    def __len__(self):
        return len(POINTS)

    def __getitem__(self, index):
        return POINTS[index] + random.random()


class Stream(data.IterableDataset):
    def __init__(self, rows, shuffle=False):
        self.rows, self.shuffle = list(rows), shuffle

    def __iter__(self):
        return iter(random.sample(self.rows, len(self.rows)) if self.shuffle else self.rows)


class Model(nn.Linear):
    def __init__(self):
        torch.manual_seed(0)
        super().__init__(3, 1, dtype=torch.float64)

    def forward(self, x):
        return {"loss": (super().forward(x) - 1).square().mean()}


def own_loop(options, save_at, folder, resumes):
    """Saves after step `save_at`, or with None after the loop over the first epoch's batches."""
    group, model = allstep.Group.from_environment(), Model()
    replica, optimizer = allstep.Replica(group, model), torch.optim.SGD(model.parameters(), 0.05)
    loader = allstep.DataLoader(group, batch_size=BATCH, **options(group))
    with allstep.Checkpoints(group, folder) as checkpoints:
        checkpoints.track("model", replica)
        checkpoints.track("loader", loader)
        assert (checkpoints.resume() is not None) == resumes
        for epoch in range(loader.first_epoch, EPOCHS):
            for batch in loader:
                optimizer.zero_grad()
                replica.backward(model(batch)["loss"], len(batch))
                optimizer.step()
                if replica.steps == save_at and not resumes:
                    checkpoints.save(replica.steps)
            if save_at is None and epoch == 0:
                checkpoints.save(replica.steps)
    return model


def own_file(folder, resumes):
    """Keeps the sampler's state_dict() in a file of its own."""
    group, model = allstep.Group.from_environment(), Model()
    replica, optimizer = allstep.Replica(group, model), torch.optim.SGD(model.parameters(), 0.05)
    sampler = allstep.DistributedSampler(group, POINTS, BATCH)
    if resumes:
        for owner, state in zip((model, sampler), torch.load(folder / "state.pt"), strict=True):
            owner.load_state_dict(state)
    for _ in range(sampler.first_epoch, EPOCHS):
        for share in sampler:
            optimizer.zero_grad()
            replica.backward(model(POINTS[share])["loss"], len(share))
            optimizer.step()
            if replica.steps == 6 and not resumes and group.rank == 0:
                torch.save([model.state_dict(), sampler.state_dict()], folder / "state.pt")
    return model


def per_rank():
    return BATCH // allstep.Group.from_environment().size


def with_lightning(folder, resumes):
    import lightning
    from allstep.lightning import AllstepStrategy

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model()

        def training_step(self, x):
            return self.model(x)

        def on_train_batch_end(self, *_):
            if self.global_step == 6 and not resumes:
                self.trainer.save_checkpoint(folder / "last.ckpt")

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.05)

    module = Module()
    lightning.Trainer(
        accelerator="cpu",
        strategy=AllstepStrategy(),
        max_epochs=EPOCHS,
        barebones=True,
    ).fit(
        module,
        data.DataLoader(POINTS, per_rank(), shuffle=True),
        ckpt_path=folder / "last.ckpt" if resumes else None,
    )
    return module.model


def with_accelerate(folder, resumes):
    from allstep.accelerate import Accelerator

    accelerator, model = Accelerator(cpu=True), Model()
    loader = data.DataLoader(POINTS, per_rank(), shuffle=True)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 0.05), loader
    )
    done = 6 if resumes else 0
    if resumes:
        accelerator.load_state(folder)
    for _ in range(done // 4, EPOCHS):
        for x in accelerator.skip_first_batches(loader, done % 4):
            optimizer.zero_grad()
            accelerator.backward(model(x)["loss"])
            optimizer.step()
            if (done := done + 1) == 6:
                accelerator.save_state(folder)
    return model


def with_transformers(folder, resumes):
    import transformers
    from allstep.transformers import Trainer

    class SaveOnce(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_save = state.global_step == 6

    arguments = transformers.TrainingArguments(
        str(folder),
        per_device_train_batch_size=per_rank(),
        num_train_epochs=EPOCHS,
        optim="sgd",
        learning_rate=0.05,
        save_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    samples = [{"x": row} for row in POINTS]
    trainer = Trainer(Model(), arguments, train_dataset=samples, callbacks=[SaveOnce()])
    trainer.train(str(folder / "checkpoint-6") if resumes else None)
    return trainer.model


def shuffled(group):
    return {"dataset": Noisy(), "shuffle": True}


def sampled(group):
    return {"dataset": Noisy(), "sampler": data.RandomSampler(POINTS)}


def split_stream(group):
    return {"dataset": Stream(POINTS, shuffle=True), "split_stream": True}


def own_stream(group):
    return {"dataset": Stream(POINTS[group.rank :: group.size])}


JOBS = {
    "loader-shuffled": functools.partial(own_loop, shuffled, 6),
    "loader-last-batch": functools.partial(own_loop, shuffled, 8),
    "loader-sampler": functools.partial(own_loop, sampled, 6),
    "loader-sampler-after-epoch": functools.partial(own_loop, sampled, None),
    "loader-split-stream": functools.partial(own_loop, split_stream, 6),
    "loader-own-stream": functools.partial(own_loop, own_stream, 6),
    "loader-state-dict": own_file,
    "framework-lightning": with_lightning,
    "framework-accelerate": with_accelerate,
    "framework-transformers": with_transformers,
}


def main(action, root, *wanted):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for name, job in JOBS.items():
        if wanted and not any(part in name for part in wanted):
            continue
        folder, expected = Path(root) / name, Path(root) / f"{name}.json"
        folder.mkdir(exist_ok=True)
        model = job(folder, action == "resume")
        weights = nn.utils.parameters_to_vector(model.parameters()).tolist()
        if action == "save":
            expected.write_text(json.dumps(weights) + "\n")
        else:
            gap = torch.tensor(weights, dtype=torch.float64).dist(
                torch.tensor(json.loads(expected.read_text()), dtype=torch.float64)
            )
            assert gap < 1e-12, f"{name} ends {gap} away from the unbroken run"
            print("resumed", name)


if __name__ == "__main__":
    main(*sys.argv[1:])
