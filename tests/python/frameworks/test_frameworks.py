"""Each adapter on several ranks against its stock framework on one process."""

import os
import re
import sys
from pathlib import Path

import pytest
import torch
from support.hardware import launch, need_the_device
from support.programs import run

HERE = Path(__file__).parent
ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}
ON_CPUS = os.environ.get("ALLSTEP_DEVICE") == "cpu"
if ON_CPUS:
    ENVIRONMENT["CUDA_VISIBLE_DEVICES"] = ""
# Parts of the names of the cases for each number of ranks. On two CPU ranks transformers starts
# Gloo first, as it starts torch's NCCL on GPUs.
ON_TWO = ["gpt2", "sharded", "non_finite", "random.", "collectives", "trl"]
JOBS = {1: ["random."], 2: ON_TWO, 3: [""]} if ON_CPUS else {2: [""]}
CASES = [
    f"{file.stem.removesuffix('_cases')}.{name}"
    for file in sorted(HERE.glob("*_cases.py"))
    for name in re.findall(r"^def case_(\w+)", file.read_text(), re.MULTILINE)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    need_the_device()
    root = tmp_path_factory.mktemp("frameworks")
    # transformers would spread one process over all GPUs.
    first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    env = {"CUDA_VISIBLE_DEVICES": first} | ENVIRONMENT
    run(sys.executable, HERE / "job.py", root, env=env, deadline=400)
    return root


@pytest.fixture(scope="module")
def exits(folder):
    """How the job of each number of ranks has ended. The cases before a failure still count."""
    command = sys.executable, HERE / "job.py", folder
    return {
        ranks: run(*launch(ranks, *command, *parts), env=ENVIRONMENT, deadline=400, expect=None)
        for ranks, parts in JOBS.items()
    }


def assert_same(ours, stock, tolerance, path=""):
    """Weights within the tolerance; figures, which are float32's, relatively."""
    if isinstance(stock, dict):
        assert ours.keys() == stock.keys(), path
        for key in stock:
            assert_same(ours[key], stock[key], tolerance, f"{path}/{key}")
    elif isinstance(stock, list | tuple):
        assert len(ours) == len(stock), path
        for index, (own, theirs) in enumerate(zip(ours, stock, strict=True)):
            assert_same(own, theirs, tolerance, f"{path}/{index}")
    elif isinstance(stock, torch.Tensor):
        torch.testing.assert_close(
            ours, stock, rtol=0, atol=tolerance, msg=lambda m: f"{path}: {m}"
        )
    elif isinstance(stock, float):
        assert ours == pytest.approx(stock, rel=tolerance), path
    else:
        assert ours == stock, path


@pytest.mark.parametrize(
    ("ranks", "case"),
    [(ranks, case) for ranks in JOBS for case in CASES if any(p in case for p in JOBS[ranks])],
)
def test_every_rank_ends_as_one_process_of_the_stock_framework(folder, exits, ranks, case):
    if not (folder / str(ranks) / case / f"result-{ranks - 1}.pt").exists():
        pytest.fail("the job ended before this case did", pytrace=False)

    def result(ranks, rank):
        return torch.load(folder / str(ranks) / case / f"result-{rank}.pt", map_location="cpu")

    # Each rank rounds its part of a gradient to bfloat16's 8 bits.
    tolerance = 2e-3 if "half_precision" in case else 1e-6
    for rank in range(ranks):
        assert_same(result(ranks, rank), result("stock", 0), tolerance)


def test_every_rank_exits_in_order(exits):
    for job in exits.values():
        assert job.returncode == 0, job.stderr


def test_lightning_starts_the_ranks_itself_with_its_usual_callbacks(tmp_path):
    script = HERE / "lightning_alone.py"
    result = run(sys.executable, script, env=ENVIRONMENT, cwd=tmp_path, deadline=200)
    assert "checked on 2 ranks" in result.stdout


def test_importing_allstep_imports_no_framework():
    names = "{'lightning', 'accelerate', 'transformers', 'torchmetrics', 'cloudpickle'}"
    script = f"import allstep, sys; assert not {names} & sys.modules.keys()"
    run(sys.executable, "-c", script, env=ENVIRONMENT)
