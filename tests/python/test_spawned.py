"""Processes that Python starts are one job, or say why they are not."""

import json
import sys

from support.programs import BUILD, run

SCRIPT = """
import json, os, sys, warnings
import allstep, torch, torch.distributed as dist

def attempt():
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            group = allstep.Group.from_environment(timeout=60)
        except allstep.Error as error:
            return str(error)
    return [allstep.gather_each(group, group.rank), *(str(each.message) for each in caught)]

class Data(list):
    def __getitem__(self, index):
        return json.dumps(attempt())

def worker(rank, port, folder):
    seen = {"bare": attempt()}
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    seen["address"] = attempt()
    stores = {"tcp": dist.TCPStore("127.0.0.1", port), "file": dist.FileStore(f"{folder}/store", 2)}
    for name, store in stores.items():
        dist.init_process_group("gloo", store=store, rank=rank, world_size=2)
        seen[name] = attempt()
        loader = torch.utils.data.DataLoader(Data([0]), None, num_workers=1)
        seen[name + " loader"] = json.loads(*loader)
        dist.destroy_process_group()
    with open(f"{folder}/{rank}.json", "w") as file:
        json.dump(seen, file)

# Forked workers import torch only once, and take no threads of a server along.
ready, tell = os.pipe()
def start(rank, folder):
    worker(rank, int(os.read(ready, 5)), folder)
context = torch.multiprocessing.start_processes(start, sys.argv[1:], 2, False, start_method="fork")
server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
os.write(tell, b"%05d" % server.port * 2)
while not context.join():
    pass
"""


def test_workers_of_torch_multiprocessing_never_train_apart_in_silence(tmp_path):
    env = {"PYTHONPATH": str(BUILD / "python"), "ALLSTEP_DEVICE": "cpu", "GLOO_SOCKET_IFNAME": "lo"}
    run(sys.executable, "-c", SCRIPT, tmp_path, env=env)
    for rank in range(2):
        seen = json.loads((tmp_path / f"{rank}.json").read_text())
        assert seen["bare"][0] == [0] and "is a group of one" in seen["bare"][1]
        assert "each one would train alone" in seen["address"]
        assert seen["tcp"] == seen["file"] == [[0, 1]]
        assert seen["tcp loader"] == seen["file loader"] == [[0]]
