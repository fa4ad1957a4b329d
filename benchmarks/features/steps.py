"""A training step from Python, beside tuned DDP on Gloo."""

import copy
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, Literal

import allstep
import torch
import torch.distributed as dist
from harness import Bench, main
from models import Case, mlp, resnet, transformer
from results import faster, within
from torch import Tensor, nn

Step = Callable[[], object]


def trained(model: nn.Module) -> list[nn.Parameter]:
    return [it for it in model.parameters() if it.requires_grad]


def forward_and_backward(case: Case) -> Step:
    model = copy.deepcopy(case.model)

    def step() -> None:
        model.zero_grad()
        torch.autograd.backward(case.loss(model))

    return step


def tuned_ddp(model: nn.Module, process_group: object = None) -> nn.Module:
    return nn.parallel.DistributedDataParallel(
        model, process_group=process_group, gradient_as_bucket_view=True, static_graph=True
    )


def ddp_step(case: Case, ddp: nn.Module, clip: bool = False) -> Step:
    parameters = trained(ddp)
    optimizer = torch.optim.AdamW(parameters, fused=True)

    def step() -> None:
        optimizer.zero_grad()
        torch.autograd.backward(case.loss(ddp))
        if clip:
            nn.utils.clip_grad_norm_(parameters, 1)
        optimizer.step()

    return step


def allstep_step(bench: Bench, case: Case, stock: bool, clip: bool = False, **options: Any) -> Step:
    model = copy.deepcopy(case.model)
    replica = allstep.Replica(bench.group, model, **options)
    optimizer = torch.optim.AdamW(trained(model), fused=True) if stock else allstep.AdamW(replica)

    def step() -> None:
        optimizer.zero_grad()
        replica.backward(case.loss(model))
        if clip:
            replica.clip_grad_norm(1)
        optimizer.step()

    return step


def race_steps(
    bench: Bench, name: str, case: Case, by: float, calls: int, clip: bool, **options: Any
) -> None:
    contenders = {
        "Forward and backward": forward_and_backward(case),
        "DDP": ddp_step(case, tuned_ddp(copy.deepcopy(case.model)), clip),
        "allstep, torch's AdamW": allstep_step(bench, case, stock=True, clip=clip, **options),
        "allstep": allstep_step(bench, case, stock=False, clip=clip, **options),
    }
    targets = faster("DDP", by), faster("DDP", ours="allstep, torch's AdamW")
    bench.race(name, contenders, *targets, calls=calls, turns=15)


def dense(bench: Bench) -> None:
    race_steps(bench, "MLP 256", mlp(256), by=2.9, calls=30, clip=False)
    if not bench.quick:
        race_steps(bench, "MLP 2048", mlp(2048), by=1.5, calls=3, clip=False)
        race_steps(bench, "ResNet-18", resnet(), by=1.8, calls=2, clip=False)
        name = "ResNet-18, local BatchNorm"
        race_steps(bench, name, resnet(), by=1.8, calls=2, clip=False, batch_norm="local")
        race_steps(bench, "Transformer, clipped", transformer(), by=1.18, calls=1, clip=True)


def frozen(bench: Bench) -> None:
    for layers in bench.sizes(1):
        case = transformer(768, layers, rows=1)
        *body, _ = case.model.children()
        nn.ModuleList(body).requires_grad_(False)
        name = f"{sum(it.numel() for it in case.model.parameters()) / 1e6:.0f}M frozen, with a head"
        race_steps(bench, name, case, by=1, calls=10 // layers, clip=False)


def backend(bench: Bench) -> None:
    groups = {"Gloo": None, "allstep": dist.new_group(backend="allstep")}
    for width, calls in ((256, 30),) if bench.quick else ((256, 30), (2048, 3)):
        case = mlp(width)
        case.inputs.add_(bench.group.rank)
        models = {name: tuned_ddp(copy.deepcopy(case.model), it) for name, it in groups.items()}
        steps = {name: ddp_step(case, model) for name, model in models.items()}
        bench.race(f"MLP {width}", steps, faster("Gloo", 1.1), calls=calls, table="backend")
        if not all(map(torch.equal, *(it.parameters() for it in models.values()))):
            raise RuntimeError("the backends end with different weights")


def batch_norm(bench: Bench) -> None:
    for rows in bench.sizes(4):
        for shape in (rows, 512, 4, 4), (rows, 64, 56, 56):
            race_batch_norm(bench, shape)


def race_batch_norm(bench: Bench, shape: tuple[int, ...]) -> None:
    inputs, gradient = torch.randn(shape, requires_grad=True), torch.randn(shape)
    local = nn.BatchNorm2d(shape[1])
    synced = allstep.SyncBatchNorm.convert(bench.group, nn.Sequential(copy.deepcopy(local)))
    contenders = {
        "Each rank by itself": lambda: torch.autograd.grad(local(inputs), inputs, gradient),
        "allstep": lambda: torch.autograd.grad(synced(inputs), inputs, gradient),
    }
    name, target = " × ".join(map(str, shape)), within(1.5, of="Each rank by itself")
    bench.race(name, contenders, target, calls=5, table="batch-norm")


def micro_batches(bench: Bench) -> None:
    for rows in bench.sizes(4):
        race_micro_batches(bench, rows)


def race_micro_batches(bench: Bench, rows: int) -> None:
    """A rank's share of `rows` sequences goes through the model in four parts."""
    case = transformer(192, 2, rows * bench.group.size)
    size = rows // 4

    def loss_of(model: nn.Module, tokens: Tensor) -> Tensor:
        return nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten())

    def with_allstep(size: int | Literal["auto"] | None) -> Step:
        model = copy.deepcopy(case.model)
        replica = allstep.Replica(bench.group, model)
        optimizer = allstep.AdamW(replica)
        loader = allstep.DataLoader(
            bench.group, case.inputs.repeat(50, 1), len(case.inputs), micro_batch_size=size
        )
        batches = iter(loader)

        def step() -> None:
            optimizer.zero_grad()
            replica.forward_backward(lambda tokens: loss_of(model, tokens), next(batches))
            optimizer.step()

        return step

    # DDP cannot accumulate in its first step with a static graph.
    ddp = nn.parallel.DistributedDataParallel(
        copy.deepcopy(case.model), gradient_as_bucket_view=True
    )
    optimizer = torch.optim.AdamW(ddp.parameters(), fused=True)

    def with_ddp() -> None:
        optimizer.zero_grad()
        for number, tokens in enumerate(torch.split(case.inputs[:rows], size), start=1):
            with ddp.no_sync() if number < 4 else nullcontext():
                torch.autograd.backward(loss_of(ddp, tokens) / 4)
        optimizer.step()

    contenders = {
        "Whole shares": with_allstep(None),
        '"auto"': with_allstep("auto"),
        "DDP": with_ddp,
        "allstep": with_allstep(size),
    }
    targets = faster("DDP"), within(1.05, of="Whole shares", ours='"auto"')
    name = f"4 micro-batches of {size * 64} tokens"
    bench.race(name, contenders, *targets, calls=max(12 // rows, 1), table="micro-batches")


@contextmanager
def half_of_the_core() -> Iterator[None]:
    """The child inherits the rank's core, and ends with the rank even if that is killed."""
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: pass"
    with subprocess.Popen([sys.executable, "-c", spin]) as rival:
        try:
            yield
        finally:
            rival.kill()


def balance(bench: Bench) -> None:
    batch, steps = (64, 2) if bench.quick else (2048, 8)
    case = mlp(768, rows=batch * steps)

    def epoch_with(balance: bool) -> Step:
        group, model = bench.group.split(0), copy.deepcopy(case.model)
        assert group is not None
        replica = allstep.Replica(group, model)
        optimizer = allstep.SGD(replica, lr=0.01)
        sampler = allstep.DistributedSampler(group, case.inputs, batch, balance=balance)

        def epoch() -> None:
            for share in sampler:
                optimizer.zero_grad()
                replica.backward(Case(model, case.inputs[share], case.labels[share]).loss(model))
                optimizer.step()

        return epoch

    contenders = {"Even shares": epoch_with(False), "`balance`": epoch_with(True)}
    target = faster("Even shares", 1.25, ours="`balance`")
    with half_of_the_core() if bench.group.rank == 1 else nullcontext():
        name = f"{steps} steps of {batch:,} samples"
        bench.race(name, contenders, target, turns=3, warm_up=3, table="balance")


if __name__ == "__main__":
    main(dense, frozen, backend, batch_norm, micro_batches, balance)
