import lightning
import placement
import torch
import torchmetrics
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

from common import (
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
    tokens,
    weights,
)


def make_trainer(job, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "logger": False}
    options = {"max_epochs": 2, "enable_checkpointing": "callbacks" in options, **quiet, **options}
    if not job.is_stock:
        from allstep.lightning import AllstepStrategy

        options["strategy"] = AllstepStrategy(split_stream=options.get("split_stream"))
    options.pop("split_stream", None)
    return lightning.Trainer(**placement.lightning_options(job), **options)


class LanguageModel(lightning.LightningModule):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.gpt2 = gpt2(dropout)
        self.longest, self.rows = torchmetrics.MaxMetric(), torchmetrics.SumMetric()

    def training_step(self, batch):
        if batch["input_ids"].numel() == 0:
            return None
        loss, count = self.gpt2(**batch).loss, tokens(batch)
        self.log("loss", loss, on_epoch=True, batch_size=count, sync_dist=True)
        return {"loss": loss, "weight": count}

    def validation_step(self, batch, batch_idx, dataloader_idx=0):
        self.log("val_loss", self.gpt2(**batch).loss, batch_size=tokens(batch))
        self.log("tokens", float(tokens(batch)), reduce_fx="sum")
        self.log("least", batch["attention_mask"].sum(1).min().float(), reduce_fx="min")
        self.rows.update(len(batch["labels"]))

    def on_validation_epoch_end(self):
        self.log("rows", self.rows.compute(), sync_dist=True)
        self.rows.reset()

    def configure_optimizers(self):
        optimizer = adamw(self)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def loader(job, samples, **options):
    return DataLoader(samples, job.batch, **{"collate_fn": pad, **options})


def figures(trainer):
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def case_gpt2(job):
    logger = CSVLogger(job.folder, version=0)
    trainer = make_trainer(job, gradient_clip_val=0.5, logger=logger, log_every_n_steps=1)
    model = LanguageModel()
    trainer.fit(model, loader(job, texts(37), shuffle=True), loader(job, texts(13, seed=1)))
    fitted = figures(trainer)
    others = [loader(job, texts(count, seed=2)) for count in (23, 1)]
    evaluated = trainer.validate(model, others, verbose=False)
    trainer.strategy.barrier()
    rows = (job.folder / "lightning_logs/version_0/metrics.csv").read_text().splitlines()
    column = rows[0].split(",").index("loss_step")
    logged = [float(cell) for row in rows[1:] if (cell := row.split(",")[column])]
    return weights(model), fitted, evaluated, logged


def case_accumulation_with_a_generator(job):
    model, generator = LanguageModel(), torch.Generator().manual_seed(3)
    batches = loader(job, texts(30), shuffle=True, generator=generator)
    make_trainer(job, accumulate_grad_batches=3, gradient_clip_val=0.5).fit(model, batches)
    return weights(model)


def case_none_on_one_rank_and_on_all(job):
    def without_bad_ones(samples):
        good = [each for each in samples if each is not None]
        return pad(good) if good else {"input_ids": torch.zeros(0)}

    samples = texts(37)
    samples[9:12], samples[18:24], samples[24:27] = [None] * 3, [None] * 6, [None] * 3
    results = []
    for count in (1, 2):
        model, trainer = LanguageModel(), make_trainer(job, accumulate_grad_batches=count)
        trainer.fit(model, loader(job, samples, collate_fn=without_bad_ones))
        results += [weights(model), figures(trainer)["loss_epoch"]]
    return results


def fit_with_checkpoints(job, resume_from=None, dropout=0.0, shuffle=True):
    every = {"dirpath": job.folder / f"{dropout}{shuffle}", "save_top_k": -1}
    savers = [
        ModelCheckpoint(filename="{step}", every_n_train_steps=3, **every),
        ModelCheckpoint(filename="{epoch}", **every),
    ]
    model = LanguageModel(dropout)
    trainer = make_trainer(
        job, callbacks=[] if resume_from else savers, default_root_dir=job.folder
    )
    trainer.fit(model, loader(job, texts(37), shuffle=shuffle), ckpt_path=resume_from)
    return weights(model)


def case_resume(job):
    """The stock framework does not resume exactly, so its run is never interrupted."""
    whole = fit_with_checkpoints(job)
    if job.is_stock:
        return [whole] * 4 + [fit_with_checkpoints(job, shuffle=False)] * 2
    own = [job.folder / f"0.0True/{name}.ckpt" for name in ("step=3", "epoch=0", "step=9")]
    saved = torch.load(own[0], weights_only=True)
    assert "combined_loader" not in saved["loops"]["fit_loop"]["state_dict"]
    stocks = [job.stock_folder / f"0.0False/{name}.ckpt" for name in ("step=3", "epoch=0")]

    with_dropout = fit_with_checkpoints(job, dropout=0.3)
    resumed = fit_with_checkpoints(job, job.folder / "0.3True/step=9.ckpt", dropout=0.3)
    torch.testing.assert_close(resumed, with_dropout, rtol=0, atol=1e-12)
    return [
        whole,
        *(fit_with_checkpoints(job, file) for file in own),
        *(fit_with_checkpoints(job, file, shuffle=False) for file in stocks),
    ]


def case_saving_after_fit(job):
    model, trainer = LanguageModel(), make_trainer(job, max_epochs=2 if job.is_stock else 1)
    trainer.fit(model, loader(job, texts(19), shuffle=True))
    if job.is_stock:
        return weights(model)
    trainer.save_checkpoint(job.folder / "after.ckpt")
    resumed = LanguageModel()
    batches = loader(job, texts(19), shuffle=True)
    make_trainer(job).fit(resumed, batches, ckpt_path=job.folder / "after.ckpt")
    return weights(resumed)


class Regression(lightning.LightningModule):
    def __init__(self, norm=nn.Identity, make_optimizer=adamw):
        super().__init__()
        self.net, self.make_optimizer = mlp(norm), make_optimizer
        self.count, self.types = torchmetrics.SumMetric(), set()

    def training_step(self, x):
        y = self.net(x)
        self.types.add(str(y.dtype))
        self.count.update(len(x))
        return (y - 1).float().square().mean() if y.element_size() == 2 else (y - 1).square().mean()

    def configure_optimizers(self):
        return self.make_optimizer(self)


def case_default_weight_and_samplers(job):
    results = []
    sampler = DistributedSampler(range(37), job.ranks, job.rank)
    lbfgs = {"make_optimizer": lambda m: torch.optim.LBFGS(m.parameters(), 0.1, 2)}
    for options, made in [({"sampler": sampler}, {}), ({"num_workers": 1}, lbfgs)]:
        model = Regression(**made)
        make_trainer(job).fit(model, DataLoader(points(37), job.batch, **options))
        results += [weights(model), float(model.count.compute())]
    return results


def case_streams(job):
    own = points(19) if job.is_stock else points(19)[job.rank :: job.ranks]
    results = []
    for stream, split in [(own, None), (points(19), True)]:
        model, trainer = (
            Regression(),
            make_trainer(job, split_stream=split, accumulate_grad_batches=3),
        )
        trainer.fit(model, DataLoader(Stream(stream), job.batch))
        results.append(weights(model))
    return results


def case_sync_batch_norm(job):
    model = Regression(nn.BatchNorm1d)
    trainer = make_trainer(job, sync_batchnorm=not job.is_stock)
    trainer.fit(model, DataLoader(points(38), job.batch))
    return weights(model), isinstance(model.net[1], nn.modules.batchnorm._BatchNorm)


def case_stock_batch_norm(job):
    """The last batch leaves a rank a filler, or a single sample."""
    models = {38: Regression(ViewingNorm), 40: Regression(nn.BatchNorm1d)}
    for count, model in models.items():
        make_trainer(job).fit(model, DataLoader(points(count), job.batch))
    return [weights(model) for model in models.values()]


def case_a_sharded_optimizer_with_clipping(job):
    model = Regression()
    if not job.is_stock:
        import allstep

        replica = allstep.Replica(allstep.Group.from_process_group(), model)
        model.make_optimizer = lambda _: allstep.AdamW(replica, lr=3e-3, eps=1e-4, sharding="on")
    trainer = make_trainer(job, gradient_clip_val=0.1, accumulate_grad_batches=2)
    trainer.fit(model, DataLoader(points(19), job.batch))
    return weights(model)


class Adversarial(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.critic, self.maker = mlp(), nn.Linear(4, 4).double()
        self.automatic_optimization = False

    def training_step(self, x):
        for sign, optimizer in zip((1, -1), self.optimizers(), strict=True):
            with optimizer.toggle_model():
                optimizer.zero_grad()
                self.manual_backward(sign * (self.critic(self.maker(x)) - self.critic(x)).mean())
                optimizer.step()

    def configure_optimizers(self):
        return adamw(self.maker), adamw(self.critic)


def case_manual_optimization(job):
    model = Adversarial()
    make_trainer(job).fit(model, DataLoader(points(19), job.batch))
    return weights(model)


def case_half_precision(job):
    """The first scale overflows, so steps are skipped until it has come down."""
    scaler = torch.amp.GradScaler(job.device.type)
    overflow_once(scaler)
    results = []
    for precision, its_scaler in [("16-mixed", scaler), ("bf16-mixed", None)]:
        options = {"plugins": MixedPrecision(precision, job.device.type, its_scaler)}
        model = Regression(make_optimizer=lambda m: torch.optim.SGD(m.parameters(), 0.05)).float()
        trainer = make_trainer(
            job, max_epochs=1, gradient_clip_val=1, accumulate_grad_batches=2, **options
        )
        trainer.fit(model, DataLoader(points(37).float(), job.batch))
        results += [weights(model), sorted(model.types)]
    assert results[1::2] == [["torch.float16"], ["torch.bfloat16"]] and scaler.get_scale() == 2**8
    return results


def case_nothing_follows_a_non_finite_step(job):
    """The stock framework would go on, so it gives only the expected value."""
    if job.is_stock:
        return ["step=1.ckpt"]

    class Exports(lightning.Callback):
        def on_train_end(self, trainer, module):
            torch.save(module.net.state_dict(), job.folder / "exported.pt")

    each_step = ModelCheckpoint(job.folder, "{step}", every_n_train_steps=1)
    for callbacks in ([each_step], [Exports()], []):
        model = Regression(make_optimizer=lambda model: poison(job, model, 2))
        trainer = make_trainer(
            job, max_steps=2, callbacks=callbacks, enable_checkpointing=each_step in callbacks
        )
        with stops_at(job, 2):
            trainer.fit(model, DataLoader(points(36), job.batch))
    return [name for name in names_in(job.folder) if not name.startswith("result")]
