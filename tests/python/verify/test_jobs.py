"""`allstep verify` on config jobs, C++ programs and a script that saves."""

import re

import pytest
from support.hardware import need_the_device
from support.programs import ALLSTEP, BIN, run
from trainer.jobs import Job, save_arrays

SAVING_SCRIPT = """
import os, allstep, torch
assert not os.path.exists("log.txt"), "an earlier run has left a file"
torch.manual_seed(0)
group = allstep.Group.from_environment()
model = torch.nn.Linear(3, 1)
replica = allstep.Replica(group, model)
loader = allstep.DataLoader(group, torch.randn(70, 3), 7)
with allstep.Checkpoints(group, "checkpoints") as checkpoints:
    checkpoints.track("model", replica)
    assert checkpoints.resume() is None
    for x in loader:
        model.zero_grad()
        replica.backward(model(x.to(group.device)).square().mean())
        with torch.no_grad():
            model.weight -= 0.1 * model.weight.grad
        checkpoints.save(replica.steps)
        if group.rank == 0:
            torch.save(model.state_dict(), "last.pt")
            print(replica.steps, file=open("log.txt", "a"))
        assert replica.steps < 3, "it has not been stopped"
"""


def contents(folder):
    return {file: file.is_file() and file.read_bytes() for file in folder.rglob("*")}


@pytest.mark.cpu
def test_a_script_is_stopped_and_leaves_its_files_alone(tmp_path):
    (tmp_path / "train.py").write_text(SAVING_SCRIPT)
    (tmp_path / "last.pt").write_text("the job's own")
    (tmp_path / "checkpoints/step-000000005").mkdir(parents=True)
    (tmp_path / "checkpoints/step-000000005/manifest.json").write_text("resume() would throw")
    before = contents(tmp_path)
    report = run(ALLSTEP, "verify", "--steps=3", "train.py", cwd=tmp_path).stdout
    assert "2 ranks equal one process, on shares such as 5 + 2 samples.\nIn 3 steps" in report
    assert contents(tmp_path) == before


SHARDED_SCRIPT = """
import allstep, torch
from torch.distributed.fsdp import fully_shard
group = allstep.Group.from_environment()
group.init_process_group()
allstep.Replica(group, fully_shard(torch.nn.Linear(3, 1)))
"""


@pytest.mark.cpu
def test_a_sharded_model_is_refused_by_name(tmp_path):
    (tmp_path / "train.py").write_text(SHARDED_SCRIPT)
    report = run(ALLSTEP, "verify", "train.py", cwd=tmp_path, expect=2).stdout
    assert "its model is sharded by fully_shard()" in report


def test_a_finished_config_job_is_verified_from_its_start(tmp_path):
    need_the_device()
    save_arrays(tmp_path / "data", train=200)
    keys = {"model.dropout": 0.3, "train.batch_size": 18, "train.epochs": 1, "train.clip_norm": 0.1}
    job = Job(tmp_path, keys)
    job.train(ranks=1)
    before = contents(tmp_path)
    report = job.run("verify", "checkpoint.every_steps=1", ranks=3).stdout
    assert "3 ranks equal one process, on shares such as 8 + 6 + 4 samples.\nIn 6 steps" in report
    assert contents(tmp_path) == before


def test_batch_norm_of_a_config_job(tmp_path):
    save_arrays(tmp_path / "data", shape=(1, 8, 8), train=60)
    job = Job(tmp_path, {"model.name": "resnet18", "train.batch_size": 12})
    job.run("verify", "--steps", 2)
    report = job.run("verify", "--steps", 2, "train.sync_batch_norm=false", expect=1).stdout
    assert re.search("begins in step 1.*running_.*BatchNorm", report, re.DOTALL), report
    assert not job.out.exists()


def test_a_cpp_program():
    assert "2 ranks equal" in run(ALLSTEP, "verify", BIN / "examples/recurrent_state").stdout
