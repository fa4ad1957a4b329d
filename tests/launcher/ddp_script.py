"""An ordinary DistributedDataParallel script that knows nothing of allstep.

It prints its environment, and how far its weights are from those of a single process.
"""

import copy
import gc
import json
import os
import weakref

environment = dict(os.environ)

import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402

# DDP would import this later, and its default arguments would then keep the process group for ever.
# Gloo's threads would outlive the interpreter, and abort the process if they asked for its lock.
import torch.distributed.nn  # noqa: E402


def train(model, inputs, targets):
    for _ in range(20):
        model.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), targets).backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
    return torch.nn.utils.parameters_to_vector(model.parameters())


dist.init_process_group("gloo")
torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
inputs, targets = torch.randn(16, 4), torch.randn(16, 1)
model = torch.nn.Linear(4, 1)
alone = train(copy.deepcopy(model), inputs, targets)
share = slice(dist.get_rank(), None, dist.get_world_size())
together = train(torch.nn.parallel.DistributedDataParallel(model), inputs[share], targets[share])
report = {"error": (alone - together).abs().max().item(), "environment": environment}
with open(f"report{dist.get_rank()}.json", "w") as file:
    json.dump(report, file)
group = weakref.ref(dist.group.WORLD)
dist.destroy_process_group()
gc.collect()
assert group() is None, "Gloo's threads are still running"
