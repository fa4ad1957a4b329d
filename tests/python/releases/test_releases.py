"""What an earlier release has saved resumes to the weights of its unbroken run."""

import shutil
import sys
from pathlib import Path

import pytest
from support.programs import ALLSTEP, BUILD, run

HERE = Path(__file__).parent
ENVIRONMENT = {
    "PYTHONPATH": str(BUILD / "python"),
    "ALLSTEP_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
}


@pytest.mark.parametrize(("kind", "jobs"), [("loader", 7), ("framework", 3)])
def test_checkpoints_of_0_1_0_resume(tmp_path, kind, jobs):
    shutil.copytree(HERE / "0.1.0", tmp_path / "saved")
    command = sys.executable, HERE / "jobs.py", "resume", "saved", kind
    launcher = ALLSTEP, "run", "-n", 2, "--no-python"
    output = run(*launcher, *command, env=ENVIRONMENT, cwd=tmp_path, deadline=280).stdout
    assert output.count(f"resumed {kind}") == 2 * jobs
