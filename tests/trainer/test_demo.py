"""The job of scripts/demo.sh: whole on GPUs, and shortened elsewhere."""

import json
import os
import time
from pathlib import Path

import pytest
from safetensors.numpy import load_file
from support.hardware import lack_software, need_gpus, need_the_device
from support.programs import ALLSTEP, SOURCE, run

# By ALLSTEP_DEVICE, which is "auto" for the stand-in: settings, the last width, the least accuracy.
SIZES = {
    "cuda": ([], 256, 0.88),
    "cpu": (["train.epochs=2"], 256, 0.86),
    "auto": (["train.epochs=1", "train.batch_size=256", "model.hidden=[32,32]"], 32, 0.75),
}


def find_data():
    """Where Debian puts it, or gpu-check.sh --pack."""
    for prefix in (Path("/usr"), SOURCE / ".gpu-deps"):
        if (folder := prefix / "share/datasets/fashion-mnist").is_dir():
            return folder
    lack_software("needs Debian's dataset-fashion-mnist, which gpu-check.sh --pack brings along")


def test_the_demo_job(tmp_path, capsys):
    need_the_device()
    device = os.environ["ALLSTEP_DEVICE"]
    settings, width, least = SIZES[device]
    settings = [*settings, f"output.dir={tmp_path}", f"data.path={find_data()}"]
    flags = [word for setting in settings for word in ("--set", setting)]
    begin = time.monotonic()
    output = run(ALLSTEP, "train", SOURCE / "configs/fashion-mnist.toml", *flags, deadline=600)
    last = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])
    with capsys.disabled():
        print("\n| Job | Test accuracy | Seconds |\n| --- | --- | --- |")
        print(f"| Fashion-MNIST | {last['accuracy']:.1%} | {time.monotonic() - begin:.0f} |")
    assert ("(shm)" if device == "cpu" else "(nccl)") in output.stdout
    assert (last["event"], last["samples"]) == ("eval", 10_000)
    assert last["accuracy"] >= least
    assert load_file(tmp_path / "model.safetensors")["layers.2.weight"].shape == (10, width)
    assert not (tmp_path / "unpacked").exists()
    assert "\r" not in output.stdout and output.stderr == ""


@pytest.mark.gpu
def test_the_doctor_finds_no_fault_on_a_gpu_machine():
    need_gpus(1)
    run(ALLSTEP, "doctor")
