"""DDP's worker in step.py: CASE_FILE STEPS MODEL. It writes that file, for step.cpp."""

import os
import sys
import time

import torch
import torch.distributed as dist
from jobs import tune_like_allstep
from models import Case, mlp, transformer
from safetensors.torch import save_file

WARM_UP_STEPS = 4


def main(file: str, steps: int, name: str) -> None:
    tune_like_allstep()
    device = torch.device("cpu")
    if os.environ["ALLSTEP_DEVICE"] == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(0)
    if name == "Transformer":
        whole = transformer(rows=4 * ranks)
    else:
        whole = mlp(int(name.removeprefix("MLP ")), rows=64 * ranks)
    if rank == 0:
        # step.cpp takes the parameters by their place in the model.
        weights = {f"{place:03}": it.detach() for place, it in enumerate(whole.model.parameters())}
        save_file(weights | {"inputs": whole.inputs, "labels": whole.labels}, file)
    inputs, labels = (it.chunk(ranks)[rank].to(device) for it in (whole.inputs, whole.labels))
    case = Case(whole.model.to(device), inputs, labels)
    ddp = torch.nn.parallel.DistributedDataParallel(
        case.model, gradient_as_bucket_view=True, static_graph=True
    )
    optimizer = torch.optim.AdamW(ddp.parameters(), 1e-4, fused=True)

    def step() -> torch.Tensor:
        optimizer.zero_grad()
        loss = case.loss(ddp)
        torch.autograd.backward(loss)
        optimizer.step()
        return loss

    def finish() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        dist.barrier()
        return time.perf_counter()

    def report(key: str, *figures: float) -> None:
        if rank == 0:
            print(key, *figures, flush=True)

    report("losses", *(step().item() for _ in range(WARM_UP_STEPS)))
    while os.read(0, 1):
        begin = finish()
        for _ in range(steps):
            step()
        report("step", (finish() - begin) * 1e3 / steps)
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3])
