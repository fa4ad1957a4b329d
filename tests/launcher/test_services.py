"""What the launcher offers its workers: the status channel, the store and the GPU probe."""

import hmac
import socket
import struct

import pytest
from launcher.helpers import LONG_GRACE, TOOL, free_port, launch, shell
from support.hardware import mpirun
from support.programs import BUILD

# Rank 0 ends with 0. Once it has been reaped, rank 1 does what follows.
AFTER_RANK_0_LEFT = """
[ $RANK = 0 ] && { echo $$ >pid; exit; }
until [ -s pid ] && [ ! -e /proc/$(cat pid) ]; do sleep 0.01; done
"""


@pytest.mark.parametrize(
    ("script", "culprit"),
    [
        (f"sh -c '{TOOL} blame 0 died; true'", 0),
        (f"MASTER_PORT=1 {TOOL} blame 0 died", 0),
        (f"{TOOL} blame 0 died; {TOOL} recovered", 1),
        (f"{TOOL} blame 7 died", 1),
        (f"{TOOL} news", 1),
        (f"TORCHELASTIC_RUN_ID=inner {TOOL} blame 0 died", 1),
        ("echo 'timeout: (caused by rank 0)' >&2", 1),
    ],
    ids=["child", "own port", "survived", "no such rank", "unknown", "nested job", "mere text"],
)
def test_only_a_standing_report_shifts_the_blame(tmp_path, script, culprit):
    result = launch(f"{AFTER_RANK_0_LEFT} {script}; exit 3", "-n", 2, expect=3, cwd=tmp_path)
    assert result.stderr.partition("allstep: ")[2].startswith(f"rank {culprit} ")


def test_a_report_reaches_the_coordinator_from_another_node(start, tmp_path):
    script = f"""
    if [ $RANK = 0 ]; then trap '' TERM; touch zero; exec sleep 600; fi
    until [ -e zero ]; do sleep 0.01; done; {TOOL} blame 0 timed-out; exit 3"""
    flags = ("--nnodes", 2, "--master-port", free_port(), "--local-addr", "127.0.0.1", *LONG_GRACE)
    for node in [start(*shell(script, *flags, "--node-rank", rank)) for rank in (0, 1)]:
        assert "did not answer the other ranks" in node.end(3)


class Store:
    """A client of c10d's protocol."""

    def __init__(self, address, secret):
        if address.startswith("@"):
            self.socket = socket.socket(socket.AF_UNIX)
            self.socket.settimeout(60)
            self.socket.connect("\0" + address[1:])
        else:
            host, _, port = address.rpartition(":")
            self.socket = socket.create_connection((host, int(port)), 60)
        self.socket.sendall(struct.pack("=BIBQQ", 0, 0x3C85F7CE, 5, 1, 0))
        locked, _, challenge = struct.unpack("=BQ16s", self.socket.makefile("rb").read(25))
        signature = hmac.digest(secret.encode(), b"store" + challenge, "sha256")
        self.socket.sendall(struct.pack("=BQ", 128, len(signature)) + signature)
        assert (locked, self.socket.recv(1)) == (128, b"\0")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def set(self, key):
        self.socket.sendall(struct.pack("=BQ", 1, len(key)) + key + struct.pack("=Q", 0))

    def has(self, key):
        self.socket.sendall(struct.pack("=BQQ", 5, 1, len(key)) + key)
        return {b"\0": True, b"\1": False}[self.socket.recv(1)]


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_store_outlives_rank_0_and_is_fresh_after_a_restart(start, tmp_path, nodes):
    script = f"""
    [ $RANK = 0 ] && exit
    echo store $({TOOL} store) $ALLSTEP_JOB_SECRET
    until [ -e end$TORCHELASTIC_RESTART_COUNT ]; do sleep 0.01; done
    [ $TORCHELASTIC_RESTART_COUNT = 1 ]"""
    flags = ("--nnodes", nodes, "-n", 2 // nodes, "--master-port", free_port())
    flags += ("--max-restarts", 1, "--local-addr", "127.0.0.1")
    jobs = [start(*shell(script, *flags, "--node-rank", rank)) for rank in range(nodes)]
    for generation in range(2):
        address, secret = jobs[-1].lines("store", generation + 1)[-1].split()
        assert address.startswith("@allstep-store-" if nodes == 1 else "127.0.0.1:")
        with Store(address, secret) as one, Store(address, secret) as other:
            assert not one.has(b"key")
            one.set(b"key")
            assert one.has(b"key") and other.has(b"key")
        (tmp_path / f"end{generation}").touch()
    for job in jobs:
        job.end(0)


def test_the_ranks_of_an_inner_job_are_not_sent_to_the_outer_store():
    through_mpirun = " ".join(map(str, mpirun(1)))
    through_allstep = " ".join(map(str, shell("")[:2]))
    prefixes = ["", through_allstep, through_mpirun, "MASTER_PORT=1"]
    prefixes += [f"ALLSTEP_BACKEND=mpi {through_allstep}"]
    script = "; ".join(f"{prefix} {TOOL} store" for prefix in prefixes)
    outer, inner, *others = launch(script).stdout.split()
    assert outer.startswith("@") and inner.startswith("@") and inner != outer
    assert others == ["none"] * 3


@pytest.mark.parametrize(
    ("error", "message"),
    [(100, "no GPU found"), (34, "no GPU found"), (803, "cuInit failed with error 803")],
)
def test_a_driver_that_fails_is_not_taken_for_a_machine_without_gpus(error, message):
    env = {"LD_LIBRARY_PATH": str(BUILD / "tests" / "fake_driver"), "FAKE_CUDA_ERROR": str(error)}
    assert message in launch("true", "-n", "gpu", env=env, expect=2).stderr
    launch("true", "-n", "auto", env=env, expect=2 if error == 803 else 0)
