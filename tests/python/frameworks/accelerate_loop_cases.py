"""Loops and habits of Accelerate's users, beyond the plain training loop."""

import copy
import itertools
import pickle

import accelerate
import torch
from accelerate_cases import loss_of, make_accelerator
from torch import nn
from torch.utils.data import DataLoader, Dataset

from common import adamw, mlp, points, refused, weights


def prepared(job, count, model=None, **options):
    accelerator, model = make_accelerator(job, **options), model or mlp()
    loader = DataLoader(points(count), job.batch)
    return accelerator, *accelerator.prepare(model, adamw(model), loader)


def train(accelerator, optimizer, losses):
    for loss in losses:
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()


def case_batches_that_are_kept_or_combined(job):
    accelerator, model, optimizer, loader = prepared(job, 13)
    batches = itertools.islice(itertools.cycle(loader), 9)
    train(accelerator, optimizer, (loss_of(model, x) for x in batches))
    pairs = zip(accelerator.prepare(DataLoader(points(24), job.batch)), loader, strict=False)
    train(accelerator, optimizer, (model(u).abs().mean() + loss_of(model, x) for u, x in pairs))
    results = weights(model)
    if not job.is_stock:
        with refused("which a sum.* must leave out"):
            train(accelerator, optimizer, (model(x).sum() for x in list(loader)))
        accelerator, model, optimizer, loader = prepared(job, 13, mlp(nn.BatchNorm1d))
        with refused("which BatchNorm must leave out"):
            train(accelerator, optimizer, (loss_of(model, x) for x in list(loader)))
    return results


def case_a_contrastive_loss_sees_each_sample_once(job):
    results = []
    for count in (13, 14, 16):
        accelerator, model, optimizer, loader = prepared(job, count, mlp()[:1])
        gathered = (accelerator.gather(model(x)) for x in loader)
        train(accelerator, optimizer, ((y @ y.T).logsumexp(1).mean() for y in gathered))
        results.append(weights(model))

    def by_rank(own):
        partners = torch.arange(len(own), device=job.device) + job.rank * len(own)
        return nn.functional.cross_entropy(own @ accelerator.gather(own).T, partners)

    if not job.is_stock:
        accelerator, model, optimizer, loader = prepared(job, 11, mlp()[:1])
        with refused("a rank's number does not tell"):
            train(accelerator, optimizer, (by_rank(model(x)) for x in loader))
    return results


def case_loops_that_count_peek_and_gather_other_things(job):
    accelerator, model, optimizer, loader = prepared(job, 13)
    model.eval()
    batches = iter(loader)
    results = [accelerator.gather(torch.cat([next(batches) for _ in range(len(loader))]))]
    del batches
    if accelerator.is_main_process:
        next(iter(loader))
    results += [accelerate.utils.gather(x) for x in loader]
    with accelerator.split_between_processes(list("abcdef")) as letters:
        results.append(accelerate.utils.gather_object(letters))
    if not job.is_stock:
        loss_of(model, points(2).to(job.device)).backward()
        with refused(r"call accelerator.backward\(loss\)"):
            optimizer.step()
        optimizer.zero_grad()  # Without a proper step the process would exit with 1.
        train(accelerator, optimizer, [loss_of(model, points(2).to(job.device))])
    return results


def case_counters_and_objects(job):
    results = []
    for count in (12, 13, 14, 17):
        accelerator = make_accelerator(job)
        loader = accelerator.prepare(DataLoader(range(count), job.batch))
        total, names, within = torch.zeros(2, device=job.device), [], []
        for batch in loader:
            total += torch.stack([batch.sum(), batch.new_tensor(len(batch))])
            names += map(str, batch.tolist())
        results += [accelerator.reduce(total), accelerator.reduce(total[0] / total[1], "mean")]
        results += [accelerator.gather_for_metrics(names), accelerate.utils.gather_object(names)]
        kept = []
        for batch in loader:
            kept.append(batch)
            within += [
                accelerator.reduce(batch.sum()),
                accelerator.reduce(batch.double().mean(), "mean"),
            ]
            within += [accelerator.gather(batch), accelerate.utils.gather_object(batch.tolist())]
            within.append(accelerator.gather_for_metrics(batch[:1].repeat(job.batch)).shape[0])
        results += [within, accelerator.gather_for_metrics(torch.cat(kept))]
        if not job.is_stock and count == 13:
            for join in (accelerator.reduce, accelerator.gather):
                with refused("may count samples twice"):
                    join(torch.cat(kept).sum())
            accelerator.set_trigger() if job.rank == 1 else None
            assert accelerator.check_trigger()
    return results


def case_a_plateau_schedule_steps_once_on_all_ranks_figure(job):
    accelerator, model, optimizer, loader = prepared(job, 16)
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer.optimizer, patience=1)
    plateau, rates = accelerator.prepare(plateau), []
    for offset in (3, 2, 2.5, 2.5, 1):
        plateau.step(torch.cat(list(loader)).mean() + offset)
        rates.append((optimizer.param_groups[0]["lr"], plateau.scheduler.best))
    return rates


class ByEpoch(Dataset):
    epoch = -1

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __len__(self):
        return 6

    def __getitem__(self, index):
        return self.epoch


def case_a_data_set_hears_of_epochs(job):
    loader = make_accelerator(job).prepare(DataLoader(ByEpoch(), job.batch))
    epochs = [int([*loader][0][0]) for _ in range(2)]
    loader.set_epoch(7)
    return [*epochs, int([*loader][0][0])]


def case_a_prepared_model_is_like_ddps(job):
    accelerator, original = make_accelerator(job), mlp()
    model, optimizer = accelerator.prepare(original, adamw(original))
    for x in accelerator.prepare(DataLoader(points(13), job.batch)):
        if job.is_stock:
            accelerator.backward(loss_of(model, x))
            continue
        steps = accelerator._bridge.replica.steps
        with model.no_sync():
            accelerator.backward(loss_of(model, x))
        assert accelerator._bridge.replica.steps == steps
    optimizer.step()
    assert job.is_stock or model.module is original
    assert accelerator.unwrap_model(model) is original
    assert accelerator.unwrap_model(accelerator.prepare(model)) is original
    assert not model.eval().training and not original.training
    assert model[:1](points(2).to(job.device)).shape == (2, 5)
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model))
    assert [type(each) for each in copies] == [nn.Sequential] * 2
    return weights(model)


def case_loaders_that_are_not_prepared(job):
    """Ranks may have data of their own, but not all the same."""
    accelerator, model, optimizer, _ = prepared(job, 1)
    own = DataLoader(points(12)[job.rank :: job.ranks], job.batch)
    train(accelerator, optimizer, (loss_of(model, x.to(job.device)) for x in own))
    results = weights(model)
    if not job.is_stock:
        accelerator, model, optimizer, _ = prepared(job, 1)
        plain = DataLoader(points(12), job.batch, shuffle=True)
        with refused(r"backward\(\) comes in a loop over a DataLoader that is not prepared"):
            train(accelerator, optimizer, (loss_of(model, x.to(job.device)) for x in plain))
        with refused("not prepared"):
            [accelerator.gather_for_metrics(x) for x in plain]
    return results


def case_options_are_honoured_or_refused(job):
    if job.is_stock:
        return []
    start, loaders = accelerate.InitProcessGroupKwargs, accelerate.DataLoaderConfiguration
    for options, message in [
        ({"dataloader_config": loaders(dispatch_batches=True)}, "dispatch_batches"),
        ({"rng_types": ["torch"]}, "rng_types"),
        ({"kwargs_handlers": [start(init_method="env://")]}, "init_method"),
        ({"kwargs_handlers": [start(backend="mpi")]}, "backend='mpi'"),
    ]:
        with refused(message):
            make_accelerator(job, **options)
    accelerator, model, optimizer, loader = prepared(job, 12)
    with refused(r"(?s)Sqrt is not linear.*accelerator.backward\(loss, weight="):
        train(accelerator, optimizer, (loss_of(model, x).sqrt() for x in loader))
    accelerator, model, optimizer, loader = prepared(job, 12, check_weights=False)
    for x in loader:
        accelerator.backward(loss_of(model, x).sqrt(), weight=len(x))
    return []
