import io
import itertools

import accelerate
import pytest
import torch
from accelerate.state import AcceleratorState, GradientState
from accelerate.utils import ProjectConfiguration
from torch import nn
from torch.utils.data import DataLoader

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


def make_accelerator(job, **options):
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    if job.is_stock:
        return accelerate.Accelerator(**options)
    from allstep.accelerate import Accelerator

    return Accelerator(**options)


def step(job, accelerator, model, optimizer, batch):
    with accelerator.accumulate(model):
        is_told = not job.is_stock and accelerator.gradient_accumulation_steps > 1
        weight = {"weight": tokens(batch)} if is_told else {}
        accelerator.backward(model(**batch).loss, **weight)
        if accelerator.sync_gradients:
            accelerator.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


def prepare_gpt2(job, accelerator, dropout=0.0):
    model = gpt2(dropout)
    loader = DataLoader(texts(37), job.batch, shuffle=True, collate_fn=pad)
    return accelerator.prepare(model, adamw(model), loader)


@torch.no_grad()
def evaluate(job, accelerator, model, count):
    sums, lengths, names = [], [], []
    for batch in accelerator.prepare(DataLoader(texts(count, seed=1), job.batch, collate_fn=pad)):
        logits = model(**batch).logits[:, :-1].transpose(1, 2)
        losses = nn.functional.cross_entropy(logits, batch["labels"][:, 1:], reduction="none")
        gathered = accelerator.gather_for_metrics((losses.sum(1), batch["attention_mask"].sum(1)))
        sums.append(gathered[0])
        lengths.append(gathered[1])
        names += accelerator.gather_for_metrics([str(int(row[0])) for row in batch["input_ids"]])
    return float(torch.cat(sums).sum() / (torch.cat(lengths) - 1).sum()), torch.cat(lengths), names


def case_gpt2(job):
    results = []
    for count in (1, 3):
        accelerator = make_accelerator(job, gradient_accumulation_steps=count)
        model, optimizer, loader = prepare_gpt2(job, accelerator)
        for size in (13, 23):
            for batch in loader:
                step(job, accelerator, model, optimizer, batch)
            results.append(evaluate(job, accelerator, model, size))
        results += [weights(model), len(loader), loader.total_batch_size]
    return results


def train_with_checkpoints(job, resume=None, done=0, dropout=0.0, stateful=False):
    config = accelerate.DataLoaderConfiguration(use_stateful_dataloader=stateful)
    accelerator = make_accelerator(job, dataloader_config=config)
    model, optimizer, loader = prepare_gpt2(job, accelerator, dropout)
    if resume:
        accelerator.load_state(resume / str(done))
    for _ in range(done // 7, 2):
        for batch in loader if stateful else accelerator.skip_first_batches(loader, done % 7):
            step(job, accelerator, model, optimizer, batch)
            done += 1
            if not resume and done in (3, 7, 9):
                accelerator.save_state(job.folder / str(dropout) / str(done))
    accelerator.wait_for_everyone()
    return weights(model)


def case_resume(job):
    whole = train_with_checkpoints(job)
    if job.is_stock:
        return [whole] * 6
    with_dropout = train_with_checkpoints(job, dropout=0.3)
    resumed = train_with_checkpoints(job, job.folder / "0.3", 9, dropout=0.3)
    torch.testing.assert_close(resumed, with_dropout, rtol=0, atol=1e-12)
    return [
        whole,
        *(train_with_checkpoints(job, job.folder / "0.0", done) for done in (3, 7, 9)),
        train_with_checkpoints(job, job.folder / "0.0", 9, stateful=True),
        train_with_checkpoints(job, job.stock_folder / "0.0", 7),
    ]


def loss_of(model, x):
    return (model(x) - 1).square().mean()


def case_loops_that_read_ahead_skip_and_clip_early(job):
    """With the default weight, two models under one loss, and no_sync()."""
    accelerator = make_accelerator(job)
    model = nn.Sequential(mlp(), nn.Linear(1, 2).double())
    optimizer, loader = accelerator.prepare(adamw(model), DataLoader(points(37), job.batch))
    accelerator.prepare(*model)
    batches = iter(loader)
    while window := list(itertools.islice(batches, 4)):
        for x in window:
            with accelerator.no_sync(model):
                accelerator.backward(loss_of(model, x))
        optimizer.step()
        optimizer.zero_grad()
    validation = accelerator.prepare(DataLoader(points(7), job.batch))
    for number, x in enumerate(loader):
        if number in (0, 4, 5):
            continue
        assert len(list(validation)) == 2  # It ends in a filler, which is not what is trained on.
        with accelerator.no_sync(model):
            accelerator.backward(loss_of(model, x))
        accelerator.clip_grad_norm_(model.parameters(), 0.3)
    optimizer.step()
    return weights(model)


def case_two_networks_that_are_frozen_and_clipped_in_turn(job):
    accelerator = make_accelerator(job)
    model = nn.Sequential(mlp(), nn.Linear(1, 2).double())
    optimizers = [accelerator.prepare(torch.optim.SGD(it.parameters(), 0.1)) for it in model]
    accelerator.prepare(*model)
    for x in accelerator.prepare(DataLoader(points(13), job.batch)):
        for trained, optimizer in zip(model, optimizers, strict=True):
            model.requires_grad_(False)
            trained.requires_grad_(True)
            optimizer.zero_grad()
            accelerator.backward(loss_of(model, x))
            accelerator.clip_grad_norm_(trained.parameters(), 0.05)
            optimizer.step()
    return weights(model)


def case_other_loaders(job):
    """A stream, a batch sampler of the user's, global batches, and synchronised norms."""
    per_rank = [list(range(first, min(first + job.batch, 38))) for first in range(0, 38, job.batch)]
    split = {"dataloader_config": accelerate.DataLoaderConfiguration(split_batches=True)}
    results = []
    for loader, options, norm in [
        (
            DataLoader(Stream(points(19)), job.batch),
            {"gradient_accumulation_steps": 3},
            nn.Identity,
        ),
        (DataLoader(points(38), batch_sampler=per_rank), {}, nn.Identity),
        (DataLoader(points(38), 5, shuffle=True), split, nn.Identity),
        (DataLoader(points(38), job.batch), {}, ViewingNorm),
        (
            DataLoader(points(38), job.batch),
            {},
            nn.BatchNorm1d if job.is_stock else nn.SyncBatchNorm,
        ),
    ]:
        accelerator, model = make_accelerator(job, **options), mlp(norm)
        model, optimizer, loader = accelerator.prepare(model, adamw(model), loader)
        for x in loader:
            with accelerator.accumulate(model):
                accelerator.backward(loss_of(model, x))
                optimizer.step()
                optimizer.zero_grad()
        results.append(weights(model))
        if not job.is_stock:
            with pytest.raises(RuntimeError, match=r"call accelerator.skip_first_batches\(\)"):
                accelerate.skip_first_batches(loader, 1)
    return results


def case_batch_norm_resumes_as_it_was_saved(job):
    """Whether a rank whose rows are all equal sees any spread."""
    if job.is_stock:
        return [False, True, False, True, True]

    def start(**options):
        accelerator = make_accelerator(job, **options)
        return accelerator, accelerator.prepare(nn.BatchNorm1d(1))

    def is_synced(norm):
        return bool(norm(torch.full((2, 1), float(job.rank == 0)).to(job.device)).abs().sum() > 0.1)

    accelerator, norm = start(batch_norm="local")
    accelerator.save_state(job.folder)
    accelerator.wait_for_everyone()
    results = [is_synced(norm)]
    for options in ({}, {"batch_norm": "sync"}):
        accelerator, norm = start(**options)
        results.append(is_synced(norm))
        accelerator.load_state(job.folder)
        results.append(is_synced(norm))
    return results


def train_in_half(job, precision):
    accelerator, model = make_accelerator(job, mixed_precision=precision), mlp().float()
    if accelerator.scaler:
        overflow_once(accelerator.scaler)
    types, skipped = set(), []
    model[0].register_forward_hook(lambda _, __, output: types.add(str(output.dtype)))
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    loader = DataLoader(points(37).float(), job.batch)
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    for x in loader:
        accelerator.backward(loss_of(model, x))
        accelerator.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        skipped.append(optimizer.step_was_skipped)
        optimizer.zero_grad()
    assert types == {"torch.float16" if precision == "fp16" else "torch.bfloat16"}
    assert skipped == [precision == "fp16"] + [False] * 6
    return weights(model)


def case_half_precision(job):
    return [train_in_half(job, precision) for precision in job.half_precisions]


def case_nothing_follows_a_non_finite_step(job):
    """The stock framework would go on, so it gives only the expected value."""
    if job.is_stock:
        return [["checkpoint_0"], []]
    out = job.folder / "out"
    (job.folder / "checkpoints/checkpoint_0").mkdir(parents=True, exist_ok=True)

    def train(end):
        project = ProjectConfiguration(job.folder, automatic_checkpoint_naming=True, total_limit=1)
        project.iteration = 1
        accelerator, model = make_accelerator(job, project_config=project), gpt2()
        optimizer = poison(job, model, 2)
        loader = DataLoader(texts(12), job.batch, collate_fn=pad)
        model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
        stepped = False
        with stops_at(job, 2):
            for batch in loader:
                step(job, accelerator, model, optimizer, batch)
            stepped = True
            end(accelerator, model)
        assert stepped == (job.device.type != "cpu")

    def on_rank_zero(save):
        def end(accelerator, model):
            save(model) if accelerator.is_main_process else accelerator.end_training()

        return end

    for end in [
        lambda accelerator, model: accelerator.save_state(),
        lambda accelerator, model: accelerator.save_model(model, out),
        lambda accelerator, model: accelerator.save(model.lm_head.weight, out / "head.pt"),
        lambda accelerator, model: accelerator.free_memory(),
        lambda accelerator, model: accelerator.prepare(mlp()),
        on_rank_zero(lambda model: model.transformer.save_pretrained(out)),
        on_rank_zero(lambda model: torch.save(model.lm_head, io.BytesIO())),
    ]:
        train(end)
    return [names_in(job.folder / "checkpoints"), [n for n in names_in(out) if "json" not in n]]


def case_a_pickled_model_needs_no_allstep(job):
    file = io.BytesIO()
    torch.save(make_accelerator(job).prepare(mlp()), file)
    assert b"allstep" not in file.getvalue()
    return weights(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
