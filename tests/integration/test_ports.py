"""Where a job on two hosts listens, and what a stranger can do there."""

import json
import sys

from launcher.helpers import background
from support.namespaces import cluster
from support.programs import ALLSTEP, BUILD

WORKER = """
import os, time
import allstep, torch, torch.distributed as dist

group = allstep.Group.from_environment()
group.init_process_group()
print("ready", os.getpid())
while not group.any(os.path.exists("end")):
    time.sleep(0.01)
total = torch.full((100_000,), 1.0 + group.rank)
dist.all_reduce(total)
dist.all_reduce(total, group=dist.new_group(backend="gloo"))
dist.all_to_all_single(pieces := torch.zeros(2), torch.tensor([0.0, 2.0]) + group.rank)
dist.barrier(dist.new_group())
print("result", group.backend, total.unique().tolist(), pieces.tolist())
"""

# Prints each address that this host listens at, and for each visit, whether the port hung up.
STRANGER = r"""
import json, random, socket, struct, sys

def listeners():
    for table, family in ("tcp", socket.AF_INET), ("tcp6", socket.AF_INET6):
        for fields in map(str.split, open("/proc/net/" + table)):
            if fields[3] == "0A":
                address, port = fields[1].split(":")
                words = struct.iter_unpack(">I", bytes.fromhex(address))
                packed = b"".join(struct.pack("=I", *word) for word in words)
                yield socket.inet_ntop(family, packed), int(port, 16)

def text(value):
    return struct.pack("<Q", len(value)) + value

def hangs_up(place, words):
    with socket.create_connection(place, timeout=5) as visit:
        try:
            visit.sendall(words)
            while visit.recv(4096):
                pass
        except ConnectionError:
            pass
        except TimeoutError:
            return False
    return True

store_request = b"\0\xce\xf7\x85\x3c\1" + text(b"key") + text(b"value")
forged_ticket = struct.pack("<i", 1) + text(bytes(32))
noise = random.Random(0).randbytes(100_000)
visits = [noise, store_request + noise, forged_ticket + bytes(5000), store_request * 200]
print(json.dumps([[place[0], [hangs_up(place, it) for it in visits]] for place in listeners()]))
"""


def test_ports_are_bound_where_peers_call_and_strangers_cost_the_job_nothing(tmp_path):
    (tmp_path / "worker.py").write_text(WORKER)
    env = {"PYTHONPATH": str(BUILD / "python"), "ALLSTEP_DEVICE": "cpu"}
    env |= {"PYTHON_EXEC": sys.executable, "GLOO_SOCKET_IFNAME": "eth0"}
    with cluster() as hosts, background(tmp_path) as start:
        flags = ("--nnodes", 2, "--min-ranks", 2, "--rdzv-endpoint", hosts[0].address)
        nodes = [start(*it.command(ALLSTEP, "run", *flags, "worker.py"), env=env) for it in hosts]
        for node in nodes:
            node.pids()
        found = [json.loads(host.run(sys.executable, "-c", STRANGER)) for host in hosts]
        (tmp_path / "end").touch()
        results = [node.lines("result") for node in nodes]
        for node in nodes:
            node.end(0)
    assert results == [["tcp [6.0] [0.0, 1.0]"], ["tcp [6.0] [2.0, 3.0]"]]
    # Each rank has a port for its own host and one for the other. The first host also has the
    # launchers' port and the store.
    assert [sorted(address for address, _ in ports) for ports in found] == [
        [hosts[0].address] * 3 + ["127.0.0.1"],
        [hosts[1].address, "127.0.0.1"],
    ]
    assert all(all(hung_up) for ports in found for _, hung_up in ports), found
