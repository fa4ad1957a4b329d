"""Jobs on two hosts, which are network namespaces with names of their own."""

import contextlib
import json
import os
import re
import shlex
import signal
import sys
import threading
from pathlib import Path

import pytest
from integration.jobs import JOB, assert_exact, reports_in
from support.hardware import need_mpi
from support.namespaces import cluster, mpirun_across
from support.programs import BIN, BUILD, TEST_BIN, run, started

UNCOMPRESSED = ("-x", "ALLSTEP_COMPRESSION=off")


@pytest.fixture
def hosts():
    need_mpi()
    with cluster(2) as pair:
        yield pair


def test_training_crosses_the_link_and_reaches_the_weights_of_one_process(hosts):
    before = [host.bytes_sent() for host in hosts]
    reports = reports_in(run(*mpirun_across(hosts, (2, 1), *UNCOMPRESSED, JOB, "train")).stdout, 3)
    assert_exact(reports)
    places = [(each["backend"], each["host"], each["local_rank"]) for each in reports]
    assert places == [("mpi", "host0", 0), ("mpi", "host0", 1), ("mpi", "host1", 0)]
    # Each host must send something for every element: its addend, or the sum.
    for host, sent in zip(hosts, before, strict=True):
        assert host.bytes_sent() - sent > reports[0]["gradient_bytes"]


def test_one_copy_for_each_host_crosses_the_link(hosts):
    def bytes_sent(slots):
        before = [host.bytes_sent() for host in hosts]
        result = run(*mpirun_across(hosts, slots, *UNCOMPRESSED, JOB, "train"))
        assert_exact(reports_in(result.stdout, sum(slots)))
        return sum(host.bytes_sent() - sent for host, sent in zip(hosts, before, strict=True))

    one_each = bytes_sent((1, 1))
    assert bytes_sent((2, 2)) < 1.1 * one_each
    assert bytes_sent((1, 3)) < 1.1 * one_each


def test_a_slow_link_carries_fewer_bytes_for_the_same_bits(hosts):
    for host in hosts:
        host.limit_sending("100mbit")
    job = (sys.executable, Path(__file__).with_name("slow_link_job.py"))
    result = run(*mpirun_across(hosts, (1, 1), "-x", f"PYTHONPATH={BUILD / 'python'}", *job))
    runs = json.loads(result.stdout)
    for kind, share in {"autocast": 0.38, "float32": 0.87, "sharded": 0.63}.items():
        default, off = runs[kind]["default"], runs[kind]["off"]
        assert len({*default["weights"], *off["weights"]}) == 1, kind
        assert default["bytes"] < share * off["bytes"], kind
        assert "sent as 100% of that" in off["summary"] and "Mbit/s" not in off["summary"]
        told = re.search(r"sent as ([\d.]+)% of that; slowest link: (\d+) Mbit", default["summary"])
        assert float(told[1]) == pytest.approx(100 * default["bytes"] / off["bytes"], abs=3)
        # A busy machine makes the link look slower, and the shaper's burst up to a third faster.
        assert 0 < int(told[2]) < 134
        assert kind != "autocast" or "bfloat16" not in default["summary"]


def test_device_ranks_without_mpi_never_wait_for_their_device(hosts):
    plugin = BUILD / "tests" / "lib" / "liballstep_standin.so"

    def start(rank):
        place = {"RANK": str(rank), "WORLD_SIZE": "2", "ALLSTEP_DEVICE_PLUGIN": str(plugin)}
        master = {"MASTER_ADDR": hosts[0].name, "MASTER_PORT": "29500", "NCCL_HOSTID": str(rank)}
        tests = (TEST_BIN / "runtime_test", "--gtest_filter=CountedStep.*:Step.Terms*")
        return started(*hosts[rank].command(*tests), env=place | master)

    with start(1) as second, start(0) as first:
        printed = ["".join(worker.communicate(timeout=120)) for worker in (first, second)]
    assert (first.returncode, second.returncode) == (0, 0), printed
    assert "PASSED" in printed[0] and "SKIPPED" not in printed[0]


def test_sub_groups_within_a_host_share_memory_and_those_across_hosts_use_mpi(hosts):
    reports = reports_in(run(*mpirun_across(hosts, (2, 1), JOB, "split")).stdout, 3)
    keys = ("backend", "local_rank", "local_size", "sum")
    assert [[each["by_pairs"][key] for key in keys] for each in reports] == [
        ["shm", 0, 2, 1],
        ["shm", 1, 2, 1],
        ["shm", 0, 1, 2],
    ]
    assert [[each["by_parity"][key] for key in keys] for each in reports] == [
        ["mpi", 0, 1, 2],
        ["shm", 0, 1, 1],
        ["mpi", 0, 1, 2],
    ]


def test_a_cut_link_is_a_timeout_that_names_the_other_side(hosts):
    bench = [BIN / "allstep-bench", "--json", "--bytes", ",".join(["4096"] * 10_000)]
    with started(*mpirun_across(hosts, (1, 1), "-x", "ALLSTEP_TIMEOUT=5", *bench)) as job:
        deadline = threading.Timer(120, os.killpg, (job.pid, signal.SIGKILL))
        deadline.start()
        try:
            assert job.stdout.readline().startswith("{")
            with hosts[1].partitioned():
                warning, error = job.stderr.readline(), job.stderr.readline()
        finally:
            deadline.cancel()
    assert "warning: rank 0 has waited" in warning and "for rank 1 in #" in warning
    assert "timeout" in error and "(caused by rank 1)" in error


def test_without_mpirun_the_error_gives_the_command_to_use(hosts):
    def start(rank):
        place = {"RANK": str(rank), "WORLD_SIZE": "2", "ALLSTEP_DEVICE": "cpu"}
        master = {"MASTER_ADDR": hosts[0].name, "MASTER_PORT": "29500"}
        return started(*hosts[rank].command(JOB, "train"), env=place | master)

    with contextlib.ExitStack() as stack:
        workers = [stack.enter_context(start(rank)) for rank in (1, 0)]
        errors = [worker.communicate(timeout=60)[1] for worker in workers]
    command = f"mpirun -n 2 --host host0:1,host1:1 --bind-to none {shlex.quote(str(JOB))} train"
    assert all("several hosts need MPI" in text and command in text for text in errors)
    assert [worker.returncode for worker in workers] == [1, 1]


def test_the_torch_backend_crosses_hosts_without_mpi(hosts):
    script = """if True:
        import allstep, torch, torch.distributed as dist
        dist.init_process_group("allstep")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(100_000, 1))
        model(torch.full((100_000,), 2.0 + 2 * dist.get_rank())).backward()
        print(model.module.weight.grad.unique().tolist())
        dist.barrier(dist.new_group())
        dist.destroy_process_group()
    """
    env = {"PYTHONPATH": str(BUILD / "python"), "ALLSTEP_DEVICE": "cpu", "WORLD_SIZE": "2"}
    env |= {"MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500"}
    first, second = (host.command(sys.executable, "-c", script) for host in hosts)
    with started(*second, env=env | {"RANK": "1"}) as other:
        assert run(*first, env=env | {"RANK": "0"}).stdout == "[3.0]\n"
        assert other.communicate(timeout=60)[0] == "[3.0]\n"
