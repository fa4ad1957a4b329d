"""The worker of backend.py, an ordinary DDP script: BACKEND MODEL ddp|ddp-tuned STEPS."""

import hashlib
import os
import sys
import time

import torch
import torch.distributed as dist
from step_models import BATCH, make_model
from torch.nn.functional import cross_entropy


def main(backend: str, name: str, tuned: bool, steps: int) -> None:
    if backend == "allstep":
        import allstep  # noqa: F401  An installed package is found without this.

    dist.init_process_group(backend)
    torch.manual_seed(dist.get_rank())
    model = make_model(name)
    inputs, targets = torch.rand(model.input_shape), torch.randint(10, (BATCH,))
    ddp = torch.nn.parallel.DistributedDataParallel(
        model, gradient_as_bucket_view=tuned, static_graph=tuned
    )
    optimizer = torch.optim.AdamW(ddp.parameters(), 1e-4, fused=tuned or None)
    while os.read(0, 1):
        dist.barrier()
        begin = time.perf_counter()
        for _ in range(steps):
            optimizer.zero_grad()
            torch.autograd.backward(cross_entropy(ddp(inputs), targets))
            optimizer.step()
        dist.barrier()
        if dist.get_rank() == 0:
            print("step", (time.perf_counter() - begin) * 1e3 / steps, flush=True)
    if dist.get_rank() == 0:
        weights = b"".join(it.detach().numpy().tobytes() for it in model.parameters())
        print("weights", hashlib.sha256(weights).hexdigest())
    dist.destroy_process_group()


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], sys.argv[3] == "ddp-tuned", int(sys.argv[4]))
