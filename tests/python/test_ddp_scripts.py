"""DDP scripts that only name the backend, in processes of their own."""

import json
import sys

from support.programs import BUILD, run

SCRIPT = """
import json, os, signal, sys
from datetime import timedelta
import allstep, torch, torch.distributed as dist
from torch import nn

def make(group=None):
    torch.manual_seed(dist.get_rank())
    layers = nn.Embedding(9, 6, sparse=True), nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Linear(5, 1)
    return nn.parallel.DistributedDataParallel(nn.Sequential(*layers), process_group=group)

def train():
    model = make()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with model.join():
        for _ in range(3 + dist.get_rank()):
            optimizer.zero_grad()
            with model.no_sync():
                model(torch.randint(9, (4,))).square().mean().backward()
            model(torch.randint(9, (4,))).square().mean().backward()
            optimizer.step()
    return [parameter.tolist() for parameter in model.parameters()]

def failure(action):
    try:
        action()
    except allstep.Error as error:
        return [getattr(error, "rank", None), getattr(error, "cause", None), str(error)]

def timeouts():
    def taken(**options):
        group = allstep.Group.from_process_group(**options)
        return allstep._core.TorchBackend(group).options._timeout.total_seconds()

    dist.group.WORLD.set_timeout(timedelta(hours=2))
    os.environ.pop("ALLSTEP_TIMEOUT", None)
    inherited = taken()
    os.environ["ALLSTEP_TIMEOUT"] = "70"
    return [inherited, taken(), taken(timeout=80)]

def worker(rank, folder):
    seen = {}
    for backend in ("gloo", "allstep"):
        dist.init_process_group(backend, f"file://{folder}/{backend}", rank=rank, world_size=2)
        seen[backend] = train()
        seen[backend + " group"] = allstep.gather_each(allstep.Group.from_process_group(), rank)
        seen[backend + " timeouts"] = timeouts()
        other = dist.new_group(backend="gloo" if backend == "allstep" else "allstep")
        total = torch.ones(1)
        dist.all_reduce(total, group=other)
        seen[backend + " beside the other"] = total.item()
        seen[backend + " part"] = failure(lambda: dist.new_group([0], backend="allstep"))
        dist.destroy_process_group()

    # The launcher's variables number the processes the other way round.
    os.environ.update(RANK=str(1 - rank), WORLD_SIZE="2", MASTER_ADDR="@" + folder, MASTER_PORT="1")
    dist.init_process_group("allstep", f"file://{folder}/last", rank=rank, world_size=2)
    seen["order"] = [None, None]
    dist.all_gather_object(seen["order"], rank)
    hasty = dist.new_group(timeout=timedelta(seconds=2))
    if rank == 0:
        seen["late"] = failure(lambda: dist.barrier(hasty))
    model = make()
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    seen["dead"] = failure(lambda: model(torch.arange(4)).sum().backward())
    print(json.dumps(seen), flush=True)

# Forked workers import torch only once.
if (child := os.fork()) == 0:
    worker(1, sys.argv[1])
worker(0, sys.argv[1])
os.waitpid(child, 0)
"""


def test_only_the_name_changes_and_faults_name_the_rank(tmp_path):
    env = {"PYTHONPATH": str(BUILD / "python"), "ALLSTEP_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    seen = json.loads(run(sys.executable, "-c", SCRIPT, tmp_path, env=env).stdout)
    assert seen["allstep"] == seen["gloo"]
    assert seen["allstep group"] == seen["gloo group"] == seen["order"] == [0, 1]
    assert seen["gloo timeouts"] == [7200, 70, 80] and seen["allstep timeouts"] == [7200, 7200, 80]
    assert seen["allstep beside the other"] == seen["gloo beside the other"] == 2
    assert seen["allstep part"] is None and "init_process_group" in seen["gloo part"][2]
    assert seen["late"][:2] == [0, "timed out"]
    assert seen["dead"][:2] == [0, "died"] and "<string>:" in seen["dead"][2]


def test_an_installed_programs_errors_name_its_own_line(tmp_path):
    packages = tmp_path / "site-packages"
    (packages / "app").mkdir(parents=True)
    (packages / "library.py").write_text(
        "import allstep, torch\n"
        "def fail(): allstep.Group.from_environment().broadcast(torch.ones(1), root=5)\n"
    )
    (packages / "app/steps.py").write_text("import library\nlibrary.fail()\n")
    (packages / "app/__main__.py").write_text(
        "try: import app.steps\nexcept RuntimeError as error: print(error)\n"
    )
    env = {"PYTHONPATH": f"{BUILD / 'python'}:{packages}", "ALLSTEP_DEVICE": "cpu"}
    assert "app/steps.py:2" in run(sys.executable, "-m", "app", env=env).stdout
