"""What a user sees from outside: errors, Ctrl-C and the check of torch's version."""

import os
import signal
import sys
import textwrap
import time

import pytest
from support.programs import ALLSTEP, BUILD, run, started

ENVIRONMENT = {"PYTHONPATH": str(BUILD / "python"), "ALLSTEP_DEVICE": "cpu"}


def job(folder, body):
    """Two ranks whose `body` starts at line 3."""
    script = folder / "job.py"
    head = "import os, time, torch, allstep\ngroup = allstep.Group.from_environment()"
    script.write_text(head + textwrap.dedent(body))
    return ALLSTEP, "run", "-n", 2, "--no-python", sys.executable, "-u", script


def test_a_mismatch_shows_each_ranks_python_line(tmp_path):
    body = """
        if group.rank == 0:
            group.all_reduce(torch.ones(3))
        else:
            group.barrier(label="end of epoch")
    """
    errors = run(*job(tmp_path, body), env=ENVIRONMENT, expect=1).stderr
    for part in ("MismatchError", "job.py:4", "job.py:6", "end of epoch"):
        assert part in errors


def test_an_extra_batch_on_one_rank_names_the_rank_that_left(tmp_path):
    body = """
        replica = allstep.Replica(group, torch.nn.Linear(2, 2))
        try:
            for _ in range(2 - group.rank):
                replica.backward(replica.module(torch.ones(2)).mean(), 1)
        except allstep.PeerError as error:
            print(error.rank, error)
    """
    printed = run(*job(tmp_path, body), env=ENVIRONMENT).stdout
    assert printed.startswith("1 ")
    assert "job.py:6" in printed


def test_ctrl_c_ends_a_wait(tmp_path):
    body = """
        if group.rank == 1:
            time.sleep(600)
        print(os.getpid())
        try:
            group.barrier()
        except KeyboardInterrupt:
            raise SystemExit(7)
    """
    with started(*job(tmp_path, body), env=ENVIRONMENT) as process:
        waiting = int(process.stdout.readline())
        time.sleep(0.5)
        os.kill(waiting, signal.SIGINT)
        assert process.wait(timeout=60) == 7


def test_sigterm_with_loader_workers_saves_although_the_script_never_waits(tmp_path):
    body = f"""
        class Model(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x).mean()

        replica = allstep.Replica(group, Model(2, 1_000_000))
        checkpoints = allstep.Checkpoints(group, {str(tmp_path / "saved")!r})
        checkpoints.track("model", replica)
        stop = allstep.StopSignal(group)
        for x in torch.utils.data.DataLoader(torch.ones(100_000, 2), num_workers=1):
            replica.backward(replica.module(x), 1)
            if replica.steps == 2 and group.rank == 0:
                print("training")
            if stop.requested():
                time.sleep(0.5)  # Long enough to hear of a dead worker.
                checkpoints.save(replica.steps)
                raise SystemExit(75)
    """
    with started(*job(tmp_path, body), env=ENVIRONMENT) as process:
        assert process.stdout.readline() == "training\n"
        process.terminate()
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 75, errors
    assert [path.parent.suffix for path in tmp_path.glob("saved/*/manifest.json")] == [""]


@pytest.mark.parametrize("version", ["2.10.0+cpu", "99.1.0"])
def test_another_torch_is_refused_at_import(tmp_path, version):
    (tmp_path / "torch.py").write_text(f"__version__ = {version!r}")
    env = {"PYTHONPATH": f"{tmp_path}:{BUILD / 'python'}"}
    errors = run(sys.executable, "-c", "import allstep", env=env, expect=1).stderr
    assert "allstep was built for torch 2." in errors
    assert f"but torch {version} is installed" in errors
