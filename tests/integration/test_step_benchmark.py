"""benchmarks/step.py on GPUs. It fails unless the contenders' losses agree with DDP's."""

import sys

import pytest
from support.hardware import gpu_count, need_gpus
from support.programs import BUILD, SOURCE, run


@pytest.mark.gpu
def test_a_step_in_cpp_beside_ddp(capsys):
    need_gpus(1)
    script = sys.executable, SOURCE / "benchmarks/step.py", "--build", BUILD, "--device", "cuda"
    sizes = "--ranks", gpu_count(), "--rows", "MLP 2048", "Transformer"
    tables = run(*script, *sizes, deadline=180).stdout
    assert "MLP 2048" in tables
    with capsys.disabled():
        print(tables)
