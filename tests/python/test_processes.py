"""What a user sees from outside: errors, Ctrl-C and the check of torch's version."""

import os
import signal
import sys
import textwrap
import time

import pytest
from support.programs import ALLSTEP, BUILD, run, started

ENVIRONMENT = {"PYTHONPATH": str(BUILD / "python"), "ALLSTEP_DEVICE": "cpu"}


def job(folder, body, *flags):
    """Two ranks whose `body` starts at line 3."""
    script = folder / "job.py"
    head = "import os, time, torch, allstep\ngroup = allstep.Group.from_environment()"
    script.write_text(head + textwrap.dedent(body))
    return ALLSTEP, "run", "-n", 2, *flags, "--no-python", sys.executable, "-u", script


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


def test_the_children_of_a_rank_can_end_and_leave_the_job_alone(tmp_path):
    body = f"""
        import multiprocessing, signal, sys

        try:
            allstep.DistributedSampler(group, 8, batch_size=4, shares=[1, 2, 3])
        except allstep.Error as error:
            print(error)
        replica = allstep.Replica(group, torch.nn.Linear(2, 100_000))
        checkpoints = allstep.Checkpoints(group, {str(tmp_path / "saved")!r})
        checkpoints.track("model", replica)
        with allstep.StopSignal(group) as stop:
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=(600,))
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
            with multiprocessing.get_context("fork").Pool(2) as pool:
                pool.map_async(time.sleep, [600, 600])
            checkpoints.save(1)
            if (pid := os.fork()) == 0:
                sys.exit(3)
            assert os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]) == 3
            assert not stop.requested()
        checkpoints.wait()
        if group.rank == 1:
            time.sleep(0.2)  # Rank 0 looks whether it has left.
        group.barrier()
    """
    result = run(*job(tmp_path, body, "--min-ranks", 1), env=ENVIRONMENT)
    assert result.stdout.count("shares needs a number for each of the 2 ranks, but has 3") == 2
    assert "allstep:" not in result.stderr


def test_the_large_tensors_of_a_state_dict_are_saved_once_and_come_back_as_they_were(tmp_path):
    body = f"""
        class Box:
            def state_dict(self):
                return self.state

            def load_state_dict(self, state):
                self.state = state

        flat = torch.arange(60_000.0, dtype=torch.float64)
        image = flat.view(1, 6, 100, 100).clone(memory_format=torch.channels_last)
        box = Box()
        first = box.state = {{3: [flat, (flat[5:9], None)], "image": image, "small": flat[:2] + 1}}
        with allstep.Checkpoints(group, {str(tmp_path / "saved")!r}) as checkpoints:
            checkpoints.track("box", box)
            checkpoints.save(1)
            checkpoints.resume()
        assert box.state is not first
        assert box.state[3][0].equal(flat)
        for name in ("image", "small"):
            assert box.state[name].equal(first[name])
            assert box.state[name].stride() == first[name].stride()
        box.state[3][0].neg_()
        assert box.state[3][1][0].tolist() == [-5, -6, -7, -8]

        names = [str(number) for number in range(20_000)]
        joined = allstep.gather(group, {{name: [name] for name in names[:: 1 - 2 * group.rank]}})
        assert list(joined.items()) == [(name, [name, name]) for name in names]
    """
    run(*job(tmp_path, body), env=ENVIRONMENT)
    sizes = [path.stat().st_size // 480_000 for path in tmp_path.glob("saved/*/rank-*")]
    assert sizes == [1, 1]


@pytest.mark.parametrize("version", ["2.10.0+cpu", "99.1.0"])
def test_another_torch_is_refused_at_import(tmp_path, version):
    (tmp_path / "torch.py").write_text(f"__version__ = {version!r}")
    env = {"PYTHONPATH": f"{tmp_path}:{BUILD / 'python'}"}
    errors = run(sys.executable, "-c", "import allstep", env=env, expect=1).stderr
    assert "allstep was built for torch 2." in errors
    assert f"but torch {version} is installed" in errors
