"""Each adapter at 2 and 3 ranks against its stock framework on one process."""

import re
import sys
from pathlib import Path

import pytest
import torch
from support.programs import ALLSTEP, BUILD, run

HERE = Path(__file__).parent
ENVIRONMENT = {
    "PYTHONPATH": str(BUILD / "python"),
    "ALLSTEP_DEVICE": "cpu",
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
}
CASES = [
    f"{file.stem.removesuffix('_cases')}.{name}"
    for file in sorted(HERE.glob("*_cases.py"))
    for name in re.findall(r"^def case_(\w+)", file.read_text(), re.MULTILINE)
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("frameworks")
    run(sys.executable, HERE / "job.py", root, env=ENVIRONMENT, deadline=280)
    return root


@pytest.fixture(scope="module", params=[2, 3])
def ranks(request, folder):
    launcher = ALLSTEP, "run", "-n", request.param, "--no-python"
    run(*launcher, sys.executable, HERE / "job.py", folder, env=ENVIRONMENT, deadline=280)
    return request.param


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


@pytest.mark.parametrize("case", CASES)
def test_every_rank_ends_as_one_process_of_the_stock_framework(folder, ranks, case):
    stock = torch.load(folder / "1" / case / "result-0.pt")
    # Each rank rounds its part of a gradient to bfloat16's 8 bits.
    tolerance = 2e-3 if "half_precision" in case else 1e-6
    for rank in range(ranks):
        assert_same(torch.load(folder / str(ranks) / case / f"result-{rank}.pt"), stock, tolerance)


def test_lightning_starts_the_ranks_itself_with_its_usual_callbacks(tmp_path):
    script = HERE / "lightning_alone.py"
    result = run(sys.executable, script, env=ENVIRONMENT, cwd=tmp_path, deadline=200)
    assert "checked on 2 ranks" in result.stdout


def test_importing_allstep_imports_no_framework():
    names = "{'lightning', 'accelerate', 'transformers', 'torchmetrics', 'cloudpickle'}"
    script = f"import allstep, sys; assert not {names} & sys.modules.keys()"
    run(sys.executable, "-c", script, env=ENVIRONMENT)
