"""PyTorch's own scripts under `allstep run`, with torchrun as the reference."""

import json
import re
import sys
from pathlib import Path

from launcher.helpers import free_port
from support.namespaces import INTERFACE, cluster
from support.programs import ALLSTEP, run

SCRIPT = Path(__file__).with_name("ddp_script.py")
TORCHRUN = (sys.executable, "-m", "torch.distributed.run")
PYTHON = {"ALLSTEP_PYTHON": sys.executable}


def assert_trained(folder):
    for rank in (0, 1):
        assert json.loads((folder / f"report{rank}.json").read_text())["error"] < 1e-12


def test_ddp_trains_on_one_node(tmp_path):
    env = {**PYTHON, "GLOO_SOCKET_IFNAME": "lo"}
    run(ALLSTEP, "run", "--standalone", "--nproc_per_node=2", SCRIPT, env=env, cwd=tmp_path)
    assert_trained(tmp_path)


def test_ddp_trains_on_two_hosts(start, tmp_path):
    flags = ("--nnodes=2", "--master_addr=10.77.0.1", "--master_port=29500")
    env = {**PYTHON, "GLOO_SOCKET_IFNAME": INTERFACE}
    with cluster() as hosts:
        nodes = [
            start(*host.command(ALLSTEP, "run", *flags, f"--node_rank={rank}", SCRIPT), env=env)
            for rank, host in enumerate(hosts)
        ]
        for node in nodes:
            node.end(0)
    assert_trained(tmp_path)


def environments(folder):
    found = []
    for path in sorted(folder.glob("env*")):
        environment = dict(entry.split("=", 1) for entry in path.read_text().split("\0")[:-1])
        # The differences: a random folder, who hosts the store, and the seed of Python's hashes.
        environment.pop("PYTHONHASHSEED", None)
        file = environment["TORCHELASTIC_ERROR_FILE"]
        environment["TORCHELASTIC_ERROR_FILE"] = file[file.index("/attempt_") :]
        assert environment.pop("TORCHELASTIC_USE_AGENT_STORE") in ("True", "False")
        for name in ("STORE", "JOB_SECRET", "STATUS", "STACKS", "STAMP", "LAUNCH_ID"):
            environment.pop(f"ALLSTEP_{name}", None)
        found.append(environment)
        path.unlink()
    return found


def compare_launchers(tmp_path, launch):
    seen = []
    for launcher in (TORCHRUN, (ALLSTEP, "run")):
        flags = ("--nproc_per_node=2", "--max_restarts=3", "--role=trainer", "--log_dir", tmp_path)
        launch((*launcher, *flags), ("--no_python", "sh", "-c", "env -0 >env$RANK"))
        seen.append(environments(tmp_path))
    assert seen[1] == seen[0]
    return len(seen[0])


# torchrun gives every worker one thread, where allstep gives it a share of the cores.
THREADS = {"OMP_NUM_THREADS": "1"}


def test_the_environment_is_torchruns_on_one_node(tmp_path):
    port = f"--master_port={free_port()}"

    def launch(launcher, program):
        run(*launcher, port, *program, env=THREADS, cwd=tmp_path)

    assert compare_launchers(tmp_path, launch) == 2


def test_the_environment_is_torchruns_on_two_hosts(start, tmp_path):
    def launch(launcher, program):
        flags = ("--nnodes=2", "--master_addr=10.77.0.1", "--rdzv_id=job")
        nodes = [
            start(*host.command(*launcher, *flags, f"--node_rank={rank}", *program), env=THREADS)
            for rank, host in enumerate(hosts)
        ]
        for node in nodes:
            node.end(0)

    with cluster() as hosts:
        assert compare_launchers(tmp_path, launch) == 4


def test_every_flag_of_torchrun_is_known():
    def flags(*launcher):
        listed = re.findall(
            r"^  +(?:-\w(?: \w+)?, )?(--[a-z-]+)", run(*launcher, "-h").stdout, re.M
        )
        return set(listed)

    assert {"--rdzv-conf", "--tee"} <= (theirs := flags(*TORCHRUN))
    assert theirs - flags(ALLSTEP, "run") == set()
