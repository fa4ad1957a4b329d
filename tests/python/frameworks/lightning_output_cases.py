"""What leaves a rank in Lightning, and the ways in which scripts reach the strategy."""

import lightning
import torch
import torch.nn.functional as F
import torchmetrics
import torchmetrics.detection
from lightning.pytorch.callbacks import BasePredictionWriter, ModelCheckpoint
from lightning.pytorch.plugins import Precision
from lightning.pytorch.tuner import Tuner
from lightning_cases import Regression, figures, make_trainer
from torch.utils.data import DataLoader, Dataset

from common import mlp, on_all_ranks, points, refused, weights


def loader(job, count, **options):
    return DataLoader(points(count), job.batch, **options)


def flat(gathered, job):
    """Only a job of several ranks has a dimension for them."""
    return gathered if job.is_stock else gathered.flatten(0, 1)


class KeepsOutputs(Regression):
    def __init__(self, job, gathers_in_steps):
        super().__init__()
        self.job, self.gathers_in_steps = job, gathers_in_steps
        self.boxes = torchmetrics.detection.IntersectionOverUnion()
        self.outputs, self.gathered = [], []

    def validation_step(self, x):
        self.outputs.append(self.net(x))
        if self.gathers_in_steps:
            self.gathered.append(flat(self.all_gather(self.outputs[-1]), self.job))
        label = torch.zeros(1, dtype=torch.int64, device=x.device)
        boxes = torch.cat([-x[:, :2].abs(), x[:, 2:].abs()], 1).float()[:, None]
        found = [{"boxes": box, "labels": label} for box in boxes]
        self.boxes.update(found, [{"boxes": box + 0.1, "labels": label} for box in boxes])

    def on_validation_epoch_end(self):
        outputs = torch.cat(self.outputs)
        self.gathered.append(flat(self.all_gather(outputs), self.job))
        self.log_dict(self.boxes.compute())
        self.log("highest", outputs.max(), reduce_fx="max")
        self.log("of_all", self.gathered[-1].std(correction=0))
        if not self.gathers_in_steps:
            self.log("mean", outputs.mean())
            self.log("rows", float(len(outputs)), reduce_fx="sum", sync_dist=True)


def case_collectives_in_validation(job):
    results = []
    for count in (12, 13, 14, 17):
        for gathers_in_steps in (False, True):
            module = KeepsOutputs(job, gathers_in_steps)
            logged = make_trainer(job).validate(module, loader(job, count), verbose=False)
            results.append((logged, module.gathered))
    return results


class Contrastive(Regression):
    def __init__(self, job, by_rank):
        super().__init__()
        self.job, self.by_rank, self.net = job, by_rank, mlp()[:1]

    def training_step(self, x):
        own = self.net(x)
        rows = flat(self.all_gather(own, sync_grads=True), self.job)
        left, first = (own, self.global_rank * len(own)) if self.by_rank else (rows, 0)
        partners = torch.arange(len(left), device=x.device) + first
        return F.cross_entropy(left @ rows.tanh().T, partners)


def case_contrastive_losses(job):
    results = []
    for count, by_rank in [(12, True), (14, False), (13, False), (17, False)]:
        module = Contrastive(job, by_rank)
        make_trainer(job).fit(module, loader(job, count))
        results.append(weights(module))
    if not job.is_stock:
        with refused("a rank's number does not tell"):
            make_trainer(job).fit(Contrastive(job, by_rank=True), loader(job, 17))
    return results


class Writer(BasePredictionWriter):
    def write_on_epoch_end(self, trainer, module, predictions, batch_indices):
        indices = [index for batch in batch_indices[0] for index in batch]
        values = [float(value) for batch in predictions for value in batch[0]]
        self.written = [*zip(indices, values, strict=True)]


def case_predictions(job):
    class Predicts(Regression):
        def predict_step(self, x, batch_idx, dataloader_idx=0):
            return self.net(x), [f"{value:.3f}" for value in x[:, 0].tolist()], x[:, :2].tolist()

    writer = Writer("epoch")
    trainer = make_trainer(job, callbacks=[writer], enable_checkpointing=False)
    one = trainer.predict(Predicts(), loader(job, 13))
    several = make_trainer(job).predict(Predicts(), [loader(job, count) for count in (1, 17, 8)])
    return one, sorted(on_all_ranks(job, writer.written)), several


class Logging(Regression):
    def __init__(self):
        super().__init__()
        self.lr, self.error = 0.01, torchmetrics.MeanAbsoluteError()

    def training_step(self, x):
        loss = super().training_step(x)
        self.error(self.net(x).detach().float(), x[:, :1].float())
        self.log_dict({"loss": loss, "error": self.error}, on_epoch=True)
        self.log("positive", x[x > 0].mean())
        self.log("rows", float(len(x)), reduce_fx="sum")
        return loss

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), self.lr)
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "max", patience=0)
        return [optimizer], [{"scheduler": plateau, "monitor": "loss_epoch"}]


def case_the_rate_finder_and_a_plateau_schedule(job):
    module, trainer = Logging(), make_trainer(job, max_epochs=3, default_root_dir=job.folder)
    trainer.fit(module, loader(job, 16))
    finder = Tuner(make_trainer(job, default_root_dir=job.folder))
    found = finder.lr_find(
        Logging(), loader(job, 16), max_lr=0.1, num_training=5, update_attr=False
    )
    return weights(module), figures(trainer), found.results


class Sums(Regression):
    def __init__(self, job):
        super().__init__()
        self.job, self.plain = job, {"rows": torchmetrics.SumMetric().to(job.device)}

    def validation_step(self, x):
        y = self.net(x)
        error, spread = F.mse_loss(y, x[:, :1], reduction="sum"), y.square().sum()
        self.log("per_sample", (error + 0.5 * spread) / len(x))
        self.log("per_positive", error / int((x > 0).sum()))
        self.log("total", error / 100 + self.net[0].weight.square().sum())
        self.log("spread", y.max() - y.min())
        self.log("by_constant_size", x.mean(), batch_size=self.job.batch)

    def training_step(self, x):
        self.validation_step(x)
        return super().training_step(x)

    def on_train_batch_end(self, outputs, x, batch_idx):
        self.plain["rows"].update(len(x))


class Chained(lightning.Callback):
    def __init__(self, name, read):
        self.name, self.read = name, read

    @property
    def state_key(self):
        return self.name

    def on_train_epoch_end(self, trainer, module):
        earlier = trainer.callback_metrics.get(self.read, 0)
        module.log(self.name, float(earlier) + trainer.current_epoch + 1)


def case_figures_from_sums_and_hooks(job):
    callbacks = [Chained("first", ""), Chained("second", "first")]
    module, trainer = Sums(job), make_trainer(job, callbacks=callbacks, enable_checkpointing=False)
    trainer.fit(module, loader(job, 13), loader(job, 13))
    logged = figures(trainer), trainer.validate(module, loader(job, 16), verbose=False)
    return logged, float(module.plain["rows"].compute())


class Scheduled(Regression):
    def __init__(self, job):
        super().__init__()
        self.job = job

    def setup(self, stage):
        self.total = self.trainer.estimated_stepping_batches

    def train_dataloader(self):
        return loader(self.job, 19, shuffle=True)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=self.total)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def case_the_number_of_steps_is_known_in_setup(job):
    modules = Scheduled(job), Scheduled(job)
    saver = ModelCheckpoint(job.folder, "{step}", every_n_train_steps=2, save_top_k=-1)
    torch.manual_seed(1)
    make_trainer(job, callbacks=[saver]).fit(modules[0])
    if job.is_stock:
        return [weights(modules[0])] * 2
    make_trainer(job).fit(modules[1], ckpt_path=job.folder / "step=6.ckpt")
    return [weights(module) for module in modules]


class TellsOfItsWorker(Dataset):
    mark = 0.0

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.mark


def mark(number):
    torch.utils.data.get_worker_info().dataset.mark = 1.0


def case_a_late_worker_init_fn_reaches_the_workers(job):
    class Marks(lightning.LightningModule):
        def validation_step(self, x):
            self.log("mark", x.mean())

    batches = DataLoader(TellsOfItsWorker(), job.batch, num_workers=1)
    trainer = make_trainer(job)
    if job.is_stock:
        batches.worker_init_fn = mark
    else:
        adapt = trainer.strategy.process_dataloader

        def adapt_and_seed(given):
            adapted = adapt(given)
            adapted.worker_init_fn = mark  # As seed_everything(workers=True) has Lightning do.
            return adapted

        trainer.strategy.process_dataloader = adapt_and_seed
    return trainer.validate(Marks(), batches, verbose=False)


def case_what_cannot_be_exact_is_refused(job):
    class OwnBackward(Precision):
        def backward(self, *args, **kwargs):
            pass

    class KeepsFillers(Regression):
        def training_step(self, x):
            self.kept = [*getattr(self, "kept", ()), x]
            return super().training_step(x)

        def on_train_epoch_end(self):
            self.log("mean", torch.cat(self.kept).mean())

    if not job.is_stock:
        with refused("OwnBackward cannot override"):
            make_trainer(job, plugins=OwnBackward()).fit(Regression(), loader(job, 6))
        with refused("logs as 'mean' may count samples twice"):
            make_trainer(job).fit(KeepsFillers(), loader(job, 7))
    return []
