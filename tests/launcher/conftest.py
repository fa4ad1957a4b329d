import os

import pytest
from launcher.helpers import background


@pytest.fixture
def start(tmp_path):
    with background(tmp_path) as function:
        yield function


@pytest.fixture(autouse=True)
def no_inherited_settings(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    for name in list(os.environ):
        if name.startswith(("PET_", "OMP_NUM", "ALLSTEP_", "PYTHON_EXEC", "TORCHELASTIC_")):
            monkeypatch.delenv(name)
