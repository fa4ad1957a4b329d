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


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0"])
def test_checkpoints_resume(tmp_path, release):
    shutil.copytree(HERE / release, tmp_path / "saved")
    command = sys.executable, HERE / "jobs.py", "resume", "saved"
    launcher = ALLSTEP, "run", "-n", 2, "--no-python"
    output = run(*launcher, *command, env=ENVIRONMENT, cwd=tmp_path, deadline=280).stdout
    assert output.count("resumed loader") == 2 * 7 and output.count("resumed framework") == 2 * 3
