"""Device ranks on two hosts that differ only in name, which needs no network tools."""

import os
import socket
import sys

import pytest
from integration.jobs import JOB, assert_exact, reports_in
from support.hardware import need_the_device, sharing_a_gpu
from support.programs import ALLSTEP, run, started

RENAME = "import os, socket, sys; _, n, *c = sys.argv; socket.sethostname(n); os.execv(c[0], c)"


def on_host(name, *command):
    privileges = [] if os.geteuid() == 0 else ["--map-root-user"]
    return ["unshare", "--uts", *privileges, sys.executable, "-c", RENAME, name, *command]


def test_a_launcher_on_each_host_and_the_weights_of_one_process():
    need_the_device()
    if (probe := run(*on_host("probe", ALLSTEP, "--version"), expect=None)).returncode != 0:
        pytest.skip(f"no privileges to name a host: {probe.stderr.strip()}")
    with socket.create_server(("127.0.0.1", 0)) as free:
        master = "--master-addr", "127.0.0.1", "--master-port", free.getsockname()[1]

    def node(rank):
        launcher = ALLSTEP, "run", "-n", 1, "--nnodes", 2, "--node-rank", rank, *master
        return on_host(f"host{rank}", *launcher, *sharing_a_gpu(JOB, "train"))

    with started(*node(1)) as second:
        output = run(*node(0)).stdout + second.communicate(timeout=60)[0]
    assert second.returncode == 0
    reports = reports_in(output, 2)
    assert_exact(reports)
    places = [(each["backend"], each["host"], each["local_rank"]) for each in reports]
    assert places == [("nccl", "host0", 0), ("nccl", "host1", 0)]
